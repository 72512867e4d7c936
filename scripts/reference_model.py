"""Loads a checkpoint into transformers, on weights that are widened here, with torch and none of dsjax."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _widen(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scales = scales.float()
    if values.dtype == torch.int8:
        codes = values.view(torch.uint8).int()
        return torch.stack([_E2M1[codes & 15], _E2M1[codes >> 4]], -1).flatten(1) * scales.repeat_interleave(32, 1)
    rows, columns = values.shape
    return values.float() * scales.repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)[:, :columns]


def reference_model(checkpoint: Path, dtype: torch.dtype):
    tensors = {name: t for file in checkpoint.glob("*.safetensors") for name, t in load_file(file).items()}
    for name in [name for name in tensors if name.endswith((".scale", ".weight_scale_inv"))]:
        weight = f"{name.rpartition('.')[0]}.weight"
        tensors[weight] = _widen(tensors[weight], tensors.pop(name)).to(dtype)
    config = json.loads((checkpoint / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "expert_dtype")}
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors", metadata={"format": "pt"})
        del tensors
        Path(folder, "config.json").write_text(json.dumps(config))
        model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"transformers did not find {sorted(report['missing_keys'])}")
    return model.eval()
