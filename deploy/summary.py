"""What `offramp inspect` says of a bundle. None of the bundle's code is loaded."""

from dataclasses import asdict
from typing import Any

from offramp.deploy.loader.bundle import GRAPH_FILE, Bundle, Port

MEMORY_PARTS = ("arena", "scratch", "workspace", "state")
_COPIED = (
    "model",
    "offramp_version",
    "format_version",
    "build_id",
    "target",
    "soc",
    "bits",
    "preprocess",
    "labels",
    "task",
    "frame",
    "library_name",
)


def summarize(bundle: Bundle) -> dict[str, Any]:
    """Checks that the files are whole and belong together."""
    bundle.verify()
    metadata = bundle.metadata
    subgraphs = [_subgraph(node) for node in metadata["nodes"] if node["device"] == "accelerator"]
    return {key: metadata.get(key) for key in _COPIED} | {
        "inputs": list(map(_port, bundle.inputs)),
        "outputs": list(map(_port, bundle.outputs)),
        "shapes": [{port.name: list(port.shape) for port in entry.inputs} for entry in bundle.entries],
        "subgraphs": subgraphs,
        "cpu_nodes": len(metadata["nodes"]) - len(subgraphs),
        **{f"{part}_bytes": metadata["memory"][f"{part}_bytes"] for part in MEMORY_PARTS},
        "files": {GRAPH_FILE: len(bundle.graph)} | {name: metadata["checksums"][name][0] for name in bundle.files},
    }


def _subgraph(node: dict[str, Any]) -> dict[str, Any]:
    layers = node["layers"]
    ends = {"first": layers[0]["name"], "last": layers[-1]["name"]}
    return {"name": node["name"], **ends, "layers": len(layers), "weight_bytes": node["weight_bytes"]}


def _port(port: Port) -> dict[str, Any]:
    return asdict(port) | {"dtype": port.dtype.name}
