"""Says of each node on its own whether it may be offloaded, and in what form."""

from collections.abc import Mapping
from dataclasses import replace

from offramp.ir import Function, Node
from offramp.ir.cost import macs
from offramp.ir.traits import computes
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.legalize import LegalForm, legal_form
from offramp.partitioner.precision import MASK, missing_scales, unquantizable
from offramp.partitioner.regions import consumers, producers
from offramp.targets.soc import Soc

Verdict = LegalForm | Fallback

_NO_LAYER = ("operator", "data-type", "exact-values")  # rules that no change to the layer's settings would meet
_CUT_OFF = "cut it off the end with --outputs"


def judge(
    main: Function, soc: Soc, refused: Mapping[Node, Fallback], calibrated: bool, bits: int
) -> dict[Node, Verdict]:
    """`refused` has the nodes that the caller has ruled out already."""
    forms = {node: refused.get(node) or legal_form(node, soc, bits) for node in main.nodes}
    needs_float = _rest_of_refused_operators(forms) | unquantizable(main)

    def verdict(node: Node, form: Verdict) -> Verdict:
        if isinstance(form, Fallback):  # where a mask is behind the refusal, it is the better explanation
            if node.op == "masked_softmax" and form.rule == "operator":
                return MASK
            return needs_float.get(node, form) if form.rule == "finite-constants" else form
        return needs_float.get(node) or missing_scales(node, soc, calibrated, in_float=bits == 32) or form

    verdicts = {node: verdict(node, form) for node, form in forms.items()}
    for node in _tail(main):
        if isinstance(why := verdicts[node], Fallback) and why.rule in _NO_LAYER:
            verdicts[node] = replace(why, remedy=", or ".join(filter(None, (why.remedy, _CUT_OFF))))
    return verdicts


def _tail(main: Function) -> set[Node]:
    """The nodes that come after a convolution or matrix product, and before none."""
    after: set[Node] = set()
    for node in main.nodes:
        if any(macs(producer) or producer in after for producer in producers(node)):
            after.add(node)
    before: set[Node] = set()
    for node in reversed(main.nodes):
        if macs(node) or not before.isdisjoint(consumers(main, node)):
            before.add(node)
    return after - before


def _rest_of_refused_operators(forms: Mapping[Node, Verdict]) -> dict[Node, Fallback]:
    """One source operator may become many nodes. If one of them has no layer, the cheap ones stay on the CPU with it.

    Offloading them would round the operator's intermediate values, and gain nothing. Its matrix products still may go.
    """
    causes = {
        node.origins[0]: form
        for node, form in forms.items()
        if isinstance(form, Fallback) and form.rule == "operator"
        if node.origins and computes(node) and node.op != "cast"
    }
    cheap = (node for node in forms if node.origins and computes(node) and not macs(node))
    return {node: causes[node.origins[0]] for node in cheap if node.origins[0] in causes}
