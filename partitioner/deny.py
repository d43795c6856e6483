"""The user's deny list: operator types in the source's, the IR's or Relay's spelling, and layer names."""

import difflib
from collections.abc import Iterable, Iterator

from offramp.ir import Function, Node
from offramp.partitioner.allowlist import Fallback

# Relay's names that are not an IR or source name once the prefix is dropped.
_RELAY = {
    "concatenate": ("concat",),
    "subtract": ("sub",),
    "multiply": ("mul",),
    "divide": ("div",),
    "biasadd": ("add",),
    "batchmatmul": ("matmul",),
    "batchflatten": ("flatten",),
    "batchnorm": ("batchnormalization",),
    "layernorm": ("layernormalization",),
    "instancenorm": ("instancenormalization",),
    "groupnorm": ("groupnormalization",),
    "stridedslice": ("slice",),
    "resize": ("resize2d",),
    "upsampling": ("resize2d",),
    "mean": ("reducemean",),
    "adaptiveavgpool2d": ("globalavgpool2d",),
    "broadcastto": ("broadcast",),
    "expanddims": ("unsqueeze",),
}
_RELAY_PREFIXES = ("nn.", "qnn.", "image.", "vision.")


def denied(function: Function, entries: Iterable[str]) -> tuple[dict[Node, Fallback], list[str]]:
    """The nodes that the entries keep on the CPU, and a notice for each entry that matches nothing.

    A fused node is denied if any of the source nodes in it is.
    """
    entries = list(dict.fromkeys(entries))
    by_name: dict[str, list[Node]] = {}
    by_type: dict[str, list[Node]] = {}
    for node in function.walk() if entries else ():
        for name in (*(origin.name for origin in node.origins), *(v.label.name for v in node.outputs if v.label)):
            by_name.setdefault(name, []).append(node)
        for spelling in _types_of(node):
            by_type.setdefault(_plain(spelling), []).append(node)
    found: dict[Node, Fallback] = {}
    notices = []
    for entry in entries:
        nodes = [*by_name.get(entry, ()), *(node for key in _spellings(entry) for node in by_type.get(key, ()))]
        found |= dict.fromkeys(nodes, Fallback("deny", f"{entry!r} is on the deny list", "take it off the deny list"))
        if not nodes:
            known = {*by_name, *(origin.op_type for node in function.walk() for origin in node.origins)}
            guess = "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(entry, known, 1))
            notices.append(f"the deny entry {entry!r} matches no operator type or layer name in the model{guess}")
    return found, notices


def _plain(spelling: str) -> str:
    return spelling.replace("_", "").lower()


def _spellings(entry: str) -> tuple[str, ...]:
    plain = _plain(entry.partition(".")[2] if entry.startswith(_RELAY_PREFIXES) else entry)
    return (plain, *_RELAY.get(plain, ()))


def _types_of(node: Node) -> Iterator[str]:
    yield node.op
    yield from (origin.op_type for origin in node.origins)
    if activation := node.attrs.get("activation"):
        yield activation.kind
        if (activation.kind, activation.alpha, activation.beta) == ("clip", 0, float("inf")):
            yield "relu"
    if node.op.endswith("pool2d") and node.attrs["window"].covers(*node.inputs[0].shape[1:3]):
        yield f"global_{node.op}"
    if node.op == "arg_reduce":
        yield f"arg{node.attrs['kind']}"
