"""Says of each node on its own whether it may be offloaded, and in what form."""

from collections.abc import Mapping
from dataclasses import replace

from offramp.ir import Function, Node, Origin
from offramp.ir.cost import macs, tail
from offramp.ir.traits import FUNCTIONS, computes
from offramp.partitioner.allowlist import Fallback
from offramp.partitioner.legalize import LegalForm, legal_form
from offramp.partitioner.precision import MASK, missing_scales, unquantizable
from offramp.targets.soc import Soc
from offramp.targets.soc.operators import operator_name

Verdict = LegalForm | Fallback

_NO_LAYER = ("operator", "composite", "data-type", "exact-values")  # no change to the layer's settings would meet these
_CUT_OFF = "cut it off the end with --outputs"


def judge(
    main: Function, soc: Soc, refused: Mapping[Node, Fallback], calibrated: bool, bits: int
) -> dict[Node, Verdict]:
    """`refused` has the nodes that the caller has ruled out already."""
    forms = {node: refused.get(node) or legal_form(node, soc, bits) for node in main.nodes}
    needs_float = _kept_whole(forms) | unquantizable(main, soc, bits)

    def verdict(node: Node, form: Verdict) -> Verdict:
        if isinstance(form, Fallback):  # where a mask is behind the refusal, it is the better explanation
            if node.op == "masked_softmax" and form.rule == "operator":
                return MASK
            return needs_float.get(node, form) if form.rule == "finite-constants" else form
        return (
            needs_float.get(node)
            or missing_scales(node, soc, calibrated, in_float=bits == 32)
            or (_unrounded(node) if soc.limits.codes_only and not calibrated else None)
            or _marked_if_foreign(node, form, soc)
        )

    verdicts = {node: verdict(node, form) for node, form in forms.items()}
    for node in tail(main.nodes):
        if isinstance(why := verdicts[node], Fallback) and why.rule in _NO_LAYER:
            verdicts[node] = replace(why, remedy=", or ".join(filter(None, (why.remedy, _CUT_OFF))))
    return verdicts


def _unrounded(node: Node) -> Fallback | None:
    if node.output.dtype != "float32" or node.output.quant or not computes(node):
        return None
    reason = "the model gives its result no scale, and no calibration data was given"
    return Fallback("calibration", reason, "give calibration data")


def _kept_whole(forms: Mapping[Node, Verdict]) -> dict[Node, Fallback]:
    """One source operator may become many nodes. Its cheap ones stay on the CPU together, unrounded, in two cases.

    One of them has no layer, so that offloading the others would gain nothing. Or one is a function or a reduction, as
    in a softplus or an RMS norm: the squares and exponentials between those span too wide a range for codes.
    """
    parts: dict[Origin, list[Node]] = {}
    for node in forms:
        if node.origins and computes(node):
            parts.setdefault(node.origins[0], []).append(node)
    found: dict[Node, Fallback] = {}
    for nodes in parts.values():
        refusals = (forms[node] for node in nodes if node.op != "cast")
        cause = next((why for why in refusals if isinstance(why, Fallback) and why.rule == "operator"), None)
        if not cause and len(nodes) > 1 and any(node.op in (*FUNCTIONS, "reduce") for node in nodes):
            steps = ", ".join(dict.fromkeys(map(operator_name, nodes)))
            reason = f"it is computed in steps ({steps}), and the values between them are too wide in range to round"
            cause = Fallback("composite", reason, "replace it with an operator that can be offloaded")
        if cause:
            found |= {node: cause for node in nodes if not macs(node)}
    return found


def _marked_if_foreign(node: Node, form: LegalForm, soc: Soc) -> LegalForm:
    """A layer counts as rewritten if the vendor's own importer lacks the operator that it comes from."""
    known, source = soc.limits.source_operators, node.origins[0].op_type if node.origins else ""
    # A built model's operators have the IR's names, in lower case, and no importer reads those.
    if form.cause or known is None or source in known or not source[:1].isupper():
        return form
    return replace(form, cause=Fallback("source-operator", f"the {soc.name}'s own tools do not import {source}"))
