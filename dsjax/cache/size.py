"""The cache's dimensions, which the scheduler knows without JAX."""

from dataclasses import dataclass

from dsjax.errors import CapacityError

PAGE_TOKENS = 128
# Rows have int32 numbers. A row's offset in bytes is XLA's to compute, in 64 bits.
MOST_PAGES = 2**31 // PAGE_TOKENS - 1
REWIND = 8  # how many tokens a request's length may be moved back, as when a draft is rejected
MOST_DRAFTS = REWIND - 1  # a shared prefix is moved back by one more


@dataclass(frozen=True)
class CacheSize:
    """The size of one rank's cache."""

    slots: int
    pages: int
    max_context: int
    snapshots: int = 0  # rings after the slots' own, which keep the state at the end of shared prefixes

    def __post_init__(self) -> None:
        if self.pages > MOST_PAGES:
            raise CapacityError(f"a cache of {self.pages * PAGE_TOKENS:,} tokens is past the limit of 2**31")

    def step_tokens(self, chunk: int, drafts: int) -> int:
        """The most tokens in a step: a chunk of prompts, or every slot's newest token with its drafts."""
        return max(chunk, self.slots * (1 + drafts))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
