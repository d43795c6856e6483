"""Each folder imports only those before it, and the product never imports a rival runtime."""

import ast
from pathlib import Path

import networkx as nx
import pytest

import offramp

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "ir": set(),
    "frontends": {"ir"},
    "targets": {"ir"},
    "partitioner": {"ir", "targets"},
    "quantizer": {"ir", "targets"},
    "deploy": {"ir", "targets"},
    "exporters": {"ir", "targets", "partitioner", "quantizer"},
    "tasks": {"ir", "frontends", "deploy"},
    "analysis": {"ir", "frontends", "targets", "partitioner", "quantizer", "deploy", "exporters", "tasks"},
}
FOR_ALL = {"__version__", "atomic", "errors", "host", "messages"}
PUBLIC_MODULES = {"compat", "te", "tensorflow"}
# These make or measure parts of Offramp itself, and are not for users to copy.
MAINTENANCE_SCRIPTS = {
    "fit_timing",
    "quantization_steps",
    "timing_networks",
    "train_demo_model",
    "train_demo_detector",
    "vela_timing",
}
ORACLES = {"onnxruntime", "ai_edge_litert", "openvino", "openvino_telemetry", "dlr", "torch"}


def imports(folder):
    """(file, dotted name as a list) for every import under the folder, wherever in the file it stands."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(path.relative_to(ROOT)), (prefix + alias.name).split(".")) for alias in node.names)


def strays(folder, allowed):
    return [
        (path, name) for path, name in imports(folder) if name[0] == "offramp" and name[1:2] and name[1] not in allowed
    ]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_lies_below_it(folder):
    assert strays(folder, {folder, *FOR_ALL, *MAY_IMPORT[folder]}) == []


def module_name(path):
    parts = Path(path).with_suffix("").parts
    return ".".join(part for part in ("offramp", *parts) if part not in ("driver", "__init__"))


def test_no_file_imports_in_a_cycle():
    """Imports inside functions count too, since they only hide a cycle."""
    folders = [*MAY_IMPORT, "driver"]
    modules = {module_name(path.relative_to(ROOT)) for folder in folders for path in (ROOT / folder).rglob("*.py")}
    modules.remove("offramp")  # it holds the version, and loads the public names only when they are used
    graph = nx.DiGraph()
    for folder in folders:
        for path, name in imports(folder):
            if found := [module for module in (".".join(name), ".".join(name[:-1])) if module in modules]:
                graph.add_edge(module_name(path), found[0])
    assert graph.number_of_edges() > len(modules)
    assert list(nx.simple_cycles(graph)) == []


def test_scripts_use_only_the_public_api():
    users = {path for path, _ in strays("scripts", {*offramp.__all__, *PUBLIC_MODULES})}
    assert users <= {f"scripts/{name}.py" for name in MAINTENANCE_SCRIPTS}


@pytest.mark.parametrize("folder", [*MAY_IMPORT, "driver"])
def test_the_product_imports_no_other_runtime(folder):
    """Qualcomm's compiler is a plug-in of ONNX Runtime. It is an optional extra, in a process of its own."""
    found = {(path, name[0]) for path, name in imports(folder) if name[0] in ORACLES}
    assert found <= {("exporters/qnn/worker.py", "onnxruntime"), ("frontends/in_memory.py", "torch")}
