import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp.deploy.layout import lay_out
from offramp.deploy.writer import write_bundle
from support.programs import FACTORS, SIZE, Assembler, assert_same, split_feed, split_result


@pytest.mark.parametrize("threads", [1, 4])
def test_each_frame_gets_its_own_result_or_failure(bundle, threads):
    feeds = [split_feed(seed) for seed in range(60)]
    feeds[7]["x"][0] = np.nan
    del feeds[9]["y"]
    with offramp.load(bundle, threads) as model:
        futures = list(map(model.submit, feeds))
    assert all(isinstance(future, Future) and future.done() for future in futures)
    failures = {index: str(future.exception()) for index, future in enumerate(futures) if future.exception()}
    assert list(failures) == [7, 9] and "not a number" in failures[7] and "'y' is missing" in failures[9]
    for index in set(range(60)) - set(failures):
        assert_same(futures[index].result(), split_result(feeds[index]))


def test_inputs_can_be_reused_at_once_and_the_model_dropped(bundle):
    feed = split_feed()
    future = offramp.load(bundle).submit(feed)
    feed["x"][:] = 0
    assert_same(future.result(), split_result(split_feed()))


def test_a_callback_may_submit_and_close(bundle):
    model, feed, finished = offramp.load(bundle), split_feed(), Future()

    def continue_from(_):
        later = [model.submit(feed) for _ in range(10)]
        model.close()
        finished.set_result(later)

    model.submit(feed).add_done_callback(continue_from)
    for future in finished.result(timeout=20):
        assert_same(future.result(timeout=20), split_result(feed))


def test_frames_with_state_keep_their_order_with_runs(summing_bundle):
    ones = np.ones(SIZE, np.float32)
    with offramp.load(summing_bundle) as model:
        futures = [model.submit({"x": ones * (np.nan if frame == 5 else 1)}) for frame in range(20)]
        results = model.run({"x": ones})
    assert futures.pop(5).exception()
    expected = itertools.accumulate([FACTORS] + [ones] * 19)
    assert_same([future.result()[0] for future in futures] + results, list(expected))


def test_branches_on_the_two_devices_overlap(tmp_path):
    assembler = Assembler()
    x = assembler.input("x")
    total = assembler.add(assembler.copy(x, "cpu", "meet"), assembler.copy(x, "accelerator", "meet"))
    write_bundle(assembler.program({"total": total}), tmp_path)
    assert_same(offramp.load(tmp_path).submit({"x": FACTORS}).result(), [2 * FACTORS])


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """An accelerator node that waits for company if x is positive, and then a CPU node that does if x + y is."""
    assembler, folder = Assembler(), tmp_path_factory.mktemp("chain")
    total = assembler.add(assembler.copy(assembler.input("x"), "accelerator", "meet"), assembler.input("y"))
    write_bundle(assembler.program({"total": assembler.copy(total, "cpu", "meet")}), folder)
    return folder


WAITS_FIRST, WAITS_LAST, NEVER_WAITS = ({"x": x * FACTORS, "y": y * FACTORS} for x, y in ((1, -2), (-1, 2), (0, 0)))


def test_successive_frames_overlap(chain):
    with offramp.load(chain) as model:
        first, second = model.submit(WAITS_LAST), model.submit(WAITS_FIRST)
        assert_same(first.result() + second.result(), [FACTORS, -FACTORS])


def test_frames_in_flight_are_bounded(chain):
    with offramp.load(chain) as model, ThreadPoolExecutor(1) as pool:
        for feed in (WAITS_FIRST, NEVER_WAITS, NEVER_WAITS, NEVER_WAITS):
            model.submit(feed)
        fifth = pool.submit(model.submit, NEVER_WAITS)
        with pytest.raises(TimeoutError):
            fifth.result(timeout=0.2)
        offramp.load(chain).run(WAITS_FIRST)  # instances share the library, and so its meeting place
        assert_same(fifth.result().result(), [0 * FACTORS])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_every_order_that_the_dependencies_allow_keeps_tensors_intact(data):
    assembler = Assembler()
    values = [assembler.input(f"x{size}", (size,)) for size in (0, 5, 16, 40, 100)]
    for _ in range(data.draw(st.integers(1, 25))):
        values.append(assembler.add(*data.draw(st.lists(st.sampled_from(values), min_size=2, max_size=2))))
    program = assembler.program({"y": values[-1]})
    (entry,), (layout,) = program.entries, lay_out(program).entries
    spans = {placed.value: slice(placed.offset, placed.offset + placed.value.type.nbytes) for placed in layout.arena}
    owners, done = np.full(layout.arena_bytes, -1), set()
    while ready := [at for at, before in enumerate(layout.predecessors) if at not in done and before <= done]:
        done.add(index := data.draw(st.sampled_from(ready)))
        routine = entry.routines[index]
        for value in spans.keys() & routine.outputs:
            owners[spans[value]] = values.index(value)
        for value in spans.keys() & routine.inputs:
            assert (owners[spans[value]] == values.index(value)).all()
    assert len(done) == len(entry.routines)
