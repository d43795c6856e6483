"""`offramp inspect`."""

import json
from typing import Any

import click

from offramp.cli.terminal import print_table, say
from offramp.deploy.bundle import Bundle, read_bundle
from offramp.tasks.data.ports import Port, describe

_MEMORY = ("arena", "scratch", "workspace", "state")


@click.command("inspect")
@click.argument("folder", metavar="BUNDLE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(folder: str, as_json: bool) -> None:
    """Describe a bundle, and check that its files belong together.

    None of the bundle's code is loaded, so this works for any target.
    """
    bundle = read_bundle(folder)
    bundle.verify()
    facts = _facts(bundle)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    recipe, labels, target = facts["preprocess"], facts["labels"], facts["target"]
    lines = [
        ("Model", facts["model"]),
        (
            "Built by",
            f"Offramp {facts['offramp_version']}, format {facts['format_version']}, build {facts['build_id']}",
        ),
        ("Runs on", f"{target['name']} ({target['machine']} Linux)"),
        ("Simulates", facts["soc"] if facts["subgraphs"] else "nothing: every layer is on the CPU"),
        *(("Input", describe(port)) for port in bundle.inputs),
        *(("Output", describe(port)) for port in bundle.outputs),
        ("Images", recipe and ", ".join(f"{key} {_short(value)}" for key, value in recipe.items() if value)),
        ("Labels", labels and f"{len(labels)}: {', '.join(labels[:3])}" + ", ..." * (len(labels) > 3)),
        ("Nodes", f"{len(facts['subgraphs'])} on the accelerator, {facts['cpu_nodes']} on the CPU"),
        ("Memory", ", ".join(f"{part} {facts[f'{part}_bytes']:,}" for part in _MEMORY) + " bytes"),
        *(("File", f"{name}, {size:,} bytes") for name, size in facts["files"].items()),
    ]
    for heading, text in lines:
        if text:
            say(f"{heading:10} {text}")
    if facts["subgraphs"]:
        say()
        rows = [
            [s["name"], s["first"], s["last"], str(s["layers"]), f"{s['weight_bytes']:,}"] for s in facts["subgraphs"]
        ]
        print_table(["Subgraph", "From", "To", "Layers", "Weight bytes"], rows, names=3)


def _short(value: object) -> str:
    return ",".join(f"{item:g}" for item in value) if isinstance(value, list) else str(value)


def _facts(bundle: Bundle) -> dict[str, Any]:
    metadata = bundle.metadata
    copied = ("model", "offramp_version", "format_version", "build_id", "target", "soc", "bits", "preprocess", "labels")
    subgraphs = [
        {
            "name": node["name"],
            "first": node["layers"][0]["name"],
            "last": node["layers"][-1]["name"],
            "layers": len(node["layers"]),
            "weight_bytes": node["weight_bytes"],
        }
        for node in metadata["nodes"]
        if node["device"] == "accelerator"
    ]
    return {key: metadata.get(key) for key in copied} | {
        "inputs": list(map(_port, bundle.inputs)),
        "outputs": list(map(_port, bundle.outputs)),
        "subgraphs": subgraphs,
        "cpu_nodes": len(metadata["nodes"]) - len(subgraphs),
        **{f"{part}_bytes": metadata["memory"][f"{part}_bytes"] for part in _MEMORY},
        "files": {path.name: path.stat().st_size for path in sorted(bundle.folder.glob("deploy_*"))},
    }


def _port(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "shape": port.shape,
        "dtype": port.dtype.name,
        "scale": port.scale,
        "zero_point": port.zero_point,
    }
