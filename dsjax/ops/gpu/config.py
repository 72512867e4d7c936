"""A GPU's limits, and the table of block sizes that its kernels are compiled with."""

import dataclasses
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import platformdirs

from dsjax.errors import InputError

type BlockSizes = Mapping[str, int]

_TABLE_DIRECTORY = Path(__file__).parent.parent.parent / "configs" / "kernels"
# Each compute capability's table, and the most shared memory that one thread block can have, in KiB.
GENERATIONS = {
    80: ("a100", 163),
    86: ("rtx", 99),
    89: ("rtx", 99),
    90: ("hopper", 227),
    100: ("blackwell", 227),
    120: ("rtx", 99),
}

# The keys of a table's entries, with the values that the kernels accept.
BLOCK_SIZE_CHOICES = {
    "block_tokens": (8, 16, 32, 64, 128, 256),
    "block_rows": (16, 32, 64, 128, 256),  # of a weight matrix
    "down_block_rows": (16, 32, 64, 128, 256),
    "block_bytes": (32, 64, 128, 256, 512),  # of a weight row, for each of `split_k`
    "split_k": (1, 2, 4, 8),
    "block_heads": (8, 16, 32, 64),
    "block_entries": (16, 32, 64, 128),
    "block_width": (16, 32, 64, 128, 256, 512),
    "head_axis": (0, 1),  # of attention's matmuls. 1 makes the heads their narrow operand
    "block_keys": (32, 64, 128, 256),
    "block_scores": (1024, 2048, 4096, 8192),
    "programs_per_multiprocessor": (1, 2, 4, 8, 16),
    "score_warps": (4, 8),
    "num_warps": (2, 4, 8, 16, 32),
    "num_stages": (1, 2, 3, 4, 5, 6),
}


@dataclasses.dataclass(frozen=True)
class GpuConfig:
    compute_capability: int  # 90 for 9.0
    multiprocessor_count: int
    table: tuple[tuple[str, tuple[tuple[str, int], ...]], ...]  # as tuples, because it is a static argument of `jit`

    @classmethod
    def create(cls, compute_capability: int, multiprocessor_count: int) -> Self:
        """Uses the table that dsjax ships for `compute_capability`."""
        path = _TABLE_DIRECTORY / f"{GENERATIONS[compute_capability][0]}.toml"
        return cls(compute_capability, multiprocessor_count, ()).replace_entries(_read_table(path))

    @property
    def shared_memory_bytes(self) -> int:
        return GENERATIONS[self.compute_capability][1] << 10

    def get_block_sizes(self, entry: str) -> BlockSizes:
        return dict(dict(self.table)[entry])

    def replace_entries(self, entries: Mapping[str, BlockSizes]) -> Self:
        table = dict(self.table) | {entry: tuple(sizes.items()) for entry, sizes in entries.items()}
        return dataclasses.replace(self, table=tuple(table.items()))

    def load_overrides(self, path: Path) -> Self:
        """Returns this config with the values of the table at `path`, which may omit entries and keys."""
        entries = {entry: dict(sizes) for entry, sizes in self.table}
        for entry, sizes in _read_table(path).items():
            if entry not in entries or not isinstance(sizes, dict):
                raise InputError(f"{path}: {entry} is not a table of block sizes; the entries are {', '.join(entries)}")
            for key, value in sizes.items():
                _validate_block_size(f"{path}: {entry}", key, value, entries[entry])
                entries[entry][key] = value
        return self.replace_entries(entries)

    def format_table(self) -> str:
        """Returns the table as TOML."""
        lines = (f"{entry} = {{ {', '.join(f'{k} = {v}' for k, v in sizes)} }}\n" for entry, sizes in self.table)
        return "".join(lines)


def get_tuned_table_path(device_kind: str) -> Path:
    """Returns the file that `dsjax bench --tune` writes for a kind of GPU, and that `load` reads if it exists."""
    return platformdirs.user_config_path("dsjax") / "kernels" / f"{re.sub(r'\W+', '-', device_kind).lower()}.toml"


def _read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the block sizes in {path}: {error}") from None


def _validate_block_size(source: str, key: str, value: object, defaults: BlockSizes) -> None:
    if key not in defaults:
        raise InputError(f"{source} has no key {key}; its keys are {', '.join(defaults)}")
    if type(value) is not int or value not in BLOCK_SIZE_CHOICES[key]:
        raise InputError(f"{source}.{key} must be one of {BLOCK_SIZE_CHOICES[key]}, not {value!r}")
