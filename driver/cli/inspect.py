"""`offramp inspect`."""

import json

import click

from offramp.cli.terminal import print_table, say
from offramp.deploy.loader.bundle import LIBRARY_FILE, read_bundle
from offramp.deploy.summary import MEMORY_PARTS, summarize
from offramp.tasks.data.ports import describe


@click.command("inspect")
@click.argument("folder", metavar="BUNDLE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(folder: str, as_json: bool) -> None:
    """Describe a bundle, and check that its files belong together.

    None of the bundle's code is loaded, so this works for any target.
    """
    bundle = read_bundle(folder)
    facts = summarize(bundle)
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
        ("Runs on", f"{target['name']} ({target['machine']}{' Linux' * (LIBRARY_FILE in facts['files'])})"),
        ("Simulates", facts["soc"] if facts["subgraphs"] else "nothing: every layer is on the CPU"),
        *(("Input", describe(port)) for port in bundle.inputs),
        *(("Output", describe(port)) for port in bundle.outputs),
        *(("Also takes", ", ".join(f"{name} {shape}" for name, shape in one.items())) for one in facts["shapes"][1:]),
        ("Task", facts["task"] and facts["task"]["name"]),
        ("Frames", bundle.frame),
        ("Library", facts["library_name"]),
        ("Images", recipe and ", ".join(f"{key} {_short(value)}" for key, value in recipe.items() if value)),
        ("Labels", labels and f"{len(labels)}: {', '.join(labels[:3])}" + ", ..." * (len(labels) > 3)),
        ("Nodes", f"{len(facts['subgraphs'])} on the accelerator, {facts['cpu_nodes']} on the CPU"),
        ("Memory", ", ".join(f"{part} {facts[f'{part}_bytes']:,}" for part in MEMORY_PARTS) + " bytes"),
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
