"""Partitions a module: judges each node, lets a policy place them, and outlines the subgraphs as functions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from offramp.errors import OfframpError
from offramp.ir import Function, Module, Node, Value, parameter, set_label
from offramp.ir.control import call, free_values
from offramp.ir.cost import macs
from offramp.ir.rewrite import clone, replay
from offramp.ir.traits import computes
from offramp.partitioner import search
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.deny import denied
from offramp.partitioner.legalize import LegalForm, legal_form
from offramp.partitioner.plan import Plan, Problem
from offramp.partitioner.precision import NEEDS_DATA, missing_scales, unquantizable
from offramp.partitioner.regions import first_plan, outputs_of
from offramp.targets.mma import timing
from offramp.targets.soc import Soc

POLICIES = {"latency": search.fastest, "coverage": search.widest}
NO_OFFLOAD = Fallback("no-offload", "offloading is turned off")


@dataclass(frozen=True)
class Partition:
    """`module` is `source` with its subgraphs called. The mappings are keyed by the nodes of `source.main`."""

    module: Module
    source: Module
    soc: Soc
    policy: str
    bits: int
    stages: Mapping[Node, int]  # nodes run in the order of these
    subgraph_of: Mapping[Node, str]
    fallbacks: Mapping[Node, Fallback]  # every node that is in no subgraph
    rewritten: Mapping[Node, Fallback]  # the offloaded nodes that were rewritten, with the limit that they broke
    notices: tuple[str, ...]
    problem: Problem


def partition(
    module: Module,
    soc: Soc,
    *,
    policy: str = "latency",
    max_subgraphs: int = 16,
    deny: Iterable[str] = (),
    bits: int = 8,
    offload: bool = True,
    calibrated: bool = True,
) -> Partition:
    """`calibrated` says whether there is data with which to choose scales."""
    if policy not in POLICIES:
        raise OfframpError(f"unknown policy {policy!r}; use {' or '.join(POLICIES)}")
    main = module.main
    refused, notices = denied(main, deny)
    if max_subgraphs > soc.limits.subgraphs:
        notices.append(f"max_subgraphs is {max_subgraphs}, but the {soc.name} takes at most {soc.limits.subgraphs}")
    verdicts = _judge(main, soc, refused, calibrated, bits) if offload else dict.fromkeys(main.nodes, NO_OFFLOAD)
    forms = {node: verdict for node, verdict in verdicts.items() if isinstance(verdict, LegalForm)}
    problem = Problem(
        main,
        on_cpu={node: timing.arm_ms(node, soc) for node in main.nodes},
        on_accelerator={node: sum(timing.layer_ms(n, soc, bits) for n in form.nodes) for node, form in forms.items()},
        crossing={value: timing.crossing_ms(value, soc) for value in main.users},
        dispatch=soc.accelerator.dispatch_ms,
        max_subgraphs=min(max_subgraphs, soc.limits.subgraphs),
        max_ports=soc.limits.subgraph_ports,
    )
    plan = POLICIES[policy](problem)
    names = {stage: f"tidl_{index}" for index, stage in enumerate(sorted(plan.subgraphs))}
    subgraph_of = {node: names[stage] for node, stage in plan.stage.items() if stage in names}
    fallbacks = {node: verdict for node, verdict in verdicts.items() if isinstance(verdict, Fallback)}
    fallbacks |= _passed_over(plan, policy)
    notices += _wanting_data(fallbacks)
    rewritten = {node: cause for node in subgraph_of if (cause := forms[node].cause)}
    outlined = replace(module, main=_outline(plan, names, forms)) if names else module
    return Partition(
        outlined, module, soc, policy, bits, plan.stage, subgraph_of, fallbacks, rewritten, tuple(notices), problem
    )


def _judge(
    main: Function, soc: Soc, refused: Mapping[Node, Fallback], calibrated: bool, bits: int
) -> dict[Node, LegalForm | Fallback]:
    forms = {node: refused.get(node) or legal_form(node, soc) for node in main.nodes}
    delicate = _scraps(forms) | unquantizable(main)

    def verdict(node: Node, form: LegalForm | Fallback) -> LegalForm | Fallback:
        if isinstance(form, Fallback):  # an infinite constant is often a mask, which is the better explanation
            return delicate.get(node, form) if form.rule == "finite-constants" or node.op == "masked_softmax" else form
        return delicate.get(node) or missing_scales(node, soc, calibrated, in_float=bits == 32) or form

    return {node: verdict(node, form) for node, form in forms.items()}


def _scraps(forms: Mapping[Node, LegalForm | Fallback]) -> dict[Node, Fallback]:
    """The light arithmetic of a source node that falls back in part. It goes with the rest, and is not rounded."""
    refusals = ((node, form) for node, form in forms.items() if isinstance(form, Fallback) and form.rule == "operator")
    causes = {
        origin: why for node, why in refusals if computes(node) and node.op != "cast" for origin in node.origins[:1]
    }
    light = (node for node in forms if node.origins and computes(node) and not macs(node))
    return {node: causes[node.origins[0]] for node in light if node.origins[0] in causes}


def _wanting_data(fallbacks: Mapping[Node, Fallback]) -> Iterator[str]:
    for rule, kind in NEEDS_DATA.items():
        if names := [node.name for node, why in fallbacks.items() if why.rule == rule and computes(node)]:
            count = len(set(names))
            layers = f"{count} {kind} layers stay" if count > 1 else f"1 {kind} layer stays"
            yield f"{layers} on the CPU because no calibration data was given (the first is {names[0]})"


def _passed_over(plan: Plan, policy: str) -> dict[Node, Fallback]:
    """Why each node that the accelerator would take is on the CPU all the same."""
    problem = plan.problem
    left = [node for node in problem.on_accelerator if plan.stage[node] % 2 == 0]
    if not left:
        return {}
    first = first_plan(problem)
    used = {first.stage[node] for members in plan.subgraphs.values() for node in members}
    full = len(plan.subgraphs) >= problem.max_subgraphs

    def reason(node: Node) -> Fallback:
        stage = first.stage[node]
        if stage % 2 == 0 and len(set(node.inputs)) >= problem.max_ports:
            ports = f"it has {len(set(node.inputs))} inputs, and a subgraph has {problem.max_ports} ports"
            return Fallback("ports", ports, "join its inputs in smaller groups")
        if stage % 2 == 0 and not computes(node):
            return Fallback("no-compute", "it only moves data, and no offloaded layer that computes is next to it")
        if policy == "coverage" or (full and stage not in used and _gain(first, stage, gains) > 0):
            count = f"the model would need {len(first.subgraphs)} subgraphs, and the limit is {problem.max_subgraphs}"
            return Fallback("max-subgraphs", count, "raise max_subgraphs, or remove the fallbacks that split it")
        if stage in used:
            reason = f"it is estimated at {problem.on_cpu[node]:.3f} ms on the CPU, and moving it over gains nothing"
        else:
            reason = f"a subgraph for it would lose an estimated {-_gain(first, stage, gains):.3f} ms"
        return Fallback("cost", reason, 'use policy "coverage" to offload it all the same')

    gains: dict[int, float] = {}
    return {node: reason(node) for node in left}


def _gain(plan: Plan, stage: int, known: dict[int, float]) -> float:
    """The time that one subgraph saves."""
    if stage not in known:
        mark, before = plan.mark(), plan.ms
        plan.move_all(dict.fromkeys(plan.members(stage), stage + 1))
        known[stage] = plan.ms - before
        plan.undo(mark)
    return known[stage]


def _outline(plan: Plan, names: Mapping[int, str], forms: Mapping[Node, LegalForm]) -> Function:
    main = plan.problem.function
    by_stage: dict[int, list[Node]] = {}
    for node in main.nodes:
        by_stage.setdefault(plan.stage[node], []).append(node)
    new: dict[Value, Value] = {}
    for stage, nodes in sorted(by_stage.items()):
        inputs = free_values(nodes)
        arguments = {value: new.get(value, value) for value in inputs}
        if stage not in names:
            new |= replay(nodes, arguments)
            continue
        outputs = outputs_of(main, nodes)
        results = call(_subgraph(names[stage], nodes, inputs, outputs, forms), list(arguments.values()), "accelerator")
        new |= {
            old: set_label(value, old.label) if old.label else value
            for old, value in zip(outputs, results, strict=True)
        }
    return Function(main.name, main.params, [new.get(value, value) for value in main.results])


def _subgraph(
    name: str, nodes: list[Node], inputs: list[Value], outputs: list[Value], forms: Mapping[Node, LegalForm]
) -> Function:
    params = {value: parameter(value.type) for value in inputs}
    for value, param in params.items():
        param.label = value.label

    def in_legal_form(node: Node, operands: tuple[Value, ...]) -> Value:
        form = forms[node]
        if not form.cause:
            return clone(node, operands)[0]
        return replay(form.nodes, dict(zip(node.inputs, operands, strict=True)))[form.result]

    new = replay(nodes, params, in_legal_form)
    return Function(name, list(params.values()), [new[value] for value in outputs])
