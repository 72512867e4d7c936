"""Regenerates the reference outputs in tests/data, from transformers. Needs the `reference` extra.

python -m scripts.make_references
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from scripts.reference_model import reference_model
from tests import tiny


def compute(checkpoint: Path) -> dict[str, np.ndarray]:
    """Every pass is whole and uncached, so the reference shares no cache logic with dsjax."""
    model, tokens = reference_model(checkpoint, torch.float32), tiny.TOKENS[: tiny.GREEDY_FROM]

    def logits(tokens: list[int]) -> np.ndarray:
        with torch.no_grad():
            return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    for _ in range(tiny.GREEDY_TOKENS):
        tokens.append(int(logits(tokens)[-1].argmax()))
    return {"logits": logits(tiny.TOKENS), "greedy": np.int32(tokens[tiny.GREEDY_FROM :])}


def main() -> None:
    for family, settings in tiny.SETTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            np.savez(tiny.REFERENCES / f"{family}.npz", **compute(tiny.write_checkpoint(settings, Path(folder))))


if __name__ == "__main__":
    main()
