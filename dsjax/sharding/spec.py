"""What a user asks of a mesh: its axes' sizes and its rules, from a string or a TOML preset."""

import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsjax.config import Config
from dsjax.errors import MeshError

AXES = ("dp", "ep", "tp")
PRESETS = Path(__file__).parent.parent / "configs" / "meshes"

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Rules:
    """The mesh axes that split each logical dimension. A rule may name fewer of them, to repeat weights instead."""

    heads: Axes = ("tp",)
    mlp: Axes = ("tp",)
    vocab: Axes = ("tp",)
    experts: Axes = ("ep", "tp")
    expert_mlp: Axes = ()

    def __post_init__(self) -> None:
        for dimension, axes in vars(self).items():
            allowed = ("ep", "tp") if dimension == "experts" else ("tp",)
            if not set(axes) <= set(allowed) or len(set(axes)) < len(axes):
                raise MeshError(f"{dimension} can be split by {' and '.join(allowed)}, once each, not by {list(axes)}")
        if set(self.experts) & set(self.expert_mlp):
            raise MeshError("tp cannot split both experts and expert_mlp, which are dimensions of the same weights")


@dataclass(frozen=True)
class MeshSpec:
    dp: int = 1
    ep: int = 1
    tp: int = 1
    rules: Rules = field(default_factory=Rules)

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis in ("dp", "tp", "ep") if (size := getattr(self, axis)) > 1) or "tp=1"

    @property
    def devices(self) -> int:
        return self.dp * self.ep * self.tp

    @property
    def ranks(self) -> int:
        """How many groups of devices hold requests of their own."""
        return self.dp * self.ep

    def axes(self, dimension: str | None) -> Axes:
        """The axes of more than one device that split a logical dimension."""
        named = () if dimension is None else ("dp", "ep") if dimension == "requests" else getattr(self.rules, dimension)
        return tuple(axis for axis in named if getattr(self, axis) > 1)

    def splits(self, axis: str, *dimensions: str) -> bool:
        """Whether a mesh axis splits any of these dimensions."""
        return any(axis in self.axes(dimension) for dimension in dimensions)

    def ways(self, dimension: str | None) -> int:
        return math.prod(getattr(self, axis) for axis in self.axes(dimension))

    def as_toml(self) -> str:
        """A preset, which `parse_mesh` reads."""
        sizes = (f"{axis} = {getattr(self, axis)}" for axis in AXES)
        rules = (f"{name} = {json.dumps(axes)}" for name, axes in vars(self.rules).items())
        return "\n".join(["[mesh]", *sizes, "", "[rules]", *rules, ""])

    def obstacle(self, config: Config) -> str | None:
        """Why this mesh cannot split the model, if it cannot."""
        for dimension, sizes in config.splittable().items():
            for name, size in sizes.items():
                if size % self.ways(dimension):
                    return f"{self.ways(dimension)} does not divide the {name} ({size})"
        return None

    def require_valid(self, config: Config, available: int, owner: str = "JAX sees") -> None:
        obstacle = self.obstacle(config)
        if self.devices > available:
            obstacle = f"it needs {self.devices} devices and {owner} {available}"
        if obstacle:
            meshes = list(valid_meshes(config, min(self.devices, available), self.rules))[:6]
            raise MeshError(f"mesh {self} cannot run this model: {obstacle}; try {' or '.join(map(str, meshes))}")


def valid_meshes(config: Config, devices: int, rules: Rules) -> Iterator[MeshSpec]:
    """Every mesh of this many devices that splits the model: fewest replicas first, then most `tp`."""
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    for dp in divisors:
        for tp in reversed(divisors):
            if devices % (dp * tp) == 0:
                spec = MeshSpec(dp, devices // (dp * tp), tp, rules)
                if spec.obstacle(config) is None:
                    yield spec


def parse_mesh(mesh: str | os.PathLike[str]) -> MeshSpec:
    """Reads sizes such as "tp=2,ep=4", the name of a preset, or the path of a TOML file."""
    if not isinstance(mesh, str | os.PathLike):
        raise MeshError(f"mesh must be a string such as 'tp=2,ep=4', a preset's name or a path, not {mesh!r}")
    text = os.fspath(mesh)
    if "=" in text and not text.endswith(".toml"):
        parts = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", part) for part in text.split(",")]
        sizes = {part[1]: int(part[2]) for part in parts if part}
        if len(sizes) < len(parts):
            raise MeshError(f"mesh {text!r} must name each axis once, with its size, as in 'tp=2,ep=4'")
        return _from_tables(sizes, {})

    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    try:
        tables = tomllib.loads(presets.get(text, Path(text).expanduser()).read_text(encoding="utf-8-sig"))
    except OSError:
        names = ", ".join(presets)
        raise MeshError(
            f"mesh {text!r} is not sizes such as 'tp=2,ep=4', a readable file or a preset ({names})"
        ) from None
    except ValueError as error:
        raise MeshError(f"{text} is not valid TOML: {error}") from None
    if (
        "mesh" not in tables
        or tables.keys() - {"mesh", "rules"}
        or not all(isinstance(t, dict) for t in tables.values())
    ):
        raise MeshError(f"{text} must hold a [mesh] table and, optionally, a [rules] table")
    return _from_tables(tables["mesh"], tables.get("rules", {}))


def _from_tables(sizes: Mapping[str, Any], rules: Mapping[str, Any]) -> MeshSpec:
    for axis, size in sizes.items():
        if axis not in AXES:
            raise MeshError(f"unknown mesh axis {axis!r}; the axes are {', '.join(AXES)}")
        if type(size) is not int or size < 1:
            raise MeshError(f"mesh axis {axis} must have a size of at least 1, not {size!r}")
    for dimension in rules.keys() - vars(Rules()).keys():
        raise MeshError(f"unknown dimension {dimension!r} in [rules]; the dimensions are {', '.join(vars(Rules()))}")
    table = {name: tuple(map(str, axes if isinstance(axes, list) else [axes])) for name, axes in rules.items()}
    return MeshSpec(**sizes, rules=Rules(**table))
