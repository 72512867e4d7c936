"""Kinds of accelerator, as data, and stand-ins for GPUs that XLA can compile for without having them."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jax.experimental import topologies

from dsjax.errors import InputError

_FOLDER = Path(__file__).parent.parent / "configs" / "hardware"


@dataclass(frozen=True)
class Hardware:
    """Some devices of one kind. The figures are one device's, in bytes and seconds."""

    kind: str
    count: int
    memory: int
    bandwidth: float
    rate: float
    link: float
    host: int
    network: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a kind and a count, such as "h100:8"."""
        kinds = tomllib.loads((_FOLDER / "devices.toml").read_text())
        match = re.fullmatch(
            r"([\w-]+)(?::([1-9][0-9]{0,3}))?", re.sub(r"^(?:tpu)?(?=v\d)", "tpu-", text.strip().lower())
        )
        if not match or match[1] not in kinds:
            raise InputError(
                f"hardware {text!r} must be a kind and a count, as in h100:8; the kinds are {', '.join(kinds)}"
            )
        d = kinds[match[1]]
        figures = (
            int(d["memory"] * 1e9),
            d["bandwidth"] * 1e9,
            d["rate"] * 1e12,
            d["link"] * 1e9,
            d["host"],
            d["network"] * 1e9,
        )
        return cls(match[1], int(match[2] or 1), *figures)

    def __str__(self) -> str:
        return f"{self.kind}:{self.count}"

    @functools.cached_property
    def devices(self) -> list[Any]:
        """Devices that programs can be compiled for, but not run on."""
        if not (description := _FOLDER / f"{self.kind}.txtpb").exists():
            raise InputError(f"only GPUs can be compiled for without having them, and {self.kind} is not one")
        topology = f"1x{-(-self.count // self.host)}x{min(self.count, self.host)}"
        try:
            found = topologies.get_topology_desc(
                self.kind, "cuda", target_config=description.read_text(), topology=topology
            )
        except (NotImplementedError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"compiling for a GPU needs the `cuda` extra, though no GPU ({cause})") from None
        return list(found.devices)[: self.count]
