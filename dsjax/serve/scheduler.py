"""Decides which tokens each step runs. Plain Python: no arrays, and no JAX.

It plans a step before the last one's tokens are back. Devices run steps in order, so a page may be
shared, freed or reused as soon as the step that last touches it has been planned.

With drafts it plans as if all of them will stand, and takes back those that fell when the step lands. Until then a
sequence's lengths are upper bounds, and only the device knows the true ones.

Groups of sequences share the request slots by max-min fairness. Within a group, the order is first come, first served.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dsjax.cache.size import PAGE_TOKENS, CacheSize, pages_for
from dsjax.serve.pages import PagePool, Snapshots, page_key
from dsjax.serve.waiting import WaitingQueue

NO_COPY = (0, 0)
_HORIZON = 128  # of the tokens that a sequence may yet generate, at most so many count as its rank's load
_MAX_OVERTAKING_CANDIDATES = 32  # waiting sequences whose prefix is matched in one step, to find short prompts


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the generated tokens that have come back
    limit: int  # the length at which it ends
    family: bytes = b""  # the same for the samples of one prompt, which share one prefill
    reuses: bool = True  # whether it may skip a prefix: scoring needs every position
    takes_drafts: bool = True
    group: Hashable = None  # the unit of fairness, such as one HTTP request
    cache_salt: bytes = b""  # at most 64 bytes. Only sequences with the same salt share a prefix

    prompt_length: int = field(init=False)
    awaited: int = 0  # tokens that are sampled on the device, but not back yet
    computed: int = 0  # tokens that are in the cache, once the planned steps have run
    reused: int = 0  # those of them that others computed
    rank: int = -1
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its whole pages
    published: int = 0  # pages
    stops: tuple[int, ...] = ()  # lengths at which a chunk should end, for a snapshot

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def uncomputed_token_count(self) -> int:
        return self.length - self.computed


class Chunk(NamedTuple):
    sequence: Sequence
    slot: int
    start: int
    end: int
    samples: int  # how many new tokens may follow it: none, or one and one more for each draft in it


class Copy(NamedTuple):
    """Each is a pair (from, to)."""

    ring: tuple[int, int] = NO_COPY
    page: tuple[int, int] = NO_COPY


@dataclass
class RankPlan:
    """One rank's part in a step: the `restores`, then the chunks, then the `saves`."""

    admitted: list[Sequence] = field(default_factory=list)
    restores: list[Copy] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    saves: list[Copy] = field(default_factory=list)
    page_entries: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index in its table, page
    tokens: int = 0
    prompt_tokens: int = 0


@dataclass
class Stats:
    steps: int = 0
    prompt_tokens: int = 0  # computed, as opposed to reused
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    prefill_padding: int = 0  # tokens of padding in steps that had prompt tokens
    compilations: int = 0
    drafted: list[int] = field(default_factory=list)  # drafts that were verified, by their place in a round
    accepted: list[int] = field(default_factory=list)

    @property
    def acceptance(self) -> list[float]:
        """For each place in a round, the share of its drafts that stood, together with all before them."""
        return [accepted / max(1, drafted) for accepted, drafted in zip(self.accepted, self.drafted, strict=True)]


class _Prefix(NamedTuple):
    """What a rank already has of a sequence."""

    length: int = 0
    pages: tuple[int, ...] = ()  # that cover `length`; the last is copied if `length` ends inside it
    snapshot: bytes | None = None
    wanted: int = 0  # where the matching pages end: a snapshot there would have saved more


class Rank:
    def __init__(self, size: CacheSize) -> None:
        self.pool = PagePool(size.pages)
        self.snapshots = Snapshots(range(size.slots, size.slots + size.snapshots))
        self.free_slots = list(reversed(range(size.slots)))
        self.running: list[Sequence] = []  # oldest first
        self.plan = RankPlan()

    def load(self) -> int:
        """Roughly, the tokens that it has yet to compute."""
        return self.plan.tokens + sum(min(s.limit, s.length + _HORIZON) - s.computed for s in self.running)

    def fits(self, pages: int, prefix: _Prefix) -> bool:
        return self.count_missing_pages(pages, prefix) <= 0

    def count_missing_pages(self, pages: int, prefix: _Prefix) -> int:
        """One page stays free for the running sequences to grow into, or this one would be preempted at once."""
        needed = pages - prefix.length // PAGE_TOKENS
        return needed + bool(self.running) - self.pool.free_after_holding(prefix.pages)

    def append_page(self, sequence: Sequence, page: int) -> None:
        self.plan.page_entries.append((sequence.slot, len(sequence.pages), page))
        sequence.pages.append(page)

    def release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        sequence.rank, sequence.pages = -1, []


def _select_victim(candidates: list[Sequence], running_counts: Counter[Hashable]) -> Sequence:
    """Returns the youngest of the `candidates`, which are oldest first, whose group has the highest running count."""
    return max(reversed(candidates), key=lambda sequence: running_counts[sequence.group])


class Scheduler:
    def __init__(
        self, size: CacheSize, ranks: int, chunk: int, *, prefix_cache: bool, rings: bool, stats: Stats, drafts: int = 0
    ) -> None:
        """`chunk` is the most prompt tokens in one rank's step. `rings` says that the model has recent state."""
        self.ranks = [Rank(size) for _ in range(ranks)]
        self.waiting = WaitingQueue[Sequence]()
        self.step_tokens = size.step_tokens(chunk, drafts)
        self._chunk, self._prefix_cache, self._rings, self._stats = chunk, prefix_cache, rings, stats
        self._drafts, self._is_overtaking_step = drafts, False

    def add(self, sequence: Sequence) -> None:
        sequence.awaited, sequence.rank, sequence.pages = 0, -1, []
        self.waiting.append(sequence, sequence.group)

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever a finished or cancelled sequence holds."""
        if sequence.rank >= 0:
            self.ranks[sequence.rank].release(sequence)
        self.waiting.discard(sequence, sequence.group)

    def land(self, chunk: Chunk, tokens: int) -> None:
        """Notes that a chunk's samples are back, and that this many of them stood."""
        chunk.sequence.awaited -= chunk.samples
        chunk.sequence.computed -= chunk.samples - tokens

    def schedule(self) -> list[RankPlan]:
        """Running sequences go first, the decoding ones before those in their prompts. Then new ones are admitted."""
        self._preempt_for_fairness()
        for rank in self.ranks:
            rank.plan = RankPlan()
            for sequence in list(rank.running):
                if sequence.rank >= 0 and sequence.computed + 1 == sequence.length:
                    self._decode(rank, sequence)
        prefilling = [s for rank in self.ranks for s in rank.running if s.uncomputed_token_count > 1]
        self._is_overtaking_step = not self._is_overtaking_step
        if self._is_overtaking_step and prefilling:
            prefilling = self._schedule_short_prompts(prefilling)
        for sequence in prefilling:
            self._prefill(self.ranks[sequence.rank], sequence)
        if self._has_free_slot():
            for sequence in self._iterate_waiting(len(self.ranks) * self.step_tokens):
                if not self._admit(sequence):
                    break
            self._dequeue_admitted()
        for rank in self.ranks:
            for chunk in rank.plan.chunks:
                self._finish_chunk(rank, chunk)
        return [rank.plan for rank in self.ranks]

    def _has_free_slot(self) -> bool:
        return any(rank.free_slots for rank in self.ranks)

    def _count_running(self) -> Counter[Hashable]:
        return Counter(sequence.group for rank in self.ranks for sequence in rank.running)

    def _iterate_waiting(self, max_count: int) -> Iterator[Sequence]:
        """Yields those of the next `max_count` waiting sequences that do not wait for another sample's prefill."""
        sequences = itertools.islice(self.waiting.iterate_fairly(self._count_running()), max_count)
        return itertools.filterfalse(self._awaits_sibling, sequences)

    def _dequeue_admitted(self) -> None:
        for rank in self.ranks:
            for sequence in rank.plan.admitted:
                self.waiting.discard(sequence, sequence.group)

    def _schedule_short_prompts(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Schedules other groups' prompts that have at most half as many tokens left as the longest of `prefilling`.

        It runs in every second step, so the longest keeps half of the throughput. Prompts of similar length stay in
        order, which lets a later one reuse a common prefix. Returns the part of `prefilling` that it did not schedule.
        """
        longest = max(prefilling, key=lambda sequence: sequence.uncomputed_token_count)
        if longest.uncomputed_token_count <= self._chunk:
            return prefilling
        max_token_count = longest.uncomputed_token_count // 2
        short = [s for s in prefilling if s.group != longest.group and s.uncomputed_token_count <= max_token_count]
        token_counts = {sequence: sequence.uncomputed_token_count for sequence in short}
        for sequence in self._iterate_waiting(_MAX_OVERTAKING_CANDIDATES) if self._has_free_slot() else ():
            if sequence.group != longest.group:
                token_counts[sequence] = sequence.length - max(self._prefix(r, sequence).length for r in self.ranks)
        for sequence in sorted(token_counts, key=token_counts.__getitem__):
            if sequence.rank >= 0:
                self._prefill(self.ranks[sequence.rank], sequence)
            elif token_counts[sequence] <= max_token_count and not self._awaits_sibling(sequence):
                self._admit(sequence)
        self._dequeue_admitted()
        return [sequence for sequence in prefilling if sequence not in short]

    def _preempt_for_fairness(self) -> None:
        """Frees a slot and pages for the next waiting sequence, at the expense of groups with more than their share."""
        if not self.waiting:
            return
        counts = self._count_running()
        sequence = next(self._iterate_waiting(self.step_tokens), None)
        if sequence is None or sequence.awaited or max(counts.values(), default=0) < counts[sequence.group] + 2:
            return
        options = [
            (rank, victims) for rank in self.ranks if (victims := self._select_victims(rank, sequence)) is not None
        ]
        if options:
            rank, victims = min(options, key=lambda option: len(option[1]))
            for victim in victims:
                self._preempt(rank, victim)

    def _select_victims(self, rank: Rank, sequence: Sequence) -> list[Sequence] | None:
        """Returns the sequences to preempt so that `sequence` fits on `rank`, or None if no fair choice suffices.

        A victim's group is left with at least as many running sequences as the group of `sequence` will have.
        """
        counts, candidates, victims = self._count_running(), list(rank.running), list[Sequence]()
        missing_page_count = rank.count_missing_pages(self._pages(sequence), self._prefix(rank, sequence))
        while candidates and (missing_page_count > 0 or not (rank.free_slots or victims)):
            victim = _select_victim(candidates, counts)
            if counts[victim.group] < counts[sequence.group] + 2:
                return None
            candidates.remove(victim)
            victims.append(victim)
            counts[victim.group] -= 1
            missing_page_count -= rank.pool.count_exclusive(victim.pages)
        return victims

    def _preempt(self, rank: Rank, victim: Sequence) -> None:
        rank.release(victim)
        self.waiting.prepend(victim, victim.group)
        self._stats.preemptions += 1

    def _budget(self, rank: Rank) -> int:
        return min(self._chunk - rank.plan.prompt_tokens, self.step_tokens - rank.plan.tokens)

    def _decode(self, rank: Rank, sequence: Sequence) -> None:
        room = sequence.limit - sequence.length
        if (room or not sequence.awaited) and self._grow(rank, sequence):
            drafts = min(self._drafts, room - 1) if room and sequence.length > sequence.prompt_length else 0
            drafts *= sequence.takes_drafts
            self._run(rank, sequence, sequence.length + drafts)

    def _pages(self, sequence: Sequence) -> int:
        """What its next step may write to: its drafts, and if they all stand, the drafter's rows for the next ones."""
        return pages_for(min(sequence.limit, sequence.length + 2 * self._drafts))

    def _prefill(self, rank: Rank, sequence: Sequence) -> None:
        stops = (stop for stop in sequence.stops if stop > sequence.computed)
        end = min(sequence.length, sequence.computed + self._budget(rank), *stops)
        if end > sequence.computed:
            rank.plan.prompt_tokens += end - sequence.computed
            self._run(rank, sequence, end)

    def _run(self, rank: Rank, sequence: Sequence, end: int) -> None:
        samples = end + 1 - sequence.length if end >= sequence.length < sequence.limit else 0
        rank.plan.chunks.append(Chunk(sequence, sequence.slot, sequence.computed, end, samples))
        rank.plan.tokens += end - sequence.computed
        self._stats.prompt_tokens += max(0, min(end, sequence.prompt_length) - sequence.computed)
        sequence.computed = end

    def _grow(self, rank: Rank, sequence: Sequence) -> bool:
        """Finds a page for the sequence's next token, by preempting it or a younger one if need be."""
        if len(sequence.pages) < self._pages(sequence):
            while not rank.pool.free:
                unscheduled = rank.running[rank.running.index(sequence) :]
                victim = _select_victim(unscheduled, Counter(other.group for other in rank.running))
                self._preempt(rank, victim)
                if victim is sequence:
                    return False
            rank.append_page(sequence, rank.pool.allocate())
        return True

    def _keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of the pages that the first `length` tokens fill, or none if the sequence shares nothing.

        A family also shares its prompt's last, partial page. With the prefix cache off, its keys are its own.
        """
        if not (self._prefix_cache or sequence.family):
            return []
        keys, tokens = sequence.keys, sequence.tokens
        start = sequence.cache_salt if self._prefix_cache else sequence.family
        for at in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
            keys.append(page_key(keys[-1] if keys else start, tokens[at : at + PAGE_TOKENS]))
        whole, rest = keys[: length // PAGE_TOKENS], length % PAGE_TOKENS
        if sequence.family and length == sequence.prompt_length and rest:
            whole.append(page_key(whole[-1] if whole else start, tokens[length - rest : length]))
        return whole

    def _finish_chunk(self, rank: Rank, chunk: Chunk) -> None:
        """Only now do others see the chunk's pages: the copies for this step run before it."""
        sequence, end = chunk.sequence, chunk.end
        sequence.awaited += chunk.samples
        if end <= sequence.prompt_length or end // PAGE_TOKENS > sequence.published:
            keys = self._keys(sequence, end)
            for index in range(sequence.published, len(keys)):
                rank.pool.publish(keys[index], sequence.pages[index])
            sequence.published = min(len(keys), end // PAGE_TOKENS)
            covered = len(keys) == pages_for(end) and end <= sequence.prompt_length
            if self._rings and covered and keys[-1] not in rank.snapshots:
                rank.plan.saves.append(Copy(ring=(chunk.slot, rank.snapshots.reserve(keys[-1]))))
        if end == sequence.limit or (sequence.length == sequence.limit and chunk.samples and not self._drafts):
            rank.release(sequence)

    def _awaits_sibling(self, sequence: Sequence) -> bool:
        """Whether another sample is computing the prompt. Later requests may pass one that waits for it."""
        return bool(sequence.family) and any(
            other.family == sequence.family and other.reused + 1 < other.length == other.prompt_length
            for rank in self.ranks
            for other in rank.running
        )

    def _prefix(self, rank: Rank, sequence: Sequence) -> _Prefix:
        """A sequence computes its last token itself, for the logits. Rings can be rewound by that much.

        With drafts it also computes the prefix's last token again, since a drafter's row depends on the next token.
        """
        keys = self._keys(sequence, len(sequence.tokens)) if sequence.reuses else []
        pages = rank.pool.match(keys)
        wanted = len(pages) * PAGE_TOKENS
        while self._rings and pages and keys[len(pages) - 1] not in rank.snapshots:
            pages.pop()
        snapshot = keys[len(pages) - 1] if self._rings and pages else None
        length = min(len(sequence.tokens) - 1, len(pages) * PAGE_TOKENS - bool(self._drafts and pages))
        prefix = _Prefix(length, tuple(pages), snapshot, wanted)
        # In a pool that the sequence fills alone, there is no page to spare for a copy.
        return prefix if rank.running or rank.fits(self._pages(sequence), prefix) else _Prefix()

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a sequence on the rank that then has the least to do, if any has a slot and all its pages."""
        if sequence.awaited:  # preempted, with a token on its way back
            return False
        offers = sorted(
            (rank.load() - prefix.length, number, prefix)
            for number, rank in enumerate(self.ranks)
            if rank.free_slots and rank.fits(self._pages(sequence), prefix := self._prefix(rank, sequence))
        )
        # A rank whose step is full is worth waiting for, if it is much the better place.
        ready = [o for o in offers if self._budget(self.ranks[o[1]]) > 0 and o[0] <= offers[0][0] + 2 * self._chunk]
        if not ready:
            return False
        _, sequence.rank, prefix = ready[0]
        rank, whole = self.ranks[sequence.rank], prefix.length // PAGE_TOKENS
        sequence.slot, sequence.published = rank.free_slots.pop(), whole
        sequence.computed = sequence.reused = prefix.length
        rank.pool.hold(prefix.pages)
        for index in range(self._pages(sequence)):
            rank.append_page(sequence, prefix.pages[index] if index < whole else rank.pool.allocate())
        rank.pool.release(prefix.pages[whole:])

        ring = (rank.snapshots.use(prefix.snapshot), sequence.slot) if prefix.snapshot else NO_COPY
        page = (prefix.pages[whole], sequence.pages[whole]) if prefix.pages[whole:] else NO_COPY
        if Copy(ring, page) != Copy():
            rank.plan.restores.append(Copy(ring, page))
        snapshots = self._rings and self._prefix_cache and sequence.reuses
        stops = (prefix.wanted, sequence.prompt_length // PAGE_TOKENS * PAGE_TOKENS) if snapshots else ()
        sequence.stops = tuple(stop for stop in stops if stop > len(prefix.pages) * PAGE_TOKENS)
        self._stats.reused_tokens += min(prefix.length, sequence.prompt_length)
        rank.running.append(sequence)
        rank.plan.admitted.append(sequence)
        self._prefill(rank, sequence)
        return True
