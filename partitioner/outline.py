"""Turns each subgraph of a placement into a function of its own, which the main function calls."""

from collections.abc import Mapping

from offramp.ir import Function, Node, Value, parameter, set_label
from offramp.ir.control import call, free_values
from offramp.ir.rewrite import replay
from offramp.partitioner.legalize import LegalForm
from offramp.partitioner.placement import Placement
from offramp.partitioner.regions import outputs_of


def outline(placement: Placement, names: Mapping[int, str], forms: Mapping[Node, LegalForm]) -> Function:
    """`names` has the name of each segment that is a subgraph."""
    main = placement.problem.function
    by_segment: dict[int, list[Node]] = {}
    for node in main.nodes:
        by_segment.setdefault(placement.segment[node], []).append(node)
    new: dict[Value, Value] = {}
    for segment, nodes in sorted(by_segment.items()):
        inputs = free_values(nodes)
        arguments = {value: new.get(value, value) for value in inputs}
        if segment not in names:
            new |= replay(nodes, arguments)
            continue
        outputs = outputs_of(main, nodes)
        subgraph = _subgraph(names[segment], nodes, inputs, outputs, forms)
        for old, value in zip(outputs, call(subgraph, list(arguments.values()), "accelerator"), strict=True):
            new[old] = set_label(value, old.label) if old.label else value
    return Function(main.name, main.params, [new.get(value, value) for value in main.results])


def _subgraph(
    name: str, nodes: list[Node], inputs: list[Value], outputs: list[Value], forms: Mapping[Node, LegalForm]
) -> Function:
    params = {value: parameter(value.type) for value in inputs}
    for value, param in params.items():
        param.label = value.label

    def in_legal_form(node: Node, operands: tuple[Value, ...]) -> Value:
        form = forms[node]
        return replay(form.nodes, dict(zip(node.inputs, operands, strict=True)))[form.result]

    new = replay(nodes, params, in_legal_form)
    return Function(name, list(params.values()), [new[value] for value in outputs])
