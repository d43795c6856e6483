"""Partitions for tests, each checked for what must always hold."""

import math
from dataclasses import replace

from offramp import ir
from offramp.ir.traits import computes
from offramp.partitioner import partition
from offramp.partitioner.allowlist import violation
from offramp.targets.mma import timing
from offramp.targets.soc import load_soc

AM68A = load_soc("am68a")


def soc_with(**limits):
    return replace(AM68A, limits=replace(AM68A.limits, **limits))


def named(name, op_type="Op"):
    return ir.originating_from(ir.Origin(name, op_type))


def partitioned(module, soc=AM68A, policy="coverage", **options):
    parts = partition(module, soc, policy=policy, **options)
    ir.verify(parts.module)
    calls = timing.subgraph_calls(parts.module)
    assert [call.attrs["function"].name for call in calls] == [f"tidl_{index}" for index in range(len(calls))]
    assert len(calls) <= options.get("max_subgraphs", soc.limits.subgraphs or len(calls))
    assert sorted(map(id, [*parts.subgraph_of, *parts.fallbacks])) == sorted(map(id, module.main.nodes))
    assert {name for node, name in parts.subgraph_of.items() if computes(node)} == set(parts.subgraph_of.values())
    for call in calls:
        assert max(len(call.inputs), len(call.outputs)) <= (soc.limits.subgraph_ports or math.inf)
        broken = {why.rule for node in call.attrs["function"].nodes if (why := violation(node, soc, parts.bits))}
        assert broken <= {"axis"}  # which goes by the source's order of axes, and a rewritten layer keeps that label
    return parts


def subgraph_count(parts):
    return len(set(parts.subgraph_of.values()))


def rules(parts):
    """The rule behind each fallback, by the node's name."""
    return {node.name: why.rule for node, why in parts.fallbacks.items()}
