"""The feed-forward layers: a SwiGLU, and a mixture of them."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from dsjax.config import Config
from dsjax.model.layers import Linear, Matrix, Notes, Setup, parameter
from dsjax.ops.expert_cache import ExpertCache
from dsjax.ops.experts import Experts, apply_routed_experts
from dsjax.ops.experts.cpu import apply_grouped_matmuls
from dsjax.ops.linear import Projection
from dsjax.ops.router import route_tokens


class Mlp(nnx.Module):
    def __init__(self, config: Config, setup: Setup, width: int) -> None:
        self.w1 = Linear(setup, (width, config.hidden), ("mlp",))
        self.w3 = Linear(setup, (width, config.hidden), ("mlp",))
        self.w2 = Linear(setup, (config.hidden, width), (None, "mlp"))
        self.limit, self.setup = config.moe.limit, setup

    def get_swiglu_projection(self) -> Projection:
        return Projection((self.w1.packed, self.w3.packed), self.setup.dtype, is_swiglu=True, swiglu_limit=self.limit)

    def __call__(self, x: Array, tokens: Array, notes: Notes) -> Array:
        [hidden] = self.setup.project(x, self.get_swiglu_projection())
        return self.setup.layout.sum(self.w2(hidden), "mlp")


class Router(Linear):
    """Chooses each token's experts, by score or from a table of token ids, and weighs them by score."""

    def __init__(self, config: Config, setup: Setup, hashed: bool) -> None:
        super().__init__(setup, (config.moe.experts, config.hidden))
        self.moe, self.hashed = config.moe, hashed
        if hashed:
            self.tid2eid = parameter((config.vocab, config.moe.chosen), dtype=jnp.int32)
        else:
            self.bias = parameter((config.moe.experts,))  # balances the load: it sways the choice, but no weight

    @jax.named_scope("router")
    def route(self, logits: Array, tokens: Array) -> tuple[Array, Array]:
        """The experts [T, K], which are -1 for padding, and their weights."""
        bias, hash_table = (None, self.tid2eid[...]) if self.hashed else (self.bias[...], None)
        return route_tokens(logits, tokens, bias, hash_table, config=self.moe, backend=self.setup.backend)


class ExpertStacks(nnx.Module):
    def __init__(self, config: Config, setup: Setup) -> None:
        experts, width = config.moe.experts, config.moe.width
        self.w1 = Matrix((experts, width, config.hidden), ("experts", "expert_mlp"))
        self.w3 = Matrix((experts, width, config.hidden), ("experts", "expert_mlp"))
        self.w2 = Matrix((experts, config.hidden, width), ("experts", None, "expert_mlp"))
        self.limit, self.setup = config.moe.limit, setup

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.w1, self.w3, self.w2

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Array:
        experts = Experts(*(matrix.packed for matrix in self.matrices))
        first_expert = self.setup.layout.index("experts") * experts.gate.shape[0]
        return apply_routed_experts(
            x, chosen, weights, experts, first_expert, limit=self.limit, backend=self.setup.backend
        )


class StreamedExperts(nnx.Module):
    """Stands in for the stacks. Its layer's number is data, so that blocks of one kind still share a trace."""

    def __init__(self, config: Config, cache: ExpertCache) -> None:
        self.layer = parameter((), dtype=jnp.int32)
        self.moe, self.cache = config.moe, cache

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Array:
        products = functools.partial(self.cache.products, self.layer[...])
        return apply_grouped_matmuls(x, chosen, weights, products, self.moe.experts, self.moe.limit)


class Moe(nnx.Module):
    """DeepSeekMoE: a few of many routed experts for each token, plus shared ones for all."""

    def __init__(self, config: Config, setup: Setup, hashed: bool = False) -> None:
        self.gate = Router(config, setup, hashed)
        self.experts: ExpertStacks | StreamedExperts = ExpertStacks(config, setup)
        self.shared_experts = Mlp(config, setup, config.moe.shared_width)
        self.setup = setup

    def __call__(self, x: Array, tokens: Array, notes: Notes) -> Array:
        logits, hidden = self.setup.project(x, self.gate.get_projection(), self.shared_experts.get_swiglu_projection())
        chosen, weights = notes["experts"], notes["expert_weights"] = self.gate.route(logits, tokens)
        layout, shared = self.setup.layout, self.shared_experts.w2(hidden)
        routed_axes, shared_axes = ("experts", "expert_mlp"), ("mlp",)
        if layout.spec.splits("tp", *routed_axes) == layout.spec.splits("tp", *shared_axes):
            return layout.sum_together((self._add_routed(shared, x, chosen, weights), shared_axes))
        routed = self._add_routed(jnp.zeros_like(shared), x, chosen, weights)
        return layout.sum_together((routed, routed_axes), (shared, shared_axes))

    @jax.named_scope("experts")
    def _add_routed(self, addend: Array, x: Array, chosen: Array, weights: Array) -> Array:
        """Every rank's tokens visit this device's experts, so there is no capacity to exceed."""
        spec = self.setup.layout.spec
        if not spec.splits("ep", "experts"):
            return addend + self.experts(x, chosen, weights)
        by_rank = self.experts(*lax.all_gather((x, chosen, weights), "ep", tiled=True)).reshape(spec.ep, *x.shape)
        # Before the collective, the addition is part of the kernel that sums the experts.
        is_own_rank = (jnp.arange(spec.ep) == lax.axis_index("ep"))[:, None, None]
        return lax.psum_scatter(by_rank + jnp.where(is_own_rank, addend, 0), "ep")


def mixtures(model: nnx.Module) -> list[Moe]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Moe)]
