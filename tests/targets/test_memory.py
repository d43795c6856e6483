import itertools
import random

import pytest

from offramp.targets.memory import Buffer, plan


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    firsts = [rng.randrange(32) for _ in range(60)]
    buffers = [Buffer(rng.choice([0, 1, 64, rng.randrange(9000)]), at, at + rng.randrange(9)) for at in firsts]
    placed = plan(buffers)
    for (a, at), (b, bt) in itertools.combinations(zip(buffers, placed.offsets, strict=True), 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert at + a.size <= bt or bt + b.size <= at
    assert all(at % 64 == 0 and at + b.size <= placed.size for b, at in zip(buffers, placed.offsets, strict=True))


def test_a_long_chain_needs_two_buffers():
    assert plan([Buffer(100, step, step + 1) for step in range(10_000)]).size == 256


def test_ten_thousand_live_buffers_are_packed_without_gaps():
    assert plan([Buffer(64, step, 10_000) for step in range(10_000)]).size == 640_000


def test_nothing_needs_no_memory():
    assert plan([]).size == 0
