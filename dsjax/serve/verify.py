"""Which drafts stand.

A token is sampled after every draft, with the noise that plain decoding would use at that position, and a draft stands
if it is the token that was sampled before it. So the output is plain decoding's own, whatever the drafts were. The
drafter draws with the same noise, which makes the two agree nearly as often as their distributions overlap.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsjax.serve.sampling import Adjustments

# What stands in a step's samples after a draft that fell, and where there was no draft to verify.
REJECTED, UNUSED = -2, -3


class Runs(NamedTuple):
    """The rows of a step that sample. A request's are adjacent: its newest token's, and then its drafts'."""

    owners: Array  # [rows] slots, or -1
    tokens: Array  # [rows]
    depths: Array  # [rows]: 0, or j for the j-th draft
    drafts: int

    def counting(self, adjustments: Adjustments) -> Adjustments:
        """Each row's `adjustments`, with the drafts up to its own counted as generated."""
        rows = jnp.arange(len(self.tokens))
        for back in range(self.drafts):
            adjustments = adjustments.record(rows, jnp.where(self.depths > back, jnp.roll(self.tokens, back), -1))
        return adjustments

    def judge(self, sampled: Array) -> tuple[Array, Array]:
        """The `sampled` tokens that stand, with REJECTED or UNUSED for the others, and each request's last row to."""
        live, agrees = self.owners >= 0, self.tokens == jnp.roll(sampled, 1)
        stands = live
        for back in range(self.drafts):
            stands &= (self.depths <= back) | jnp.roll(agrees, back)
        continued = jnp.roll(stands & (self.depths > 0), -1)
        return jnp.where(stands, sampled, jnp.where(live, REJECTED, UNUSED)), stands & ~continued
