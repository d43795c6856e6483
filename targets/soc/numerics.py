"""A SoC's integer arithmetic, layer by layer: the `[numerics]` table of its description.

Each default is the freest choice, which is also what a description of format version 1 means.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from offramp.ir import Node
from offramp.ir.activation import FORMULAS, FUSABLE
from offramp.ir.ops import OPS
from offramp.targets.soc.schema import one_of

ALL = "all"
INPUT, CONSTANT = "input", "constant"  # a subgraph's input, and a constant operand other than weights
# The functions whose results have a range that is known beforehand.
BOUNDED = {"sigmoid": (0.0, 1.0), "hard_sigmoid": (0.0, 1.0), "softmax": (0.0, 1.0), "tanh": (-1.0, 1.0)}

_SPECIAL_CASES = ("batch_norm", "instance_norm", "global_avg_pool2d")  # of conv2d, normalize and avg_pool2d
_OPERATORS = [name for name, op in OPS.items() if op.kind != "control" and name != "activation"]
LayerKinds = tuple[Annotated[str, one_of(ALL, INPUT, CONSTANT, *_SPECIAL_CASES, *FORMULAS, *_OPERATORS)], ...]


def layer_kind(node: Node) -> str:
    """What the lists of `Numerics` call a node. Most go by their operator, and an activation by its function."""
    if node.op == "activation":
        return str(node.attrs["activation"].kind)
    if node.op == "avg_pool2d" and node.attrs["window"].covers(*node.inputs[0].shape[1:3]):
        return "global_avg_pool2d"
    if node.attrs.get("expanded"):
        return "conv2d_transpose"  # written as an ordinary convolution, which the chip does not see
    if node.op == "conv2d" and node.attrs["groups"] == node.inputs[1].size > 1:
        return "batch_norm"
    if node.op == "normalize" and node.output.rank - 1 not in node.attrs["axes"]:
        return "instance_norm"
    return node.op


def lists(kinds: tuple[str, ...], layer: Node | str) -> bool:
    """Whether one of the lists of `Numerics` takes in a node, or a kind of layer."""
    return ALL in kinds or (layer if isinstance(layer, str) else layer_kind(layer)) in kinds


@dataclass(frozen=True)
class Numerics:
    """docs/simulation.md explains each key."""

    power_of_two: bool
    per_channel_weights: bool
    asymmetric_activations: bool
    takes_prequantized: bool
    unsigned_codes: bool = True
    weight_bits: Annotated[int, Meta(ge=8, le=16, multiple_of=8)] = 16
    fused_activations: tuple[Annotated[str, one_of(*sorted(FUSABLE))], ...] = tuple(sorted(FUSABLE))
    zero_point_layers: LayerKinds = (ALL,)
    width_changing_layers: LayerKinds = (ALL,)
    per_tensor_weight_layers: LayerKinds = ()
    signed_operand_layers: LayerKinds = ()
    signed_result_layers: LayerKinds = ()
    format_keeping_layers: LayerKinds = ()
    fixed_scale_layers: tuple[Annotated[str, one_of(*BOUNDED)], ...] = ()
    widens_small_tensors: bool = True
    scales_inputs: bool = True
    results: Annotated[str, one_of("float", "parts", "whole")] = "float"

    def has_scales_of(self, other: "Numerics") -> bool:
        """Whether the two have the same kinds of scale, whatever their rules for single layers."""
        keys = ("power_of_two", "per_channel_weights", "asymmetric_activations", "takes_prequantized")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def fuses(self, node: Node) -> bool:
        """False if the activation that `node` carries needs a layer of its own. A pre-quantized node stays whole."""
        activation = None if node.op == "activation" else node.attrs.get("activation")
        return activation is None or activation.kind in self.fused_activations or node.output.quant is not None

    def allows_zero_point(self, layer: Node | str) -> bool:
        return self.asymmetric_activations and lists(self.zero_point_layers, layer)

    def for_weights_of(self, layer: Node) -> "Numerics":
        """These numerics, with `per_channel_weights` as it holds for one layer."""
        return replace(self, per_channel_weights=False) if lists(self.per_tensor_weight_layers, layer) else self
