"""Says of each node on its own whether it may be offloaded, and in what form."""

from collections.abc import Mapping

from offramp.ir import Function, Node
from offramp.ir.cost import macs
from offramp.ir.traits import computes
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.legalize import LegalForm, legal_form
from offramp.partitioner.precision import missing_scales, unquantizable
from offramp.targets.soc import Soc

Verdict = LegalForm | Fallback


def judge(
    main: Function, soc: Soc, refused: Mapping[Node, Fallback], calibrated: bool, bits: int
) -> dict[Node, Verdict]:
    """`refused` has the nodes that the caller has ruled out already."""
    forms = {node: refused.get(node) or legal_form(node, soc, bits) for node in main.nodes}
    needs_float = _rest_of_refused_operators(forms) | unquantizable(main)

    def verdict(node: Node, form: Verdict) -> Verdict:
        if isinstance(form, Fallback):  # an infinite constant is often a mask, which is the better explanation
            return needs_float.get(node, form) if form.rule == "finite-constants" or node.op == "masked_softmax" else form
        return needs_float.get(node) or missing_scales(node, soc, calibrated, in_float=bits == 32) or form

    return {node: verdict(node, form) for node, form in forms.items()}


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
