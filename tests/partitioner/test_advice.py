"""Which change to a model is advised first, and in what words."""

import pytest

from offramp.ir import builder as b
from offramp.partitioner.advice import best_changes
from offramp.targets.mma import timing
from offramp.targets.soc import load_soc
from support.graphs import conv, module_of, tensor
from support.partitions import AM68A, named, partitioned


def refused(op, x):
    with named(op, op.title()):
        return b.elementwise(op, x)


def network(*between, after=(), depth=2):
    x = tensor(1, 56, 56, 32)
    y = conv(x, 32, pad=1)
    for op in between:
        y = refused(op, y)
    for _ in range(depth - 1):
        y = conv(y, 32, pad=1)
    for op in after:
        y = refused(op, y)
    return module_of(x, y)


def estimated_ms(module):
    return timing.estimate(partitioned(module, policy="latency").module, AM68A).total_ms


def test_fallbacks_that_only_pay_together_are_advised_together():
    split = network("erf", "round")
    first, *_ = best_changes(partitioned(split, policy="latency"))
    assert [node.name for node in sorted(first.nodes, key=lambda node: node.serial)] == ["erf", "round"]
    assert "only together" in first.text
    assert first.gain_ms == pytest.approx(estimated_ms(split) - estimated_ms(network()), abs=0.06)


def test_only_a_layer_at_the_end_is_to_be_cut_off():
    parts = partitioned(network("erf", after=["round"]))
    assert {node.name: "--outputs" in why.remedy for node, why in parts.fallbacks.items()} == {
        "erf": False,
        "round": True,
    }


def test_a_layer_is_called_slow_only_if_its_share_matters():
    assert not best_changes(partitioned(network(depth=30)))
    x = tensor(1, 112, 112, 64)
    (change,) = best_changes(partitioned(module_of(x, conv(x, 64, pad=1))))
    assert "slowest offloaded layer" in change.text


def test_no_time_is_given_for_an_unknown_cpu():
    parts = partitioned(network("erf"), load_soc("cpu"), policy="latency", deny=["erf"])
    assert sum(node.op == "conv2d" for node in parts.subgraph_of) == 2
    assert not best_changes(parts)
