"""A whole model: its inputs, the operators that its outputs need, and the state that it keeps between runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from offramp import ir
from offramp.frontends.bounded import Bounds
from offramp.frontends.options import ImportOptions
from offramp.frontends.tflite import tensors
from offramp.frontends.tflite.graph import Importer
from offramp.frontends.tflite.reader import Operator, Subgraph, Tensor, read_model
from offramp.frontends.tflite.signatures import choose_signature
from offramp.frontends.tflite.table import Operand, Virtual
from offramp.ir import Function, Module, Origin, Value
from offramp.ir.rewrite import inline


def import_tflite(data: bytes, options: ImportOptions | None = None, path: Path | None = None) -> Module:
    """Ports have their tensors' names, and also answer to the signature's. `path` is the model's file."""
    options = options or ImportOptions()
    subgraphs, signatures = read_model(data, path)
    signature = choose_signature(signatures, options)
    importer, graph = Importer(subgraphs, Bounds(options.max_length)), subgraphs[signature.subgraph]
    inputs, outputs = _by_name(graph.inputs), _by_name(graph.outputs)
    aliases = _aliases(inputs, signature.inputs)
    given_shapes = {aliases.get(name, name): shape for name, shape in (options.input_shapes or {}).items()}
    options = replace(options, input_shapes=given_shapes)
    computed = {tensor.name: tensor for operator in graph.operators for tensor in operator.outputs}
    named = {**signature.outputs, **computed, **inputs, **outputs}
    output_names = options.choose_outputs(list(outputs), named)
    wanted = [named[name] for name in output_names]
    operators = _needed(importer, graph, wanted)
    if options.outputs is not None:
        read = {*wanted, *(tensor for operator in operators for tensor in operator.inputs)}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor in read or name in given_shapes}

    declared = {name: [None if at < 0 else at for at in tensor.signature] for name, tensor in inputs.items()}
    params: dict[Tensor, Value] = {}
    for name, shape in options.bind_shapes(declared).items():
        with importer.refusals.converting(Origin(name, "input")):
            params[inputs[name]] = ir.parameter(tensors.type_of(inputs[name], shape), name)
    for tensor in (tensor for subgraph in importer.subgraphs for tensor in subgraph.tensors if tensor.is_variable):
        with importer.refusals.converting(Origin(tensor.name, "variable")):
            importer.declare(tensor, tensors.zeros(tensor))

    live: dict[Tensor, Operand] = {tensor: params.get(tensor) or importer.guess(tensor) for tensor in inputs.values()}
    results = importer.run(operators, live, wanted)
    for name, result in zip(output_names, results, strict=True):
        if isinstance(result, Virtual) and result.objection:
            importer.refusals.add(Origin(name, "output"), result.objection)
    importer.refusals.raise_if_any()
    values = [result for result in results if isinstance(result, Value)]
    main = Function("main", [params[tensor] for tensor in inputs.values()], values)
    module = importer.bounds.finish(Module(main, tuple(inputs), tuple(output_names)))
    main, state = _with_state(importer, list(main.params), list(module.outputs))
    aliases = {alias: name for alias, name in aliases.items() if name in inputs}
    return replace(module, main=main, state=state, aliases=aliases)


def _aliases(ports: Mapping[str, Tensor], signature: Mapping[str, Tensor]) -> dict[str, str]:
    """From the signature's names to the ports'. One that is a port's own name keeps that meaning."""
    names = {tensor: name for name, tensor in ports.items()}
    return {alias: names[tensor] for alias, tensor in signature.items() if tensor in names and alias not in ports}


def _by_name(ports: Sequence[Tensor]) -> dict[str, Tensor]:
    """The format lets names repeat; a bundle does not."""
    named: dict[str, Tensor] = {}
    for slot, tensor in enumerate(ports):
        name = tensor.name
        while name in named:
            name = f"{name}_{slot}"
        named[name] = tensor
    return named


def _needed(importer: Importer, graph: Subgraph, outputs: Sequence[Tensor]) -> list[Operator]:
    """The operators behind `outputs`. If those read a variable, then also the ones that write variables."""

    def behind(roots: set[Operator]) -> list[Operator]:
        wanted: set[Tensor | None] = set(outputs)
        kept = []
        for operator in reversed(graph.operators):
            if operator in roots or not wanted.isdisjoint(operator.outputs):
                kept.append(operator)
                wanted.update(operator.inputs)
        return kept[::-1]

    operators = behind(set())
    if not any(operator.type == "READ_VARIABLE" for operator in importer.within(operators)):
        return operators
    return behind({op for op in graph.operators if any(o.type == "ASSIGN_VARIABLE" for o in importer.within([op]))})


def _with_state(importer: Importer, params: list[Value], results: list[Value]) -> tuple[Function, tuple[ir.Array, ...]]:
    """A variable that no run changes becomes a constant."""
    changed = [key for key, (param, _) in importer.state.items() if importer.variables[key] is not param]
    fixed = dict(pair for key, pair in importer.state.items() if key not in changed)
    params = params + [importer.state[key][0] for key in changed]
    results = results + [importer.variables[key] for key in changed]
    if fixed:
        results = inline(Function("main", [*params, *fixed], results), [*params, *fixed.values()])
    return Function("main", params, results), tuple(tensors.codes(importer.state[key][1]).array for key in changed)
