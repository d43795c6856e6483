"""Partitions a module: judges each node, lets a policy place those that pass, and outlines the subgraphs."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from offramp.errors import OfframpError
from offramp.ir import Function, Module, Node
from offramp.ir.traits import computes
from offramp.partitioner import search
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.deny import denied
from offramp.partitioner.legalize import LegalForm
from offramp.partitioner.outline import outline
from offramp.partitioner.passed_over import passed_over
from offramp.partitioner.placement import Problem
from offramp.partitioner.precision import kept_in_float, missing_data_notices
from offramp.partitioner.verdicts import judge
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

POLICIES = {"latency": search.fastest, "coverage": search.widest}
NO_OFFLOAD = Fallback("no-offload", "offloading is turned off")
UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Partition:
    """`module` is `source` with its subgraphs called. The mappings are keyed by the nodes of `source.main`."""

    module: Module
    source: Module
    soc: Soc
    policy: str
    bits: int
    segments: Mapping[Node, int]  # nodes run in the order of these
    subgraph_of: Mapping[Node, str]
    fallbacks: Mapping[Node, Fallback]  # every node that is in no subgraph
    rewritten: Mapping[Node, Fallback]  # the offloaded nodes that were rewritten, with the limit that they broke
    notices: tuple[str, ...]
    problem: Problem
    forms: Mapping[Node, LegalForm]  # of the nodes that may be offloaded
    core: str | None = None  # the CPU that the times are for, where the SoC's description has none

    def is_work(self, node: Node) -> bool:
        """Whether the node counts as a layer that computes. What only moves data seldom does.

        But a file for a `codes_only` chip keeps each refused move, and each move of floats that no quantized layer
        is next to, as an operator for the CPU. The model's own conversions become the file's ports.
        """
        why = self.fallbacks.get(node)
        if computes(node) or not (why and self.soc.limits.codes_only) or node.op in ("convert", "bitcast"):
            return computes(node)
        if why.rule == "no-compute":
            return not node.output.quant
        return why.rule != "cost" and not (node.op == "reshape" and node.output.dtype != "float32")


def partition(
    module: Module,
    soc: Soc,
    *,
    policy: str = "latency",
    max_subgraphs: int | None = None,
    deny: Iterable[str] = (),
    keep_float: Mapping[str, str] | None = None,
    bits: int = 8,
    offload: bool = True,
    calibrated: bool = True,
) -> Partition:
    """`calibrated` says whether there is data with which to choose scales.

    `keep_float` names the layers whose values calibration found that no scale can hold, each with the reason.
    Without `max_subgraphs`, only the SoC's own limit holds.
    """
    if policy not in POLICIES:
        raise OfframpError(f"unknown policy {policy!r}; use {' or '.join(POLICIES)}")
    main = module.main
    refused, notices = denied(main, deny)
    refused = kept_in_float(main, keep_float or {}) | refused
    most = soc.limits.subgraphs or UNLIMITED
    if max_subgraphs is not None:
        if max_subgraphs > most:
            notices.append(f"max_subgraphs is {max_subgraphs}, but the {soc.name} takes at most {most}")
        most = min(most, max_subgraphs)

    verdicts = judge(main, soc, refused, calibrated, bits) if offload else dict.fromkeys(main.nodes, NO_OFFLOAD)
    forms = {node: verdict for node, verdict in verdicts.items() if isinstance(verdict, LegalForm)}
    problem = priced(main, forms, soc, bits, most)
    placement = POLICIES[policy](problem)

    names = {segment: f"tidl_{index}" for index, segment in enumerate(sorted(placement.subgraphs))}
    subgraph_of = {node: names[segment] for node, segment in placement.segment.items() if segment in names}
    fallbacks = {node: verdict for node, verdict in verdicts.items() if isinstance(verdict, Fallback)}
    fallbacks |= passed_over(placement, policy, soc)
    return Partition(
        module=replace(module, main=outline(placement, names, forms)) if names else module,
        source=module,
        soc=soc,
        policy=policy,
        bits=bits,
        segments=placement.segment,
        subgraph_of=subgraph_of,
        fallbacks=fallbacks,
        rewritten={node: cause for node in subgraph_of if (cause := forms[node].cause)},
        notices=(*notices, *missing_data_notices(fallbacks)),
        problem=problem,
        forms=forms,
    )


def priced(main: Function, forms: Mapping[Node, LegalForm], soc: Soc, bits: int, max_subgraphs: int) -> Problem:
    return Problem(
        main,
        on_cpu={node: timing.arm_ms(node, soc) for node in main.nodes},
        on_accelerator={node: sum(timing.layer_ms(n, soc, bits) for n in form.nodes) for node, form in forms.items()},
        crossing={value: timing.crossing_ms(value, soc) for value in main.users},
        dispatch=timing.dispatch_ms(soc),
        max_subgraphs=max_subgraphs,
        max_ports=soc.limits.subgraph_ports or UNLIMITED,
    )
