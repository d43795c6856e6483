"""The three ways into TI's tools, with the files and options of each. A way that cannot work is left out, and said."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from offramp.exporters.exporter import Exporter, name_some, subgraphs_of
from offramp.exporters.onnx import files as onnx_files
from offramp.exporters.onnx.files import EQUALIZED, QDQ, OnnxModels
from offramp.exporters.onnx.model import Written, to_onnx
from offramp.exporters.onnx.placement import DEQUANTIZE, QUANTIZE, stays_float
from offramp.exporters.tidl.layers import LayerGraph
from offramp.exporters.tidl.prototxt import prototxt
from offramp.exporters.tidl.rules import broken_axis_rules, broken_rules
from offramp.ir import Module, Node, Value, constant
from offramp.ir.rewrite import clone, map_bodies, rewrite
from offramp.ir.traits import WEIGHTED
from offramp.messages import Notify
from offramp.quantizer import Quantized, subgraph_of
from offramp.targets.soc import Soc

OPTIONS_VERSION = 1
OPTIONS, PROTOTXT, ROUNDED = "tidl_options.json", "quant_params.prototxt", "rounded.onnx"
DENIED = "deny_list.txt"
WIDE_OUTPUTS = "output_feature_16bit_names_list.txt"
WIDE_WEIGHTS = "params_16bit_names_list.txt"
FILES = {
    **onnx_files.FILES,
    DENIED: "its nodes that stay on the CPU",
    WIDE_OUTPUTS: "its tensors that need 16 bits",
    WIDE_WEIGHTS: "its layers whose weights need 16 bits, by the name of their output",
    ROUNDED: "the float model with the rounded weights and corrected biases",
    PROTOTXT: "its ranges and biases, in TI's form",
    OPTIONS: "TI's compile options, for each of these models that its tools can take",
}

Options = dict[str, str | int]
_SCALE_TYPE = "advanced_options:quantization_scale_type"
_MOST_NODES = "advanced_options:max_num_subgraph_nodes"
_DEFAULT_NODES = {True: 2048, False: 846}  # TI's, for a QDQ model and for another
_ANY_SCALE, _POWER_OF_TWO, _ASYMMETRIC = 0, 1, 4
_WAYS = {
    QDQ: QDQ,
    ROUNDED: f"{ROUNDED} with {PROTOTXT}",
    EQUALIZED: f"{EQUALIZED}, which TI's tools calibrate afresh",
}


class _HandOff:
    def __init__(self, quantized: Quantized, soc: Soc) -> None:
        self.quantized, self.soc = quantized, soc
        self.models = OnnxModels(quantized, soc)
        self.subgraph_count = len(subgraphs_of(quantized.module))
        pairs = self.models.counterparts.items() if self.models.formats else ()  # with no formats, all is float
        floats = {exact: rounded for exact, rounded in pairs if stays_float(rounded)}
        self.denied = _deny_list(quantized.equalized, self.models.equalized, floats)
        self.denied_in_qdq = _deny_list(quantized.module, self.models.qdq, floats.values())
        self.wide_outputs = [name for name, quant in self.models.formats.items() if quant.bits == 16]
        self.wide_weights = [
            self.models.equalized.tensors[exact.output]
            for exact, rounded in self.models.counterparts.items()
            if rounded.op in WEIGHTED and (quant := rounded.inputs[1].quant) and quant.bits == 16
        ]

    def contents(self, notify: Notify) -> dict[str, bytes]:
        files = self.models.contents(notify)
        files |= {
            DENIED: _lines(self.denied),
            WIDE_OUTPUTS: _lines(self.wide_outputs),
            WIDE_WEIGHTS: _lines(self.wide_weights),
        }
        obstacles = self._obstacles()
        ways = {QDQ: self._qdq_options, ROUNDED: self._rounded_options, EQUALIZED: self._equalized_options}
        options = {model: ways[model]() for model in ways if model not in obstacles}
        if ROUNDED in options:
            rounded = self._rounded.model
            files[ROUNDED] = rounded.SerializeToString()
            files[PROTOTXT] = prototxt(LayerGraph(rounded.graph, self.denied), self.models.formats)
        table = {"format_version": OPTIONS_VERSION, "options": options, "left_out": obstacles}
        files[OPTIONS] = json.dumps(table, indent=2).encode() + b"\n"
        self._explain(obstacles, list(options), notify)
        return files

    def _obstacles(self) -> dict[str, str]:
        """Why TI's tools cannot take a model, for each that they cannot."""
        if not self.subgraph_count:
            return dict.fromkeys(_WAYS, "no layer is offloaded")
        obstacles = {}
        if not self.soc.numerics.takes_prequantized:
            obstacles[QDQ] = f"the {self.soc.name} takes no pre-quantized model"
        else:
            qdq = self.models.qdq.model, self.denied_in_qdq
            if broken := broken_rules(*qdq) | broken_axis_rules(*qdq, self.soc.limits):
                obstacles[QDQ] = _in_words(broken)
        if broken := broken_axis_rules(self.models.equalized.model, self.denied, self.soc.limits):
            obstacles[EQUALIZED] = obstacles[ROUNDED] = _in_words(broken)
        if self.quantized.calibration is None:
            obstacles[ROUNDED] = "no layer was calibrated"
        elif self.subgraph_count > 1:
            obstacles[ROUNDED] = f"the prototxt is for one subgraph, and this model has {self.subgraph_count}"
        if self.quantized.equalized.is_quantized:
            obstacles[EQUALIZED] = obstacles[ROUNDED] = "the source has scales of its own"
        return obstacles

    def _explain(self, obstacles: dict[str, str], working: Sequence[str], notify: Notify) -> None:
        """Only the obstacles that cost the user a better way are worth a notice. The ways are in order of merit."""
        if working:
            remedy = f"use {_WAYS[working[0]]}; its options are in {OPTIONS}"
        elif self.subgraph_count:
            remedy = f"give them the source: TFLite with {_SCALE_TYPE} 3, or else the float model"
        else:
            notify("no layer is offloaded, so there is nothing for TI's tools to compile")
            return
        for model in (QDQ, ROUNDED):
            if model in obstacles and not (model == ROUNDED and self.quantized.calibration is None):
                notify(f"TI's tools cannot take {_WAYS[model]}: {obstacles[model]}. Instead, {remedy}")
        if working[:1] == [ROUNDED] and self._has_more_than_the_prototxt_holds:
            notify(f"{PROTOTXT} is symmetric and per tensor, so that way is less accurate than the bundle predicts")
        if working[:1] == [ROUNDED] and self.denied:
            notify(
                f"TI documents the prototxt for wholly offloaded models, and this one leaves {name_some(self.denied)} "
                f"on the CPU; cut it with --outputs, or use {_WAYS[EQUALIZED]}"
            )
        if unlistable := [name for name in self.wide_outputs if "," in name]:
            notify(f"TI's lists cannot hold a name with a comma; rename {name_some(unlistable)} in the source")

    @property
    def _has_more_than_the_prototxt_holds(self) -> bool:
        values = (value for node in self.models.counterparts.values() for value in node.inputs)
        return any(value.quant.axis is not None or value.quant.zero_point for value in values if value.quant)

    def _options(self, written: Written, denied: Sequence[str]) -> Options:
        """What the three ways share."""
        widths = {quant.bits for quant in self.models.formats.values()}
        options: Options = {"tensor_bits": min(widths, default=32), "max_num_subgraphs": self.subgraph_count}
        # TI's tools cut a subgraph that has more nodes than this, and then max_num_subgraphs leaves a part on the CPU.
        offloaded = len(written.model.graph.node) - len(denied)
        options[_MOST_NODES] = max(offloaded, _DEFAULT_NODES[written is self.models.qdq])
        lists = {"deny_list:layer_name": denied}
        if len(widths) > 1:
            made = {name for node in written.model.graph.node for name in (*node.input, *node.output)}
            lists["advanced_options:output_feature_16bit_names_list"] = [
                name for name in self.wide_outputs if name in made
            ]
            lists["advanced_options:params_16bit_names_list"] = self.wide_weights
        return options | {key: ", ".join(names) for key, names in lists.items() if names}

    def _qdq_options(self) -> Options:
        own: Options = {"advanced_options:prequantized_model": 1, _SCALE_TYPE: _ASYMMETRIC}
        return self._options(self.models.qdq, self.denied_in_qdq) | own

    def _rounded_options(self) -> Options:
        scale_type = _POWER_OF_TWO if self.soc.numerics.power_of_two else _ANY_SCALE
        own: Options = {"advanced_options:quant_params_proto_path": PROTOTXT, _SCALE_TYPE: scale_type}
        return self._options(self._rounded, self.denied) | own

    def _equalized_options(self) -> Options:
        scale_type = _ASYMMETRIC if self.soc.numerics.asymmetric_activations else _ANY_SCALE
        return self._options(self.models.equalized, self.denied) | {"accuracy_level": 1, _SCALE_TYPE: scale_type}

    @cached_property
    def _rounded(self) -> Written:
        """The corrected biases make up for the rounding of these very weights, so the two must travel together."""

        def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
            if node.op not in WEIGHTED or node not in self.models.counterparts:
                return None
            _, weights, bias = self.models.counterparts[node].inputs
            return clone(node, [inputs[0], constant(weights.array), constant(bias.array)])

        module = self.quantized.equalized
        main = map_bodies(module.main, lambda subgraph: rewrite(subgraph, rule))
        return to_onnx(replace(module, main=main), self.models.dialect)


def _deny_list(module: Module, written: Written, float_nodes: Iterable[Node]) -> list[str]:
    """With a subgraph's `float_nodes`, since an accelerator would round a concat's parts to one scale."""
    on_cpu = [*(node for node in module.main.nodes if not subgraph_of(node)), *float_nodes]
    listed = {name for node in on_cpu for name in written.nodes[node]}
    of_a_layer = {name for names in written.nodes.values() for name in names}
    found, cpu_tensors = [], set[str]()
    for node in written.model.graph.node:
        lays_out_a_cpu_result = node.name not in of_a_layer and node.input[0] in cpu_tensors
        if node.op_type not in (QUANTIZE, DEQUANTIZE) and (node.name in listed or lays_out_a_cpu_result):
            found.append(node.name)
            cpu_tensors.update(node.output)
    return found


def _in_words(broken: Mapping[str, Sequence[str]]) -> str:
    return "; ".join(f"{rule} ({name_some(names)})" if names else rule for rule, names in broken.items())


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def _contents(quantized: Quantized, soc: Soc, notify: Notify) -> dict[str, bytes]:
    return _HandOff(quantized, soc).contents(notify)


TIDL = Exporter(FILES, _contents, unrounded=(EQUALIZED,), widens=False)  # TI imports a QDQ model only at 8 bits
