"""Finds a checkpoint: the demo, a folder, or a repository on the Hugging Face Hub."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import huggingface_hub
from etils.epath import Path

from dsjax.checkpoint import orbax
from dsjax.checkpoint.files import INDEX, is_local, read_header, read_json, weight_files
from dsjax.checkpoint.names import layer_of
from dsjax.checkpoint.tensors import Tensor
from dsjax.config import Config, parse_config
from dsjax.errors import CheckpointError
from dsjax.text.tokenizer import Tokenizer

DEMO = Path(__file__).parent.parent / "demo"
PRESETS = {path.stem: path for path in sorted((DEMO.parent / "configs" / "models").glob("*.toml"))}
_SAMPLE = 1024  # bytes
_CHECKSUM_BLOCK_BYTES = 16 << 20
JOURNAL = "dsjax-convert.json"  # marks a conversion that has not finished
COMPANIONS = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE")


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: str | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> Self:
        """From the Hub, this fetches only the small files, so that a model can be refused before its weights come."""
        if not isinstance(model, str | os.PathLike):
            raise CheckpointError(f"the model must be a folder, a Hub id or 'demo', not {type(model).__name__}")
        if model == "demo":
            return cls(DEMO)
        if (folder := Path(model).expanduser()).is_dir():
            if (folder / JOURNAL).exists():
                raise CheckpointError(f"{folder} is half written; run the same dsjax convert again to finish it")
            return cls(Path(os.path.abspath(folder)) if is_local(folder) else folder)
        if model in PRESETS:
            raise CheckpointError(f"{model} is a preset, for plan and bench; for weights, give a folder or a Hub id")
        if not (isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)) or folder.exists():
            raise CheckpointError(f"{os.fspath(model)!r} is not a folder, a Hub id such as 'owner/name', or 'demo'")
        return cls(_download(model, ["config.json", INDEX, *COMPANIONS]), model)

    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    def config(self) -> Config:
        generation = self.folder / "generation_config.json"
        return parse_config(self.settings(), read_json(generation) if generation.exists() else None)

    def tokenizer(self) -> Tokenizer | None:
        file, settings_file = self.folder / "tokenizer.json", self.folder / "tokenizer_config.json"
        settings = read_json(settings_file) if settings_file.exists() else {}
        if (template := self.folder / "chat_template.jinja").exists():
            try:
                settings["chat_template"] = template.read_bytes().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise CheckpointError(f"{template} is not UTF-8") from None
        return Tokenizer(file, settings) if file.exists() else None

    def identities(self, config: Config, *, read_all_bytes: bool = False) -> list[str]:
        """Digests that follow the checkpoint's contents wherever they are copied: without its draft layers, and whole.

        They cover the config, the tokenizer, and a sample from the middle of every tensor, or with `read_all_bytes` a
        checksum of all of it.
        """
        settings, tensors = self.settings(), sorted(self.tensors(config), key=lambda tensor: tensor.name)
        tokenizer = file.read_bytes() if (file := self.folder / "tokenizer.json").exists() else b""
        with ThreadPoolExecutor(16) as pool:
            samples = list(pool.map(_compute_checksum if read_all_bytes else _sample, tensors))

        def identity(changes: dict[str, int], left_out: Container[int | None]) -> str:
            digest = hashlib.blake2b(json.dumps(settings | changes, sort_keys=True).encode(), digest_size=8)
            digest.update(tokenizer)
            for tensor, sample in zip(tensors, samples, strict=True):
                if layer_of(tensor.name, config) not in left_out:
                    digest.update(sample)
            return digest.hexdigest()

        return [identity({"num_nextn_predict_layers": 0}, config.draft_layers), identity({}, ())]

    def tensors(self, config: Config) -> list[Tensor]:
        """The tensors, less those of layers that `config` is cut short of. From the Hub, this downloads them."""

        def wanted(name: str) -> bool:
            return config.layers == config.stored_layers or (layer_of(name, config) or 0) < config.layers

        if any((self.folder / name).exists() for name in (orbax.TREE, orbax.DETAILS)):
            return [tensor for tensor in orbax.read_tensors(self.folder) if wanted(tensor.name)]
        files = weight_files(self.folder, wanted)
        if self.repository:
            _download(self.repository, files, revision=self.folder.name)
        return [tensor for file in files for tensor in read_header(self.folder / file) if wanted(tensor.name)]


def _sample(tensor: Tensor) -> bytes:
    middle, row = tensor.nbytes // 2, tensor.nbytes // tensor.shape[0]
    rows = tensor.read(slice(middle // row, -(-(middle + _SAMPLE) // row)))
    return rows.tobytes()[middle % row :][:_SAMPLE]


def _compute_checksum(tensor: Tensor) -> bytes:
    checksum, block_rows = 0, max(1, _CHECKSUM_BLOCK_BYTES * tensor.shape[0] // tensor.nbytes)
    for start in range(0, tensor.shape[0], block_rows):
        checksum = zlib.crc32(tensor.read(slice(start, start + block_rows)).view("u1").data, checksum)
    return checksum.to_bytes(4)


def _download(repository: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=files))
    except Exception as error:  # the client's errors have no common base
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{repository!r} is not a folder, and the Hub did not supply it: {cause}") from error
