"""The calls that the examples of TI's releases 11.0 and 11.2 make."""

import json
import os

import numpy as np
import pytest
import tflite

from offramp.compat import dlr, graph_executor, relay, tidl, tvm
from offramp.compat.keywords import compile_options, nested
from offramp.errors import OfframpError
from support.tflite_models import RELU, Graph, litert, options

pytestmark = pytest.mark.filterwarnings("ignore:offramp. .* has no effect")
rng = np.random.default_rng(0)
PIXELS = rng.integers(0, 256, (1, 8, 6, 3), np.uint8)
FILES = ("deploy_graph.json", "deploy_lib.so", "deploy_param.params")


def small_model(dtype):
    graph, conv = Graph(), options("Conv2D", stride_h=1, stride_w=1, fused_activation_function=RELU)
    x = graph.input(PIXELS.astype(dtype), name="input")
    x = graph.op("CAST", [x], out="float32") if dtype == "uint8" else x
    weights = [np.random.default_rng(1).normal(size=shape).astype(np.float32) for shape in ((4, 3, 3, 3), (4,))]
    return graph.finish(graph.op("CONV_2D", [x, *weights], conv))


def assert_close(outputs, share=0.03):
    (expected,) = litert(small_model("uint8"), [{"input": PIXELS}])
    np.testing.assert_allclose(outputs, expected, atol=share * expected[0].max())


def imported(dtype):
    model = tflite.Model.GetRootAsModel(small_model(dtype), 0)
    return relay.frontend.from_tflite(model, shape_dict={"input": PIXELS.shape}, dtype_dict={"input": "float32"})


def save(folder, graph, lib, params):
    lib.export_library(os.path.join(folder, "deploy_lib.so"), cc="aarch64-none-linux-gnu-gcc")
    (folder / "deploy_graph.json").write_text(graph)
    (folder / "deploy_params.params").write_bytes(relay.save_param_dict(params))
    (folder / "param.yaml").write_text("task_type: classification\n")


def test_release_11_0_with_offload_and_an_input_of_bytes_declared_as_floats(tmp_path):
    with pytest.warns(UserWarning, match="takes uint8, and so will the bundle"):
        mod, params = imported("uint8")
    advanced = {"calibration_iterations": 5, "high_resolution_optimization": 0, "pre_batchnorm_fold": 1}
    compiler = tidl.TIDLCompiler(
        "am67a", (7, 0), artifacts_folder=tmp_path, tensor_bits=8, c7x_codegen=0, advanced_options=advanced
    )
    mod, status = compiler.enable(mod, params, [{"input": PIXELS}, {"input": 255 - PIXELS}])
    with tidl.build_config(tidl_compiler=compiler):
        save(tmp_path, *relay.build_module.build(mod, target="llvm", params=params))

    model = dlr.DLRModel(str(tmp_path), "cpu")
    assert status == 1 and json.loads((tmp_path / "tempDir" / "report.json").read_text())["soc"] == "am67a"
    assert_close(model.run({"input": PIXELS.astype(np.float32)}))
    with pytest.raises(OfframpError, match=r"uint8, which cannot hold 0\.5"):
        model.run(np.full(PIXELS.shape, 0.5))

    (tmp_path / "deploy_params.params").write_bytes(b"short")
    with pytest.raises(OfframpError, match=f"{tmp_path}.*truncated"):
        dlr.DLRModel(tmp_path)
    (tmp_path / "other.params").touch()
    with pytest.raises(OfframpError, match=r"both deploy_params\.params and other\.params"):
        dlr.DLRModel(tmp_path)


def test_release_11_0_without_offload_and_dlrs_loose_inputs(tmp_path):
    mod, params = imported("float32")
    with tvm.transform.PassContext(opt_level=3):
        save(tmp_path, *relay.build(mod, target="llvm", params=params))
    model = dlr.DLRModel(str(tmp_path), "cpu")
    for given in (PIXELS, PIXELS.astype(np.float64), PIXELS[0], PIXELS.ravel()):
        assert_close(model.run({"input": given}), 1e-5)
    np.testing.assert_array_equal(model.get_input("input"), PIXELS.astype(np.float32), strict=True)
    with pytest.warns(UserWarning, match="with no transpose"):
        model.run(PIXELS.transpose(0, 3, 1, 2))
    with pytest.raises(OfframpError, match="the model needs"):
        model.run(PIXELS[:, 1:])


def flat_options(folder):
    return {
        "tidl_tools_path": "tools",
        "artifacts_folder": str(folder),
        "tensor_bits": 8,
        "accuracy_level": 1,
        "deny_list": "",
        "deny_list:layer_type": "",
        "model_type": "",
        "ti_internal_nc_flag": 1601,
        "advanced_options:calibration_frames": 2,
        "advanced_options:output_feature_16bit_names_list": "",
        "advanced_options:mixed_precision_factor": -1,
        "advanced_options:add_data_convert_ops": 3,
        "advanced_options:c7x_codegen": 0,
    }


def test_release_11_2_compiles_for_both_machines_in_one_folder_and_runs_in_the_graph_executor(tmp_path, monkeypatch):
    (model := tmp_path / "model.tflite").write_bytes(small_model("float32"))
    (folder := tmp_path / "artifacts").mkdir()
    calibrations = []
    for machine, samples in (("pc", [{"input": PIXELS}, {"input": 255 - PIXELS}]), ("evm", [{"input": PIXELS // 2}])):
        shapes = {"input": list(PIXELS.shape)}
        assert tidl.compile_model("am68a", machine == "evm", True, flat_options(folder), samples, str(model), shapes)
        for name in FILES:
            os.rename(folder / name, folder / f"{name}.{machine}")
        calibrations.append((folder / "tempDir" / "calibration.json").read_text())
        monkeypatch.setenv("REUSE_TIDL_ARTIFACTS", "1")
    assert calibrations[0] == calibrations[1]

    def session_of(library):
        loaded = tvm.runtime.load_module(str(folder / library), "so")
        session = graph_executor.create((folder / "deploy_graph.json.pc").read_text(), loaded, tvm.cpu())
        session.load_params(bytearray((folder / "deploy_param.params.pc").read_bytes()))
        return session

    session = session_of("deploy_lib.so.pc")
    session.set_input("input", tvm.nd.array(PIXELS))
    session.run()
    assert_close([session.get_output(slot).asnumpy() for slot in range(session.get_num_outputs())])
    with pytest.warns(UserWarning, match="not a board's"):
        times = session.get_TI_benchmark_data()
    assert times["ts:run_start"] < times["ts:run_end"]
    assert times["ts:subgraph_0_copy_in_end"] < times["ts:subgraph_0_proc_end"] and times["ddr:read_end"] == 0
    with pytest.raises(OfframpError, match="different compiles"):
        session_of("deploy_lib.so.evm")


def test_compile_model_takes_a_module_and_says_why_it_fails(tmp_path):
    mod, params = imported("float32")
    with pytest.warns(UserWarning, match="the compile failed: a float model needs calibration data"):
        assert tidl.compile_model("am69a", False, True, flat_options(tmp_path), [], mod=mod, params=params) is False
    assert not list(tmp_path.iterdir())
    assert tidl.compile_model("am69a", False, False, flat_options(tmp_path), [], mod=mod, params=params) is True
    assert_close(dlr.DLRModel(tmp_path).run(PIXELS), 1e-5)


def test_flat_options_reach_the_compile():
    flat = {
        "deny_list": "nn.dense",
        "deny_list:layer_type": "1, MaxPool",
        "deny_list:layer_name": "7, last",
        "advanced_options:params_16bit_names_list": "a, b",
        "advanced_options:mixed_precision_factor": 1.3,
    }
    found = compile_options("am68pa", "11.2", nested(flat))
    assert found.deny == ("nn.dense", "AVERAGE_POOL_2D", "MaxPool", "7", "last")
    assert (found.soc, found.widen, found.latency_budget) == ("tda4vm", ("a", "b"), 1.3)
    with pytest.raises(OfframpError, match="did you mean 'num_cores'"):
        compile_options("am68a", "11.2", nested({"advanced_options:num_core": 1}))
