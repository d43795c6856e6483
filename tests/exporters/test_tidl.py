"""What TI's tools read: the check of their rules, the prototxt and the options."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import offramp
from offramp import ir
from offramp.exporters.onnx.model import to_onnx
from offramp.exporters.onnx.writer import Dialect
from offramp.exporters.tidl.rules import broken_axis_rules, broken_rules
from offramp.ir import Activation, Quant, TensorType, Window
from offramp.ir import builder as b
from offramp.targets.soc import load_soc
from support.calibration import conv, decibels, mobile_net, module_of, noise, pictures

SIGNED, SHIFTED, WIDE = Quant.of("int8", 0.1), Quant.of("uint8", 0.1, 7), Quant.of("int16", 0.001)
FILTERS = ir.constant(np.ones((2, 1, 1, 2)), quant=Quant.of("int8", [0.1, 0.2], 0, 0))
MATRIX = b.reshape(FILTERS, (2, 2))
BIAS = ir.constant([0.5, 1.0])


def layer(name, quant, op, *inputs, **attrs):
    with ir.originating_from(ir.Origin(name, op)):
        return ir.apply_all(op, inputs, attrs, quant)[0]


def conv2d(x, quant, activation=None):
    return layer("conv", quant, "conv2d", x, FILTERS, BIAS, window=Window((1, 1)), groups=1, activation=activation)


def rules_broken_by(build, entry=SIGNED, denied=()):
    x = ir.parameter(TensorType((1, 4, 4, 2)))
    return broken_rules(to_onnx(module_of(x, b.convert(build(b.convert(x, entry)), None))).model, denied)


def test_a_model_within_the_rules_breaks_none():
    def build(x):
        x = layer("sum", SHIFTED, "add", conv2d(x, SHIFTED, ir.RELU6), x, activation=ir.RELU)
        x = layer("dense", SIGNED, "dense", x, MATRIX, BIAS, activation=ir.RELU)
        for kind in ("silu", "gelu", "hard_swish"):
            x = layer(kind, SIGNED, "activation", x, activation=Activation(kind))
        return layer("pool", SIGNED, "max_pool2d", x, window=Window((3, 3)))

    assert rules_broken_by(build) == {}


@pytest.mark.parametrize(
    ("build", "rule", "name"),
    [
        (lambda x: conv2d(x, SIGNED, Activation("silu")), "each layer's result must be rounded", "conv"),
        (lambda x: conv2d(x, None), "each layer's result must be rounded", "conv"),
        (lambda x: layer("gate", SHIFTED, "mul", x, x), "Mul takes no zero point", "gate"),
        (lambda x: layer("gate", SIGNED, "mul", conv2d(x, SHIFTED), x), "Mul takes no zero point", "gate"),
        (lambda x: layer("qk", SHIFTED, "matmul", x, b.reshape(x, (1, 4, 2, 4))), "MatMul takes no zero point", "qk"),
        (lambda x: layer("sum", SIGNED, "add", x, b.convert(BIAS, SHIFTED)), "a constant takes no zero point", "sum"),
        (lambda x: layer("up", SIGNED, "ceil", x), "TI has no layer for Ceil", "up"),
    ],
)
def test_each_broken_rule_names_its_layer(build, rule, name):
    assert rules_broken_by(build) == {rule: [name]}
    assert rules_broken_by(build, denied=[name]) == {}


def test_the_input_is_symmetric_and_nothing_has_16_bits():
    assert rules_broken_by(lambda x: conv2d(x, SIGNED), SHIFTED) == {"the model's input takes no zero point": ["x"]}
    assert list(rules_broken_by(lambda x: conv2d(x, WIDE), WIDE)) == [
        "release 11.0 loads no opset above 19",
        "QDQ import is documented for 8 bits only",
    ]


ALONG_AXES = {
    "Softmax cannot work along axis 1 of 4": lambda x: b.softmax(x, 3),
    "ReduceMax cannot work along axis 3 of 4": lambda x: b.reduce("max", x, 2, keepdims=True),
    "ArgMax cannot work along axis 2 of 4": lambda x: b.arg_reduce("max", x, 1),
    "Pad cannot work along axis 1 of 4": lambda x: b.pad(x, [(0, 0), (0, 0), (0, 0), (1, 1)]),
}


@pytest.mark.parametrize("rule", ALONG_AXES)
def test_an_offloaded_layer_is_transposed_onto_an_axis_that_ti_takes(rule):
    """The layer gets a channels-last view of a channels-first input, and must not be written in the input's order."""
    x, inner = (ir.parameter(TensorType((1, 3, 4, 5))) for _ in range(2))
    subgraph = ir.Function("subgraph", [inner], [ALONG_AXES[rule](b.transpose(inner, (0, 2, 3, 1)))])
    module = module_of(x, *ir.apply_all("call", [x], {"function": subgraph, "device": "accelerator"}))
    limits, (feed,) = load_soc("am68a").limits, noise(module, 1)
    assert list(broken_axis_rules(to_onnx(module).model, (), limits)) == [rule]
    model = to_onnx(module, Dialect(limits)).model
    assert broken_axis_rules(model, (), limits) == {}
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(actual, ir.evaluate_module(module, feed)[0], atol=1e-6)


def parse_prototxt(text):
    """With protobuf's own parser, and the fields and types that TI's docs/quantization_proto.md gives."""
    messages = {
        "Tensor": "min float, max float, size uint32, element_type uint32, scale* double, zero_point* uint32, "
        "value* double",
        "Layer": "layer_name string, layer_type string, bit_depth uint32, outputs* Tensor, weights* Tensor, "
        "bias* Tensor, slope* Tensor",
        "Net": "num_layers int32, quant_type Choice, calib_type Choice, layers* Layer",
    }
    file, Field = descriptor_pb2.FileDescriptorProto(name="tidl.proto"), descriptor_pb2.FieldDescriptorProto
    choices = [{"name": name, "number": at} for at, name in enumerate(("SYMMETRIC", "PERTENSOR"))]
    file.enum_type.add(name="Choice", value=choices)
    for message, fields in messages.items():
        described = file.message_type.add(name=message)
        for number, (name, type) in enumerate(map(str.split, fields.split(",")), 1):
            kind = {"type_name": type} if type.istitle() else {"type": getattr(Field, f"TYPE_{type.upper()}")}
            label = Field.LABEL_REPEATED if name.endswith("*") else Field.LABEL_OPTIONAL
            described.field.add(name=name.rstrip("*"), number=number, label=label, **kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return text_format.Parse(text, message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))())


def exported(module, folder, **keywords):
    keywords = {"calibration": pictures(module, 4), "policy": "coverage", "effort": "balanced", **keywords}
    notices = " ".join(offramp.export(module, folder, **keywords).notices)
    return json.loads((folder / "tidl_options.json").read_text())["options"], notices


def test_the_prototxt_has_the_ranges_and_biases_of_the_rounded_model(tmp_path):
    module = mobile_net(blocks=1)
    options, notices = exported(module, tmp_path, soc="tda4vm")
    assert list(options) == ["rounded.onnx", "equalized.onnx"]
    assert options["rounded.onnx"]["advanced_options:quant_params_proto_path"] == "quant_params.prototxt"
    assert "takes no pre-quantized model. Instead, use rounded.onnx with quant_params.prototxt" in notices

    net, model = parse_prototxt((tmp_path / "quant_params.prototxt").read_text()), onnx.load(tmp_path / "rounded.onnx")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    entries = [entry for entry in net.layers if entry.layer_type == "TIDL_ConvolutionLayer"]
    assert (net.num_layers, net.layers[0].layer_name, len(entries)) == (len(net.layers), "x", 5)
    assert len(net.layers) == 1 + sum(node.op_type != "Relu" for node in model.graph.node)
    for node, entry in zip(convolutions, entries, strict=True):
        weights, bias = constants[node.input[1]], constants[node.input[2]]
        assert (entry.bias[0].size, list(entry.bias[0].value)) == (bias.size, bias.tolist())
        assert (entry.weights[0].min, entry.weights[0].max) == (weights.min(), weights.max())
        assert len(np.unique(weights)) <= 255

    names, feed = [entry.layer_name for entry in net.layers[1:]], pictures(module, 4)[0]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names if name != "y0")
    tensors = dict(zip(names, onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed), strict=True))
    for entry in net.layers[1:]:
        (span,), values = entry.outputs, tensors[entry.layer_name]
        assert np.mean((span.min <= values) & (values <= span.max)) > 0.99 and np.abs(values).max() > span.max / 8
    assert decibels(ir.evaluate_module(module, feed)[0], tensors["y0"]) > 20


def test_a_way_that_cannot_work_is_left_out_with_its_old_files_and_another_is_named(tmp_path):
    module = mobile_net(blocks=1)
    exported(module, tmp_path, soc="tda4vm")
    options, notices = exported(module, tmp_path, deny=["depthwise0"], widen=["head"])
    assert "documented for 8 bits only" in notices and "this model has 2. Instead, use equalized.onnx" in notices
    assert not {"rounded.onnx", "quant_params.prototxt"} & {path.name for path in tmp_path.iterdir()}
    (pasted,) = options.values()
    assert (pasted["tensor_bits"], pasted["max_num_subgraphs"]) == (8, 2)
    for key, file in [
        ("deny_list:layer_name", "deny_list.txt"),
        ("advanced_options:output_feature_16bit_names_list", "output_feature_16bit_names_list.txt"),
        ("advanced_options:params_16bit_names_list", "params_16bit_names_list.txt"),
    ]:
        assert pasted[key].split(", ") == (tmp_path / file).read_text().splitlines()


def test_the_equalized_model_keeps_each_channels_ceiling(tmp_path):
    x, identity = ir.parameter(TensorType((1, 4, 6, 6)), "x"), np.eye(4)[:, None, None]
    y = conv(conv(b.transpose(x, (0, 2, 3, 1)), "first", identity, activation=ir.RELU6), "second", identity)
    module = module_of(x, y)
    samples = [{"x": 3 * feed["x"] * np.float32([0.02, 1, 1, 1])[:, None, None]} for feed in noise(module, 16)]
    exported(module, tmp_path, calibration=samples)
    session = onnxruntime.InferenceSession(tmp_path / "equalized.onnx")
    for level in (5, 9):
        np.testing.assert_allclose(session.run(None, {"x": np.full(x.shape, level, "f4")})[0], min(level, 6), 1e-5)
    (cap,) = (node for node in onnx.load(tmp_path / "equalized.onnx").graph.node if node.op_type == "Min")
    ranges = json.loads((tmp_path / "ranges.json").read_text())["tensors"]
    assert ranges[cap.output[0]] == ranges["first_out"]


def test_a_long_model_raises_tis_limit_on_nodes(tmp_path):
    y = x = ir.parameter(TensorType((1, 1, 2, 2)), "x")
    for _ in range(700):
        y = b.activate(y, "tanh")
    options, _ = exported(module_of(x, y), tmp_path, effort="minmax")
    limits = {model: own["advanced_options:max_num_subgraph_nodes"] for model, own in options.items()}
    assert limits["qdq.onnx"] == len(onnx.load(tmp_path / "qdq.onnx").graph.node) > 2048
    assert limits["equalized.onnx"] == 846


def test_awkward_names_stay_one_entry(tmp_path):
    x, weights = ir.parameter(TensorType((1, 3, 6, 6)), "x"), np.ones((3, 1, 1, 3))
    y = conv(conv(b.transpose(x, (0, 2, 3, 1)), 'say "é"\\', weights, activation=ir.RELU), "a, b\nc", weights)
    options, notices = exported(module_of(x, y), tmp_path, deny=["a, b\nc"], soc="tda4vm")
    assert options["rounded.onnx"]["deny_list:layer_name"].split(", ")[0] == "a_ b_c"
    assert parse_prototxt((tmp_path / "quant_params.prototxt").read_text()).layers[1].layer_name == 'say "é"\\_out'
    assert "wholly offloaded" in notices
