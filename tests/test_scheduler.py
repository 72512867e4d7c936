"""The scheduler against a simulated device, on which a page or a ring holds the very tokens that it stands for."""

import os
import random
import subprocess
import sys
import zlib
from collections import Counter

import pytest

from dsjax.cache.size import PAGE_TOKENS, REWIND, CacheSize
from dsjax.serve.scheduler import Scheduler, Sequence, Stats


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 256


class Device:
    def __init__(self, rings):
        self.has_rings, self.pages, self.rings, self.table, self.newest = rings, {}, {}, {}, {}

    def copy(self, copies):
        for (source, target), (page, new) in copies:
            self.rings[target] = list(self.rings.get(source, []))
            self.pages[new] = dict(self.pages.get(page, {}))

    def run(self, plan):
        """Checks that every chunk finds its own past, and samples a function of all of it. Some drafts are wrong."""
        self.table |= {(slot, index): page for slot, index, page in plan.page_entries}
        self.copy(plan.restores)
        sampled = []
        for chunk in plan.chunks:
            sequence, slot, start, end, samples = chunk
            new = sequence.tokens[start : end - max(0, samples - 1)]
            if not new:
                start, new = self.newest[slot]
            for at, token in enumerate(new + [None] * (samples - 1), start):
                self.write(slot, at, token)
            seen = [self.pages[self.table[slot, at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in range(start + len(new))]
            assert seen[: len(sequence.tokens)] == sequence.tokens[: len(seen)]
            if self.has_rings and start:
                assert self.rings[slot][:start] == seen[:start]
                assert len(self.rings[slot]) <= start + REWIND
            if samples:
                tokens = [following(seen)]
                while len(tokens) < samples and tokens[-1] % 4:
                    self.write(slot, len(seen), tokens[-1])
                    seen.append(tokens[-1])
                    tokens.append(following(seen))
                self.newest[slot] = len(seen), tokens[-1:]
                sampled.append((chunk, tokens))
            self.rings[slot] = seen
        self.copy(plan.saves)
        return sampled

    def write(self, slot, at, token):
        self.pages.setdefault(self.table[slot, at // PAGE_TOKENS], {})[at % PAGE_TOKENS] = token


class Simulation:
    """Takes in each step's tokens only after planning the next, as the engine does."""

    def __init__(self, slots=4, pages=64, ranks=1, chunk=256, rings=True, prefix_cache=True, snapshots=2, drafts=0):
        self.size, self.stats, self.chunk = CacheSize(slots, pages, pages * PAGE_TOKENS, snapshots), Stats(), chunk
        self.scheduler = Scheduler(
            self.size, ranks, chunk, prefix_cache=prefix_cache, rings=rings, stats=self.stats, drafts=drafts
        )
        self.devices, self.active, self.flight = [Device(rings) for _ in range(ranks)], [], []

    def add(self, prompt, new=1, n=1, **attributes):
        family = os.urandom(16) if n > 1 else b""
        sequences = [Sequence(list(prompt), len(prompt) + new, family) for _ in range(n)]
        for sequence in sequences:
            vars(sequence).update(attributes)
            self.scheduler.add(sequence)
        self.active += sequences
        return sequences

    def end(self, sequence):
        self.scheduler.remove(sequence)
        self.active.remove(sequence)

    def step(self):
        plans = self.scheduler.schedule()
        assert all(plan.prompt_tokens <= self.chunk and plan.tokens <= self.scheduler.step_tokens for plan in plans)
        landing, self.flight = (
            self.flight,
            [x for d, plan in zip(self.devices, plans, strict=True) for x in d.run(plan)],
        )
        for chunk, tokens in landing:
            if (sequence := chunk.sequence) in self.active:
                for token in tokens:
                    assert token == following(sequence.tokens)
                    sequence.tokens.append(token)
                self.scheduler.land(chunk, len(tokens))
                if len(sequence.tokens) == sequence.limit:
                    self.end(sequence)
        return plans

    def count_steps_until_finished(self, sequences):
        step_count = 0
        while any(sequence in self.active for sequence in sequences):
            self.step()
            step_count += 1
        return step_count

    def finish(self):
        for _ in range(100_000):
            if not self.active:
                break
            self.step()
        assert not self.active
        assert not self.scheduler.waiting
        for rank in self.scheduler.ranks:
            assert (rank.pool.free, sorted(rank.free_slots)) == (self.size.pages, list(range(self.size.slots)))


def text(length, seed=0):
    return list(random.Random(seed).randbytes(length))


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(30, 300))])
@pytest.mark.parametrize("drafts", [0, 1, 7])
@pytest.mark.parametrize("group_count", [1, 5])
def test_random_traffic(seed, drafts, group_count):
    rng = random.Random(seed)
    pick = rng.choice
    world = Simulation(
        pick([1, 3, 8]),
        pick([3, 4, 9]),
        pick([1, 2]),
        pick([5, 64, 128, 200]),
        pick([True, False]),
        rng.random() < 0.8,
        drafts=drafts,
    )
    for index in range(25):
        prompt = text(pick([0, 120, 126, 127, 128, 129, 256]), pick([1, 2])) + text(
            pick([0, 0, 1, 40]), rng.random()
        ) or [7]
        world.add(prompt, min(pick([1, 2, 12, 140]), 384 - len(prompt)), pick([1, 1, 3, 9]), group=index % group_count)
        for _ in range(pick([0, 1, 20])):
            world.step()
        if world.active and rng.random() < 0.3:
            world.end(pick(world.active))
    world.finish()


@pytest.mark.parametrize("rings", [True, False])
@pytest.mark.parametrize(("first", "second", "reused"), [(1024, 1024, 1023), (1030, 1100, 1024), (700, 700, 640)])
def test_a_prefix_is_computed_once(rings, first, second, reused):
    world = Simulation(rings=rings)
    for length in (first, second):
        world.add(text(2000)[:length])
        world.finish()
    assert (world.stats.reused_tokens, world.stats.prompt_tokens) == (reused, first + second - reused)


def test_a_snapshot_is_taken_where_prompts_part():
    world = Simulation(chunk=1000)
    for seed in (1, 2, 3):
        world.add(text(300) + text(400, seed))
        world.finish()
    assert world.stats.reused_tokens == 256


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize(("length", "new", "n"), [(300, 5, 4), (120, 1, 8), (120, 40, 16), (256, 2, 3)])
def test_samples_share_one_prefill(prefix_cache, length, new, n):
    """Also when the first sample ends at once, and when there are more samples than slots."""
    world = Simulation(prefix_cache=prefix_cache)
    world.add(text(length), new, n)
    world.finish()
    assert world.stats.prompt_tokens == length + n - 1


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("pages", [2, 3, 4, 5])
def test_samples_that_are_preempted_while_others_wait(pages, prefix_cache):
    for length in (120, 126, 127, 130):
        world = Simulation(slots=3, pages=pages, prefix_cache=prefix_cache)
        world.add(text(length), new=40, n=8)
        world.finish()


def test_generated_tokens_do_not_count_as_reused_prompt_tokens():
    world = Simulation(slots=2, pages=5, rings=False)
    for token, new in ((1, 300), (2, 383)):
        world.add([token], new)
    world.finish()
    assert world.stats.preemptions
    assert world.stats.reused_tokens == world.stats.preemptions  # each prompt has one token


def test_without_the_prefix_cache_nothing_is_reused():
    world = Simulation(prefix_cache=False)
    for _ in range(2):
        world.add(text(300), n=2)
        world.finish()
    assert world.stats.prompt_tokens == 2 * 301


def test_a_cached_system_prompt_does_not_pile_requests_on_one_rank():
    world = Simulation(slots=64, pages=128, ranks=4, chunk=512)
    world.add(text(1024))
    world.finish()
    for seed in range(60):
        world.add(text(1024) + text(9, seed), new=200)
    for _ in range(10):
        world.step()
    assert max(len(rank.running) for rank in world.scheduler.ranks) <= 24


def test_decoding_goes_on_during_a_long_prefill():
    world = Simulation(chunk=64)
    [short] = world.add([1], new=50)
    world.step()
    world.add(text(600))
    for _ in range(5):
        [plan] = world.step()
        assert (plan.chunks[0].sequence, plan.tokens) == (short, 64)


def test_ranks_are_balanced_and_a_prefix_draws_its_request():
    world = Simulation(ranks=4)
    for seed in range(8):
        world.add(text(20, seed))
    assert [plan.tokens for plan in world.step()] == [40] * 4
    world.finish()
    world.add([1], new=3)
    [donor] = world.add(text(256), new=2)
    world.step()
    home = donor.rank
    world.finish()
    world.add([*text(256), 1])
    assert [plan.tokens for plan in world.step()] == [rank == home != 0 for rank in range(4)]


@pytest.mark.parametrize(("slots", "pages", "ranks"), [(8, 64, 1), (4, 64, 2), (16, 9, 1)])
def test_a_large_group_does_not_delay_a_small_one(slots, pages, ranks):
    """The large group holds every slot, or in the last case every page."""
    world = Simulation(slots, pages, ranks)
    world.add(text(10), new=100, n=64, group="large")
    for _ in range(20):
        world.step()
    assert world.count_steps_until_finished(world.add(text(10, 1), group="small")) == 2
    assert world.stats.preemptions == 1
    world.finish()


def test_groups_converge_to_equal_shares():
    world = Simulation(slots=9)
    for group in range(3):
        world.add(text(10, group), new=100, n=16, group=group)
        for _ in range(10):
            world.step()
    preemption_count = world.stats.preemptions
    assert Counter(sequence.group for sequence in world.scheduler.ranks[0].running) == {0: 3, 1: 3, 2: 3}
    for _ in range(20):
        world.step()
    assert world.stats.preemptions == preemption_count


def test_single_sequences_run_in_arrival_order_without_preemption():
    world = Simulation(slots=2)
    sequences = [world.add(text(10, group), new=5, group=group)[0] for group in range(8)]
    admitted = [sequence for _ in range(40) for sequence in world.step()[0].admitted]
    assert (admitted, world.stats.preemptions) == (sequences, 0)


def test_nothing_is_preempted_for_a_prompt_that_would_not_fit():
    world = Simulation(slots=8, pages=9)
    world.add(text(400), new=100, n=4, group="running")
    for _ in range(10):
        world.step()
    world.add(text(700, 1), group="waiting")
    for _ in range(10):
        world.step()
    assert world.stats.preemptions == 0
    world.finish()


@pytest.mark.parametrize(("length", "max_step_count"), [(5, 3), (200, 9)])
def test_a_long_prompt_does_not_delay_a_short_one(length, max_step_count):
    world = Simulation(chunk=64)
    world.add(text(4000), group="long")
    world.step()
    world.add(text(3000, 2), group="also long")
    assert world.count_steps_until_finished(world.add(text(length, 1), group="short")) <= max_step_count
    world.finish()


def test_short_prompts_leave_a_long_one_half_of_the_steps():
    world = Simulation(chunk=64, pages=128)
    long = world.add(text(64 * 20), group="long")
    for group in range(100):
        world.add(text(64, group + 1), group=group)
    assert world.count_steps_until_finished(long) <= 2 * 20 + 1


def test_concurrent_groups_compute_a_common_prefix_once():
    world = Simulation(chunk=64, rings=False)
    for group in range(4):
        world.add(text(1024) + text(5, group + 1), group=group)
    world.finish()
    assert world.stats.reused_tokens == 3 * 1024


@pytest.mark.parametrize("n", [1, 2])
def test_only_equal_salts_share_a_prefix(n):
    world, cached_token_counts = Simulation(snapshots=16), []
    for cache_salt in (b"", b"first", b"second", b"first"):
        sequences = world.add(text(300), n=n, cache_salt=cache_salt)
        world.finish()
        cached_token_counts.append(sequences[0].reused)
    assert cached_token_counts == [0, 0, 0, 256 if n == 1 else 299]


def test_the_scheduler_needs_neither_jax_nor_numpy():
    check = "import sys, dsjax.serve.scheduler; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
