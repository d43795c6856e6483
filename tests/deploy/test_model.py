import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import offramp
from offramp.deploy.loader.layers import read_dump
from support.programs import FACTORS, SIZE, assert_same, split_feed, split_result


def thread_count():
    return len(os.listdir("/proc/self/task"))


def settles_at(count):
    """A joined thread takes a moment to leave /proc."""
    deadline = time.monotonic() + 5
    while thread_count() > count and time.monotonic() < deadline:
        time.sleep(0.001)
    return thread_count() <= count


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_results_do_not_depend_on_the_thread_count(bundle, threads):
    with offramp.load(bundle, threads) as model:
        feeds = [split_feed(seed) for seed in range(200)]
        results = list(map(model.run, feeds))
        time.sleep(0.01)  # the workers fall asleep
        assert_same(model.run(feeds[0]), results[0])
    for feed, found in zip(feeds, results, strict=True):
        assert_same(found, split_result(feed))


def test_idle_workers_sleep(bundle):
    with offramp.load(bundle, threads=4) as model:
        model.run(split_feed())
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.05


def test_ports_and_metadata(bundle):
    model = offramp.load(str(bundle))
    assert [(p.name, p.shape, p.dtype, p.scale) for p in model.inputs] == [(n, (SIZE,), "float32", None) for n in "xy"]
    assert [port.name for port in model.outputs] == ["total", "left"]
    assert model.metadata["labels"][0] == "café"


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda x: np.repeat(x, 2)[::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), np.float32),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1),
        memoryview,
    ],
    ids=["strided", "reversed", "big-endian", "read-only", "misaligned", "buffer"],
)
def test_any_memory_layout_works(bundle, rearranged):
    feed = split_feed()
    assert_same(offramp.load(bundle).run(feed | {"x": rearranged(feed["x"])}), split_result(feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda feed: {"x": feed["x"], "z": feed["y"]}, "no input 'z'; its inputs are 'x', 'y'"),
        (lambda feed: feed | {"z": 1}, "no input 'z'"),
        (lambda feed: {"x": feed["x"]}, "'y' is missing"),
        (lambda feed: feed | {"y": feed["y"][None]}, r"'y' has shape \(1, 1001\), and the model needs \(1001,\)"),
        (lambda feed: feed | {"y": feed["y"].astype(float)}, "'y' has dtype float64, and the model needs float32"),
        (lambda feed: feed | {"y": [[1], []]}, "'y' is not an array"),
        (lambda feed: feed["x"], "as a dict by name"),
    ],
)
def test_wrong_inputs_are_named(bundle, change, message):
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.load(bundle).run(change(split_feed()))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 2**32 + 1])
def test_wrong_thread_counts_are_refused(bundle, threads):
    with pytest.raises(offramp.OfframpError, match="threads must be"):
        offramp.load(bundle, threads)


def test_a_failed_run_names_the_source_node_and_the_next_one_works(bundle):
    model, feed = offramp.load(bundle), split_feed()
    with pytest.raises(offramp.OfframpError, match=r'layer "3"/é \(add_numbers\): the sum is not a number'):
        model.run(feed | {"x": feed["x"] * np.nan})
    assert_same(model.run(feed), split_result(feed))


def test_denormals_are_flushed_on_every_thread_but_only_during_a_run(bundle):
    tiny = np.full(SIZE, 1e-40, np.float32)
    with offramp.load(bundle, threads=2) as model:
        for _ in range(100):
            assert not model.run({"x": tiny, "y": tiny})[1].any()
        assert not model.submit({"x": tiny, "y": tiny}).result()[1].any()
    assert (tiny * FACTORS).view(np.int32).all()


def test_state_persists_until_reset_and_belongs_to_one_instance(summing_bundle):
    model, other = offramp.load(summing_bundle), offramp.load(summing_bundle)
    feed = {"x": np.ones(SIZE, np.float32)}
    assert_same(model.run(feed), [FACTORS])
    with pytest.raises(offramp.OfframpError):
        model.run({"x": feed["x"] * np.nan})
    assert_same(model.run(feed), [FACTORS + 1])
    assert_same(other.run(feed), [FACTORS])
    model.reset()
    assert_same(model.run(feed), [FACTORS])


@pytest.mark.parametrize("instances", [1, 4])
def test_many_python_threads(bundle, instances):
    models = [offramp.load(bundle, threads=2) for _ in range(instances)]

    def check(seed):
        assert_same(models[seed % instances].run(split_feed(seed)), split_result(split_feed(seed)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(400)))


def test_closing_stops_the_threads_even_while_others_run(bundle):
    before, feed = thread_count(), split_feed()
    model = offramp.load(bundle, threads=3)
    assert thread_count() >= before + 2

    def run_until_closed(call):
        with pytest.raises(offramp.OfframpError, match="closed"):
            while True:
                assert_same(call(feed), split_result(feed))

    with ThreadPoolExecutor(3) as pool:
        calls = (model.run, model.run, lambda feed: model.submit(feed).result())
        runners = [pool.submit(run_until_closed, call) for call in calls]
        time.sleep(0.05)
        model.close()
        for runner in runners:
            runner.result()
    model.close()
    assert settles_at(before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_run_works(bundle):
    model, feed, stop = offramp.load(bundle, threads=2), split_feed(), threading.Event()

    def keep_busy():
        while not stop.is_set():
            model.submit(feed)
            model.run(feed)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        assert_same(model.run(feed), split_result(feed))
        assert_same(model.submit(feed).result(), split_result(feed))
        model.close()
        os._exit(0)

    with ThreadPoolExecutor(1) as pool:
        busy, statuses = pool.submit(keep_busy), []
        for _ in range(10):
            time.sleep(0.005)
            if not (process := os.fork()):
                try:
                    child()
                finally:
                    os._exit(1)
            statuses.append(os.waitpid(process, 0)[1])
        stop.set()
        busy.result()
    assert statuses == [0] * 10


def test_a_thousand_cycles_leave_memory_threads_and_files_flat(other_bundle):
    feed = split_feed()

    def usage_after(cycles):
        for cycle in range(cycles):
            model = offramp.load(other_bundle, threads=2)
            model.submit(feed).result() if cycle % 10 == 0 else model.run(feed)
            if cycle % 2 == 0:  # the others are left to the garbage collector
                model.close()
            del model
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return resident, Path("/proc/self/maps").read_text().count("deploy_"), len(os.listdir("/proc/self/fd"))

    resident, *counts = usage_after(200)
    threads = thread_count()
    resident_later, *counts_later = usage_after(1000)
    assert resident_later - resident < 1_000_000
    assert counts_later == counts
    assert settles_at(threads)


def test_loading_imports_nothing_heavier_than_numpy(bundle):
    script = f"""
import sys, numpy
before = set(sys.modules)
import offramp
offramp.load({str(bundle)!r}).run(dict.fromkeys("xy", numpy.zeros({SIZE}, "float32")))
print(*set(sys.modules) - before)
"""
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    ours = {name.split(".")[1] for name in imported if name.startswith("offramp.")}
    assert ours == {"atomic", "deploy", "errors", "host", "messages"}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names <= {"offramp", "numpy"}


def test_profile_nests_layers_in_nodes_in_order(bundle, tmp_path):
    profile = offramp.load(bundle).profile(split_feed(), runs=3)
    assert [(node.name, len(node.layers)) for node in profile.nodes][:3] == [("tidl_0", 2), ("cpu_0", 1), ("cpu_1", 2)]
    moments = []
    for node in profile.nodes:
        inner = [moment for layer in node.layers for moment in (layer.start_ms, layer.start_ms + layer.ms)]
        moments += [node.start_ms, *inner, node.start_ms + node.ms]
    assert np.diff(moments).min() > -1e-9 and profile.total_ms > 0
    profile.save_trace(tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(spans) == 6 + 9 and len({span["tid"] for span in spans}) == 2
    assert "simulated" in str(profile)


def test_taps_and_dumps_hold_every_layers_output(bundle, tmp_path):
    model, feed = offramp.load(bundle), split_feed()
    model.dump(feed, tmp_path / "dump")
    for tensors in (model.tap(feed), read_dump(tmp_path / "dump")):
        first = tensors[0]
        assert (len(tensors), first.node, first.label.name) == (9, "tidl_0", "middle0")
        assert first.origins == (('layer "0"/é', "scale_twice"),)
        assert_same([first.data, tensors[-2].data], [feed["x"] * FACTORS, split_result(feed)[0]])
        np.testing.assert_allclose(first.restored(), feed["x"][None], rtol=1e-6, strict=True)
    (tmp_path / "dump" / "cpu_0.0.0.npy").write_bytes(b"")
    with pytest.raises(offramp.OfframpError, match="missing or damaged"):
        read_dump(tmp_path / "dump")
