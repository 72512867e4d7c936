"""A mesh on its devices: where arrays go, and the collectives that code on one device calls."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from dsjax.sharding.spec import AXES, MeshSpec


@contextmanager
def without_context_mesh() -> Iterator[None]:
    """Suspends the caller's `jax.set_mesh`, whose devices and axes may differ from the model's. Also a decorator."""
    with jax.set_mesh(None):
        yield


@dataclass(frozen=True)
class Layout:
    spec: MeshSpec
    mesh: Any  # a Mesh, or an AbstractMesh for a model that is only measured

    @classmethod
    def create(cls, spec: MeshSpec, devices: Sequence[Any] | None) -> Self:
        """Lays the mesh over the first devices, if there are any. `tp`, which talks most, runs along neighbours."""
        sizes, types = (spec.dp, spec.ep, spec.tp), (AxisType.Explicit,) * len(AXES)
        if devices is None:
            return cls(spec, AbstractMesh(sizes, AXES, axis_types=types))
        return cls(spec, Mesh(np.array(devices[: spec.devices]).reshape(sizes), AXES, axis_types=types))

    @property
    def devices(self) -> list[Any]:
        return [] if isinstance(self.mesh, AbstractMesh) else list(self.mesh.devices.flat)

    def partition(self, *dimensions: str | None) -> PartitionSpec:
        return PartitionSpec(*(self.spec.axes(dimension) or None for dimension in dimensions))

    def sharding(self, *dimensions: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.partition(*dimensions))

    def active(self) -> AbstractContextManager[Any]:
        """Makes this the mesh of the operations that are being traced."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    # The rest runs on each device, inside `shard_map`.

    def index(self, dimension: str) -> Array | int:
        """Which part of a logical dimension this device holds."""
        axes = self.spec.axes(dimension)
        return lax.axis_index(axes) if axes else 0

    def sum(self, x: Array, dimension: str) -> Array:
        """Completes a sum over a dimension, of which each device holds a part."""
        axes = self.spec.axes(dimension)
        return lax.psum(x, axes) if axes else x

    def sum_together(self, *terms: tuple[Array, tuple[str, ...]]) -> Array:
        """Adds terms, each given with the dimensions that it sums over. Those that `tp` splits share a collective."""
        partial = [x for x, dimensions in terms if self.spec.splits("tp", *dimensions)]
        whole = [x for x, dimensions in terms if not self.spec.splits("tp", *dimensions)]
        return sum(whole, lax.psum(sum(partial), "tp") if partial else 0)  # type: ignore[return-value]

    def gather(self, x: Array, dimension: str, axis: int) -> Array:
        axes = self.spec.axes(dimension)
        return lax.all_gather(x, axes, axis=axis, tiled=True) if axes else x

    def most(self, x: Array) -> Array:
        """The largest value on any rank. Ranks share experts, so their loops must turn together."""
        axes = self.spec.axes("requests")
        return lax.pmax(x, axes) if axes else x
