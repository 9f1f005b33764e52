"""The scheduler against a simulated KV cache that checks every copy and every cell."""

import itertools
import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchllm.engine.scheduler import NO_WINDOW, Limits, Scheduler
from batchllm.engine.sequence import Block, Sequence


class SimulatedCache:
    def __init__(self, limits):
        self.limits, self.numbers = limits, itertools.count()
        self.slots = {slot: [] for slot in range(limits.slots)}  # of (cell, token)
        self.computed = 0

    def _check_reachable(self, slot, length):
        held = len(self.slots[slot])
        assert length == held or length == 0 or length < held < self.limits.window

    def copy(self, donor, slot, length):
        assert not self.slots[slot]
        assert length <= (self.limits.max_shared or length) or donor.backtracks or not donor.tokens
        self._check_reachable(donor.slot, length)
        self.slots[slot] = self.slots[donor.slot][:length]

    def keep(self, sequence, length):
        self._check_reachable(sequence.slot, length)
        del self.slots[sequence.slot][length:]

    def compute(self, batch):
        size = sum(run.end - run.start for run in batch)
        assert 0 < size <= self.limits.batch_tokens or (
            len(batch) == 1 and batch[0].sequence.blocks
        )
        for sequence, start, end in batch:
            cells = self.slots[sequence.slot]
            assert [token for _, token in cells] == sequence.tokens[:start]
            assert not any(b.start < edge < b.end for b in sequence.blocks for edge in (start, end))
            cells += [(next(self.numbers), token) for token in sequence.tokens[start:end]]
        self.computed += size
        assert self.used() <= self.limits.cells

    def used(self):
        return len({cell for cells in self.slots.values() for cell in cells})


def drive(limits, sequences, chance, restart_share=0.0):
    """Run everything to its end. Returns the cache, and the running count at each step."""
    cache = SimulatedCache(limits)
    scheduler = Scheduler(limits, cache)
    finished, running, queue = [], [], deque(sequences)
    while queue or scheduler.waiting or scheduler.running:
        while queue and scheduler.wanted > 0:
            scheduler.add(queue.popleft())
        batch = scheduler.next_batch()
        if chance.random() < restart_share and len(running) < 200:
            scheduler.restart()
            continue
        cache.compute(batch)
        scheduler.advance(batch)
        running.append(len(scheduler.running))
        for sequence, _, end in batch:
            if end == len(sequence.tokens):
                if sequence.backtracks and not sequence.branch_point and chance.random() < 0.7:
                    sequence.branch_point = end
                if 0 < sequence.branch_point < end and chance.random() < 0.3 and len(running) < 300:
                    sequence.rewind(chance.randrange(sequence.branch_point, end))
                    sequence.extend([chance.randrange(3)])
                    continue
                more = min(chance.choice((0, 1, 1, 1, 1, 3)), sequence.max_length - end)
                if more or (sequence.reader == "runs to its limit" and end < sequence.max_length):
                    sequence.extend([chance.randrange(3)] * max(1, more))
                else:
                    scheduler.finish(sequence)
                    finished.append(sequence)
        assert cache.used() <= scheduler.cache.cells <= limits.cells
    assert cache.used() == scheduler.cache.cells
    assert sorted(map(id, finished)) == sorted(map(id, sequences))
    return cache, running


def sequence(tokens, room, **others):
    return Sequence(list(tokens), len(tokens) + room, **others)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    slots=st.integers(1, 20),
    spare=st.integers(0, 150),
    batch=st.integers(1, 40),
    window=st.sampled_from([NO_WINDOW, NO_WINDOW, 0, 12]),
    max_shared=st.sampled_from([None, None, 9]),
    in_order=st.booleans(),
    restart_share=st.sampled_from([0, 0, 0.05]),
)
def test_every_sequence_sees_its_own_tokens_within_all_limits(
    seed, slots, spare, batch, window, max_shared, in_order, restart_share
):
    chance = random.Random(seed)
    stems = [[chance.randrange(3) for _ in range(chance.randrange(12))] for _ in range(4)]
    sequences = []
    for _ in range(chance.randrange(1, 50)):
        head, image = chance.choice(stems), [-chance.randrange(1, 3)] * chance.choice((0, 0, 7))
        tokens = [*head, *image, *chance.choice(stems), chance.randrange(3)]
        blocks = (Block(len(head), len(head) + len(image)),) if image else ()
        sequences.append(made := sequence(tokens, chance.choice((0, 3, 7, 150)), blocks=blocks))
        made.reader = chance.choice((None, None, None, "runs to its limit"))
        made.backtracks = chance.random() < 0.4
    if in_order:
        sequences.sort(key=lambda each: each.tokens)
    cells = max(each.max_length for each in sequences) + spare
    limits = Limits(slots, cells, batch, window, max_shared if window == 12 else None)
    drive(limits, sequences, chance, restart_share)


@pytest.mark.parametrize("slots", [16, 256])
@pytest.mark.parametrize("window", [NO_WINDOW, 30, 0])
def test_each_level_of_a_shared_prefix_is_computed_once(window, slots):
    instruction, documents = [0] * 50, [[n] * 100 for n in range(1, 61)]
    prompts = [[*instruction, *d, *[100 + q] * 5] for d in documents for q in range(6)]
    sequences = [sequence(prompt, 0) for prompt in prompts]
    cache, _ = drive(Limits(slots, 2000, 64, window), sequences, random.Random(0))
    assert cache.computed == 50 + 60 * 100 + 360 * 5


@pytest.mark.parametrize("window", [NO_WINDOW, 50, 0])
def test_trying_another_branch_never_computes_the_prompt_again(window):
    limits = Limits(8, 2000, 64, window)
    cache = SimulatedCache(limits)
    scheduler = Scheduler(limits, cache)
    scheduler.waiting += (
        sequence([n] * 100, 1, backtracks=True, reader=[1, 2, 3]) for n in range(9)
    )
    while scheduler.waiting or scheduler.running:
        cache.compute(batch := scheduler.next_batch())
        scheduler.advance(batch)
        for each in (run.sequence for run in batch if run.has_output):
            each.branch_point = 100
            if each.reader:
                each.rewind(100)
                each.extend([each.reader.pop()])
            else:
                scheduler.finish(each)
    assert cache.computed == 9 * 103


def test_a_large_max_tokens_does_not_cost_slots_when_answers_are_short():
    sequences = [sequence([n] * 10, 1000) for n in range(300)]
    _, running = drive(Limits(32, 1500, 512), sequences, random.Random(0))
    assert max(running) == 32


def test_one_long_row_leaves_the_other_slots_busy():
    long = sequence([1] * 4000, 60, reader="runs to its limit")
    short = [sequence([n] * 10, 20, reader="runs to its limit") for n in range(2, 200)]
    _, running = drive(Limits(16, 4060 + 15 * 30, 512), [long, *short], random.Random(0))
    assert min(running[:60]) >= 14
