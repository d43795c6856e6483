"""Exports for a Hexagon. Qualcomm's compiler and its emulator are the judges."""

import platform
from importlib.resources import files

import numpy as np
import onnx
import onnxruntime
import pytest

import offramp
from offramp import ir
from offramp.demo.drawing import draw_scene
from offramp.errors import OfframpError
from offramp.exporters.onnx.model import to_onnx
from offramp.exporters.qnn import emulator
from offramp.exporters.qnn.files import to_qnn
from offramp.exporters.qnn.parts import compile_in_parts
from offramp.ir import Window, control
from offramp.ir import builder as b
from offramp.ir.compose.indexing import top_k
from offramp.ir.compose.resample import source_coordinates
from offramp.quantizer import subgraph_of
from offramp.targets.soc import load_soc
from offramp.targets.soc.operators import operator_name
from support.calibration import conv, decibels, mobile_net, module_of, noise, offloaded, pictures, quantized
from support.random_graphs import random_module
from support.tools import require

CHIPS = ("hexagon-v73", "hexagon-v68")
LIMITS = load_soc("hexagon-v73").limits


def require_the_extra():
    if platform.machine() != "x86_64":
        pytest.skip("Qualcomm's tools exist only for x86-64")
    require(not emulator.missing(), "the qnn extra")


@pytest.fixture(scope="module")
def tools():
    require_the_extra()
    with emulator.start() as started:
        yield started


def unrounded_layers(model):
    """The nodes for the NPU that give floats to another node than a rounding. The provider runs those in float16."""
    floats = {one.name for one in model.graph.value_info if one.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    floats &= {name for node in model.graph.node if node.op_type != "QuantizeLinear" for name in node.input}
    return [node.name for node in model.graph.node if node.metadata_props and floats.intersection(node.output)]


def assert_emulated_as_simulated(tools, module, soc, ceiling_db=45, **options):
    """Last codes differ, and layers amplify that. So the emulator and the simulation are each held against floats."""
    samples = noise(module, 4)
    result = quantized(module, samples, soc, effort="minmax", **options).module
    model = to_qnn(result, load_soc(soc))
    assert unrounded_layers(model) == []
    compiled = compile_in_parts(model, tools)
    assert compiled.refused == [] and compiled.parts
    onnx.checker.check_model(compiled.model)
    runs = (lambda feed: ir.evaluate_module(module, feed), lambda feed: ir.evaluate_module(result, feed))
    source, simulated, emulated = (zip(*map(run, samples), strict=True) for run in (*runs, tools.load(compiled.model)))
    for name, exact, ours, theirs in zip(module.output_names, source, simulated, emulated, strict=True):
        assert decibels(exact, theirs) > min(decibels(exact, ours), ceiling_db) - 3, name
    return result, compiled


def numbers(rng, *shape):
    return ir.constant(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape), "float32")


def random_window(rng):
    kernel = rng.integers(1, 6, 2).tolist()
    pads = [rng.integers(0, extent // 2 + 1, 2).tolist() for extent in kernel]
    return Window(kernel, rng.integers(1, 4, 2).tolist(), pads=pads)


def resized(x, mode, factor):
    rows, columns = (source_coordinates(mode, n, int(factor * n), factor).clip(0, n - 1) for n in x.shape[1:3])
    return b.resize2d(x, rows, columns)


# Each takes a map [1, 8, 10, 4] that a convolution has made, and gives the results of some layers.
LAYERS = {
    "weighted": lambda x, rng: [
        *(b.conv2d(x, numbers(rng, 8, *(w := random_window(rng)).kernel, 4 // g), None, w, g) for g in (1, 2, 4)),
        *(b.conv2d(x, numbers(rng, 4, k, 2, 1), None, Window((k, 2), (s, s)), 4) for k, s in ((2, 2), (1, 2), (4, 4))),
        b.conv2d(x, numbers(rng, 4, 3, 3, 1), None, Window((3, 3), dilations=(2, 3)), 4),
        *(b.conv2d_transpose(x, numbers(rng, 4, 3, 3, 4 // g), None, Window((3, 3), (2, 2)), g) for g in (1, 2)),
        b.activate(b.dense(b.reshape(x, (2, 10, 16)), numbers(rng, 5, 16), numbers(rng, 5)), ir.RELU),
        b.concat([conv(x, "clipped", numbers(rng, 4, 1, 1, 4).array, activation=ir.RELU6), x * 3], 3) ** 2,
        b.matmul(x, b.transpose(x, (0, 1, 3, 2))),
    ],
    "windows": lambda x, rng: [
        *(pool(x, random_window(rng)) for pool in (b.max_pool2d, b.avg_pool2d) * 2),
        b.avg_pool2d(x, Window((5, 5), (2, 2), pads=((2, 2), (2, 2)))),
        b.avg_pool2d(x, tiles := Window((2, 2), (2, 2), pads=((1, 1), (1, 1))), tiles.pads),
        b.resize2d(x, np.arange(24) // 3, np.arange(20) // 2),
        *(resized(x, mode, rng.choice([1.5, 2])) for mode in ("half_pixel", "asymmetric", "align_corners")),
        b.grid_sample(x, b.slice_axis(x, 3, 0, 2) * 0.2, False),
    ],
    "arithmetic": lambda x, rng: [
        *(b.elementwise(op, x, b.reduce("max", x, 1, True)) for op in ("add", "sub", "mul", "minimum", "maximum")),
        x / (b.elementwise("abs", x) + 1),
        b.elementwise("prelu", x, numbers(rng, 4)),
        *(b.elementwise(op, x) for op in ("neg", "sign", "floor", "ceil", "round", "exp", "sin", "cos", "atan")),
        *(b.elementwise(op, b.elementwise("abs", x) + 1) for op in ("sqrt", "log")),
        (b.elementwise("abs", x) + 1) ** 1.5,
    ],
    "activations": lambda x, rng: [
        *(b.activate(x, kind, 0.25, 0.5) for kind in LIMITS.activations),
        b.activate(b.reshape(x, (2, 2, 2, 10, 4)), "hard_swish"),
    ],
    "along axes": lambda x, rng: [
        *(b.reduce(kind, x, int(rng.integers(1, 4)), True) for kind in ("sum", "mean", "min", "max")),
        *(b.arg_reduce(kind, x, 3) for kind in ("max", "min")),
        *(b.normalize(x, axes, 1e-3) for axes in (3, (1, 2))),
        b.softmax(x, 3),
        top_k(x, 2, axis=2)[0],
        b.softmax(b.gather(x, b.cast(b.slice_axis(b.reshape(x, (-1,)), 0, 0, 3) > 9, "int64"), 1), 3),
    ],
    "movement": lambda x, rng: [
        conv(b.strided_slice(x, [slice(None), slice(1, None), slice(3, 9)]), "cropped", numbers(rng, 4, 3, 3, 4).array),
        b.pad(x, [(0, 0), (1, 2), (0, 1), (0, 1)]),
        b.broadcast(b.reduce("mean", x, 1, True), x.shape),
        b.gather(x, [3, 1, 3], 2),
        conv(b.concat([x, -x], 3), "joined", numbers(rng, 4, 1, 1, 8).array),
        b.transpose(b.reshape(x, (2, 4, 5, 2, 4)), (0, 3, 1, 4, 2)),
    ],
}


def module_with(layers, seed):
    x, rng = ir.parameter(ir.TensorType((1, 4, 8, 10)), "x"), np.random.default_rng(seed)
    return module_of(x, *layers(conv(b.transpose(x, (0, 2, 3, 1)), "stem", numbers(rng, 4, 1, 1, 4).array), rng))


@pytest.mark.parametrize(("soc", "bits"), [("hexagon-v68", 8), ("hexagon-v73", 16)])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_compiler_takes_what_the_description_lists(tools, kind, soc, bits):
    result, _ = assert_emulated_as_simulated(tools, module_with(LAYERS[kind], bits), soc, bits=bits, ceiling_db=38)
    on_cpu = [node.op for node in result.main.nodes if not subgraph_of(node)]
    assert set(on_cpu) <= {"less", "cast", *["log"] * (bits == 16)}  # the first two make the indices of a gather


def test_those_layers_are_all_that_it_lists():
    used = {operator_name(node) for layers in LAYERS.values() for node in module_with(layers, 0).main.nodes}
    assert set(LIMITS.operators) <= used


@pytest.mark.parametrize("seed", range(4, 12))
def test_random_graphs(tools, seed):
    options = [{}, {}, {"bits": 16}, {"latency_budget": 1.2}][seed // 2 % 4]
    assert_emulated_as_simulated(tools, random_module(seed, steps=8), CHIPS[seed % 2], **options)


def test_a_dead_depthwise_filter_keeps_its_bias_on_the_v68(tools):
    def layers(x, rng):
        filters = numbers(rng, 4, 3, 3, 1).array * np.float32([1e-7, 1, 1, 1]).reshape(4, 1, 1, 1)
        return [conv(x, "depthwise", filters, [2, 0, 0, 0], groups=4)]

    assert_emulated_as_simulated(tools, module_with(layers, 0), "hexagon-v68")


def test_float_layers_and_loops_stay_on_the_cpu_between_the_parts(tools):
    def layers(x, rng):
        _, y = control.while_loop(lambda n, _: n < 2, lambda n, y: [n + 1, y * 0.5 + 1], [ir.constant(0), x])
        return [conv(b.elementwise("erf", y), "last", numbers(rng, 4, 1, 1, 4).array)]

    result, compiled = assert_emulated_as_simulated(tools, module_with(layers, 0), "hexagon-v73")
    kinds = [node.op_type for node in compiled.model.graph.node if node.op_type in ("EPContext", "Loop", "Erf", "Conv")]
    assert kinds == ["EPContext", "Loop", "Erf", "EPContext"] and len(offloaded(result, "conv2d")) == 2


@pytest.mark.parametrize(("name", "soc"), [("shapes.onnx", "hexagon-v73"), ("detector.onnx", "hexagon-v68")])
def test_the_demos_models_compile_and_run(tools, tmp_path, name, soc):
    path, rng = files("offramp.demo") / name, np.random.default_rng(0)
    source = onnxruntime.InferenceSession(path)
    (port,) = source.get_inputs()
    side = port.shape[-1]
    scenes = (draw_scene(side, side, (side // 5, side // 3), 2, rng)[0] for _ in range(9))
    *samples, feed = ({port.name: pixels.transpose(2, 0, 1)[None] / np.float32(255)} for pixels in scenes)
    offramp.export(path, tmp_path, soc=soc, calibration=samples, policy="coverage", effort="balanced")
    compiled = onnx.load(tmp_path / "context.onnx")
    kinds = [node.op_type for node in compiled.graph.node]
    assert "EPContext" in kinds and not {"Conv", "Gemm"} & set(kinds)
    assert min(map(decibels, source.run(None, feed), tools.load(compiled)(feed))) > 20


def test_eval_and_compare_set_the_emulator_beside_the_simulation(tmp_path, monkeypatch):
    require_the_extra()
    module = mobile_net(blocks=1, spread=2)
    onnx.save(to_onnx(module).model, source := tmp_path / "net.onnx")
    data = np.stack([feed["x"] for feed in pictures(module, 8)])
    result = offramp.export(source, tmp_path / "out", soc="hexagon-v68", calibration=data, policy="coverage")
    context = tmp_path / "out" / "context.onnx"
    assert "emulator" in result.fidelity[context].method

    figures = offramp.evaluate(context, data[:3])
    ours, theirs = (side["outputs"][0]["sqnr_db"] for side in (figures, figures["emulator"]))
    assert ours != theirs and ours > 25 and theirs > ours - 3

    def layers_by_distance():
        layers = offramp.compare(context)["layers"]
        return sorted((layer["emulator_db"], layer["name"]) for layer in layers if "emulator_db" in layer)

    found = layers_by_distance()
    assert {"stem", "depthwise0", "head"} <= {name for _, name in found} and found[0][0] > 35

    def with_a_wrong_filter(model, tools):
        (layer,) = (node for node in model.graph.node if node.name == "depthwise0")
        (decoder,) = (node for node in model.graph.node if layer.input[1] in node.output)
        (codes,) = (tensor for tensor in model.graph.initializer if tensor.name == decoder.input[0])
        codes.raw_data = codes.raw_data[::-1]
        return compile_in_parts(model, tools)

    monkeypatch.setattr("offramp.exporters.qnn.layers.compile_in_parts", with_a_wrong_filter)
    (worst_db, worst), (next_db, _), *_ = layers_by_distance()
    assert worst == "depthwise0" and worst_db < 10 < 30 < next_db
    monkeypatch.setattr("offramp.exporters.qnn.files.compile_in_parts", with_a_wrong_filter)
    with pytest.raises(OfframpError, match=r"context\.onnx is far worse"):
        offramp.export(source, tmp_path / "bad", soc="hexagon-v68", calibration=data, policy="coverage")
    assert not (tmp_path / "bad").exists()


def test_without_the_extra_only_the_quantized_model_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    module = mobile_net(blocks=1)
    samples = pictures(module, 4)
    result = offramp.export(module, tmp_path, soc="hexagon-v73", calibration=samples, policy="coverage")
    assert not (tmp_path / "context.onnx").exists()
    assert any("context.onnx is not written" in notice and "x86-64" in notice for notice in result.notices)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "qdq.onnx", options).run(None, samples[0])
    assert decibels(ir.evaluate_module(module, samples[0])[0], actual) > 20


def test_a_description_cannot_name_a_library_for_the_compiler_to_load(tmp_path):
    path, module = tmp_path / "mine.toml", mobile_net(blocks=1)
    path.write_text('format_version = 2\nname = "x"\nbased_on = "hexagon-v68"\ncompiler_options = {op_packages = "a"}')
    with pytest.raises(OfframpError, match="unknown compiler option 'op_packages'; use htp_arch"):
        to_qnn(module, load_soc(path))


def test_a_refusal_or_a_crash_of_the_tools_is_an_error():
    require_the_extra()
    with emulator.start() as tools:
        with pytest.raises(OfframpError, match="could not load the model"):
            tools.load(onnx.ModelProto())
        tools._process.kill()
        with pytest.raises(OfframpError, match="ended with status -9"):
            tools.load(onnx.ModelProto())
