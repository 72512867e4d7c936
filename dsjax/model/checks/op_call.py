"""A call of an op as shapes, and valid random operands for it, for checks and benchmarks."""

import dataclasses
import inspect
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsjax.cache.size import PAGE_TOKENS
from dsjax.ops import noise
from dsjax.ops.dispatch import IMPLEMENTATIONS, Backend, dispatch_op, import_implementation
from dsjax.ops.formats import Rows, Weight
from dsjax.ops.gpu.config import BlockSizes, GpuConfig
from dsjax.ops.rows import History, Recent


class OpCall(NamedTuple):
    op: str
    operands: tuple[Any, ...]  # with a `ShapeDtypeStruct` for each array
    options: tuple[tuple[str, Any], ...]
    request_count: int  # the step adds `token_count` tokens to each request, after the first `depth`
    token_count: int
    depth: int

    def run(self, backend: Backend, operands: Any) -> Any:
        return dispatch_op(self.op, backend, *operands, **dict(self.options))

    def find_operands(self, kind: type) -> list[Any]:
        nodes = jax.tree.leaves(self.operands, is_leaf=lambda node: isinstance(node, kind))
        return [node for node in nodes if isinstance(node, kind)]

    def describe(self) -> str:
        """For example "linear, FP8 1024x4096 + bf16 64x4096"."""
        details = [f"{w.format} {'x'.join(map(str, w.shape))}" for w in self.find_operands(Weight)]
        if self.op == "apply_routed_experts":
            details = details[:1]
        details += [f"top {h.capacity}" if h.picks else "all entries" for h in self.find_operands(History)]
        details += [f"window {recent.sources.shape[1]}" for recent in self.find_operands(Recent)]
        details = details or ["x".join(map(str, jax.tree.leaves(self.operands)[0].shape[1:]))]
        counted = [f"{len(list(group))} {detail}".removeprefix("1 ") for detail, group in itertools.groupby(details)]
        return f"{IMPLEMENTATIONS[self.op][0]}, {' + '.join(counted)}"

    def find_table_entries(self, gpu: GpuConfig) -> tuple[str, ...] | None:
        """Returns the block size entries that this call reads, or None if it has no GPU kernel."""
        module, entries = import_implementation(self.op, "gpu"), []
        if not module.is_supported(*self.operands, **dict(self.options)):
            return None

        class RecordingConfig(GpuConfig):
            def get_block_sizes(self, entry: str) -> BlockSizes:
                entries.append(entry)
                return gpu.get_block_sizes(entry)

        config = RecordingConfig(**vars(gpu))
        jax.eval_shape(lambda *x: getattr(module, self.op)(*x, gpu=config, **dict(self.options)), *self.operands)
        return tuple(dict.fromkeys(entries))

    def count_entries(self, history: History) -> np.ndarray:
        """Returns how many entries precede each token, before any top-k."""
        lengths = np.tile(self.depth + 1 + np.arange(self.token_count), self.request_count)
        return lengths * history.pool.plain.shape[1] // PAGE_TOKENS

    def generate_operands(self, seed: int = 0) -> tuple[Any, ...]:
        """Pools that the op writes start as zeros. Token ids and indices are valid, and choices are uniform."""
        names = inspect.signature(getattr(import_implementation(self.op, "reference"), self.op)).parameters
        generator = _OperandGenerator(self, np.random.default_rng(seed))
        return tuple(map(generator.generate, names, self.operands))


@dataclasses.dataclass
class _OperandGenerator:
    call: OpCall
    rng: np.random.Generator

    def generate(self, name: str, value: Any) -> Any:
        """`name` is the parameter or the field that holds `value`."""
        seed = int(self.rng.integers(1 << 30))
        match value:
            case Weight():
                return noise.weight(seed, value)
            case Rows():
                return value.map(jnp.zeros_like) if name == "pool" else noise.rows(seed, value)
            case History():
                return self._generate_history(value)
            case tuple():
                items = map(self.generate, getattr(value, "_fields", itertools.repeat(name)), value)
                return getattr(value, "_make", tuple)(items)
            case jax.ShapeDtypeStruct() if jnp.issubdtype(value.dtype, jnp.floating):
                return self._generate_floats(name, seed, value)
            case jax.ShapeDtypeStruct():
                return jnp.asarray(self._generate_integers(name, value.shape), value.dtype)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
                return dataclasses.replace(value, **{key: self.generate(key, x) for key, x in vars(value).items()})
        return value

    def _generate_floats(self, name: str, seed: int, template: Any) -> Any:
        x = noise.floats(seed, template.shape, template.dtype)
        if self.call.op == "find_threshold":
            return jnp.exp(8 * (x - 1.74)) if name == "weights" else 2 + x
        return (
            x / template.shape[-1] ** 0.5 if name == "weight" and template.ndim == 2 else x
        )  # a matrix keeps the scale

    def _generate_integers(self, name: str, shape: tuple[int, ...]) -> Any:
        match name:
            case "topk_ids":
                expert_count = self.call.find_operands(Weight)[0].shape[0]
                return (self.rng.integers(expert_count, size=(shape[0], 1)) + 37 * np.arange(shape[1])) % expert_count
            case "hash_table":
                return self.rng.integers(self.call.operands[0].shape[1], size=shape)
            case "sources":
                [recent] = self.call.find_operands(Recent)
                return self.rng.integers(-1, recent.ring.plain.shape[0] + shape[0], size=shape)
            case "indices":
                pool_size = min(np.prod(x.plain.shape[:2]) for x in self.call.find_operands(Rows) if x.plain.ndim == 3)
                return np.where(np.arange(shape[0]) < pool_size, pool_size - 1 - np.arange(shape[0]), -1)
            case "tokens" | "group_ends":
                return np.arange(shape[0])
        return name == "is_needed"  # and 0 for `first_expert`

    def _generate_history(self, template: History) -> History:
        counts, request_count = self.call.count_entries(template), self.call.request_count
        table = np.resize(self.rng.permutation(template.pool.plain.shape[0]), template.page_table.shape)
        slots = np.arange(len(counts)) * request_count // len(counts)
        pool = self.generate("entries", template.pool)
        history = History(pool, *(jnp.asarray(x, jnp.int32) for x in (table, slots, counts)))
        if template.picks is None:
            return history
        ranks, top_k = np.arange(template.capacity), template.capacity
        offsets = self.rng.random((len(counts), top_k))
        spread = (ranks * counts[:, None] // top_k + offsets * (counts[:, None] // top_k)).astype(np.int32)
        dense = np.where(ranks < counts[:, None], ranks, -1)
        return history.narrowed(jnp.asarray(np.where(counts[:, None] > top_k, spread, dense), jnp.int32))
