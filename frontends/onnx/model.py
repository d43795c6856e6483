"""The structure of an ONNX file: parsing it, checking it, and putting its nodes in order."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from offramp.errors import OfframpError
from offramp.frontends.limits import check_nesting, check_node_count
from offramp.ir import Origin


def parse_model(data: bytes) -> onnx.ModelProto | None:
    """None if this is not a whole ONNX model. Many other files parse as protobuf, but lack its fields."""
    try:
        model = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
    return model if model.HasField("graph") and model.opset_import else None


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def origin_of(node: onnx.NodeProto, prefix: str = "") -> Origin:
    """An unnamed node goes by its first output, which any model viewer can search for."""
    return Origin(prefix + (node.name or next(filter(None, node.output), node.op_type)), node.op_type)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g


def _given_names(graph: onnx.GraphProto) -> list[str]:
    weights = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [*(port.name for port in graph.input), *(tensor.name for tensor in weights)]


def check_model(model: onnx.ModelProto) -> None:
    """Refuses what is too large or too deep, and names that are not text, which protobuf hands over as bytes."""
    count = 0

    def check(nodes: Sequence[onnx.NodeProto], names: list[str], depth: int) -> None:
        nonlocal count
        check_nesting(depth)
        check_node_count(count := count + len(nodes))
        for node in nodes:
            names += (node.name, node.op_type, node.domain, *node.input, *node.output)
            names += (attribute.name for attribute in node.attribute)
            for graph in subgraphs(node):
                check_graph(graph, depth + 1)
        if damaged := [name for name in names if not isinstance(name, str)]:
            raise OfframpError(f"the model is damaged: the name {damaged[0]!r} is not UTF-8 text")

    def check_graph(graph: onnx.GraphProto, depth: int) -> None:
        check(graph.node, [*_given_names(graph), *(port.name for port in graph.output)], depth)

    check_graph(model.graph, 0)
    for function in model.functions:
        check(function.node, [*function.input, *function.output], 1)


def _reads(node: onnx.NodeProto) -> list[str]:
    """A node's operands, and what its subgraphs take from the graphs around them."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {*_given_names(graph), *(name for inner in graph.node for name in inner.output)}
        read = [*(name for inner in graph.node for name in _reads(inner)), *(port.name for port in graph.output)]
        names += (name for name in read if name not in own)
    return names


def needed_tensors(
    graph: onnx.GraphProto, outputs: Sequence[str]
) -> Iterator[onnx.TensorProto | onnx.SparseTensorProto]:
    """The stored tensors that `outputs` depend on, those of subgraphs and of Constant nodes included."""
    nodes = needed_nodes(graph.node, outputs)
    read = {*outputs, *(name for node in nodes for name in _reads(node))}
    yield from (tensor for tensor in graph.initializer if tensor.name in read)
    yield from (sparse for sparse in graph.sparse_initializer if sparse.values.name in read)
    for node in nodes:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from needed_tensors(inner, [port.name for port in inner.output])


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after its producers and otherwise in the file's order."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise OfframpError(f"the model is not valid: two nodes produce the tensor {name!r}")
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (index := pending.pop()) not in sources:
            sources[index] = [producers[name] for name in _reads(nodes[index]) if name in producers]
            pending += sources[index]

    ordered: dict[int, None] = {}
    for root in sorted(sources):
        path = {root: iter(sources[root])}
        while path:
            index = next(reversed(path))
            source = next((source for source in path[index] if source not in ordered), None)
            if source is None:
                ordered[path.popitem()[0]] = None
            elif source in path:
                name = origin_of(nodes[source]).name
                raise OfframpError(f"the model is not valid: its graph has a cycle through the node {name!r}")
            else:
                path[source] = iter(sources[source])
    return [nodes[index] for index in ordered]
