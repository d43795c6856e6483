"""The policies, on random graphs with random costs. `pytest -s` prints the gap to brute force."""

import itertools
import time

import numpy as np
import pytest

from offramp import ir
from offramp.ir import builder as b
from offramp.partitioner import search
from offramp.partitioner.placement import Problem
from offramp.targets.mma import timing
from support.graphs import conv, module_of, tensor
from support.partitions import AM68A, partitioned, subgraph_count


def random_problem(seed, size, max_ports=32):
    """Layers cost about as much as a dispatch, which is where the choice is hard."""
    rng = np.random.default_rng(seed)
    params = [tensor(1), tensor(1)]
    values, unread = list(params), {}
    for _ in range(size):
        operands = [values[-min(rng.geometric(0.45), len(values))] for _ in range(rng.integers(1, 3))]
        values.append(b.activate(operands[0], "tanh") if len(operands) == 1 else operands[0] + operands[1])
        unread = {value: None for value in (*unread, values[-1]) if value not in operands}
    function = ir.Function("main", params, list(unread))
    on_cpu = {node: 0.4 * rng.lognormal(0, 1.3) for node in function.nodes}
    on_accelerator = {node: 0.01 + ms * rng.uniform(0.02, 0.3) for node, ms in on_cpu.items() if rng.random() < 0.75}
    crossing = {value: 0.05 * rng.lognormal(0, 1.2) for value in values}
    return Problem(function, on_cpu, on_accelerator, crossing, 0.54, int(rng.integers(1, 4)), max_ports)


def total_ms(problem, segment):
    """From scratch, and infinite if the placement breaks a rule."""
    function = problem.function
    subgraphs = {number for number in segment.values() if number % 2}
    ordered = all(
        segment[value.node] <= segment[node] for node in function.nodes for value in node.inputs if value.node
    )
    if len(subgraphs) > problem.max_subgraphs or not ordered:
        return np.inf
    total = sum((problem.on_accelerator if segment[node] % 2 else problem.on_cpu).get(node, np.inf) for node in segment)
    for number in subgraphs:
        ports = set()
        for value, users in function.users.items():
            readers = {segment[user] for user in users} | ({None} if function.is_result(value) else set())
            if readers - {number} if segment.get(value.node) == number else number in readers:
                ports.add(value)
        outputs = sum(segment.get(value.node) == number for value in ports)
        if max(outputs, len(ports) - outputs) > problem.max_ports:
            return np.inf
        total += problem.dispatch + sum(map(problem.crossing.get, ports))
    return total


def brute_force(problem):
    """Every way to number the nodes. A CPU node loses nothing by running as early as it can."""
    placements = [{}]
    for node in problem.function.nodes:
        grown = []
        for segment in placements:
            earliest = max((segment[value.node] for value in node.inputs if value.node), default=0)
            odd = range(earliest | 1, 2 * problem.max_subgraphs, 2) if node in problem.on_accelerator else ()
            grown += [{**segment, node: number} for number in (earliest + earliest % 2, *odd)]
        placements = grown
    return min(total_ms(problem, segment) for segment in placements)


def test_the_search_is_close_to_brute_force():
    problems = [random_problem(seed, 8) for seed in range(200)]
    gaps = np.array([search.fastest(problem).ms / brute_force(problem) - 1 for problem in problems])
    print(f"\noptimal on {np.mean(gaps < 1e-9):.0%}; mean gap {gaps.mean():.2%}; largest {gaps.max():.1%}")
    assert gaps.min() > -1e-9
    assert gaps.mean() < 0.003
    assert gaps.max() < 0.1


@pytest.mark.parametrize("max_ports", [2, 3, 5, 32])
def test_placements_are_sound_and_latency_never_loses(max_ports):
    for seed, size in itertools.product(range(20), (5, 20, 60)):
        problem = random_problem(seed, size, max_ports)
        fastest, widest = search.fastest(problem), search.widest(problem)
        for placement in (fastest, widest):
            assert placement.ms == pytest.approx(total_ms(problem, placement.segment))
        assert fastest.ms <= min(widest.ms, sum(problem.on_cpu.values())) + 1e-9


def test_the_placement_is_priced_as_the_timing_model_prices_the_module():
    x = y = tensor(1, 32, 32, 16)
    for kernel in (3, 9, 1):
        y = b.elementwise("erf", b.max_pool2d(conv(y, 16, kernel, kernel // 2), ir.Window((5, 5), pads=((2, 2),) * 2)))
    for policy, placement in (("latency", search.fastest), ("coverage", search.widest)):
        parts = partitioned(module_of(x, y), policy=policy, bits=16)
        assert timing.estimate(parts.module, AM68A, 16).total_ms == pytest.approx(placement(parts.problem).ms)


@pytest.mark.parametrize("every", [3, 2000])
def test_ten_thousand_nodes_take_seconds(every):
    rng, x = np.random.default_rng(0), tensor(1, 64, 64, 32)
    values = [x]
    for index in range(1, 10_001):
        other = values[-min(rng.geometric(0.3), len(values))]
        values.append(b.elementwise("erf", values[-1]) if index % every == 0 else values[-1] * other)
    started = time.process_time()
    parts = partitioned(module_of(x, values[-1]), policy="latency")
    assert time.process_time() - started < 20
    assert subgraph_count(parts) >= (every > 3)
