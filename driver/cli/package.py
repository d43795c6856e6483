"""`offramp package`."""

from pathlib import Path

import click

from offramp.cli.terminal import notify, print_table, say
from offramp.deploy.kit import write_device_kit


@click.command("package")
@click.argument("bundles", metavar="BUNDLE...", nargs=-1, required=True)
@click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="The folder to copy to the device.")
def command(bundles: tuple[str, ...], output: Path) -> None:
    """Put a bundle and its device runners in one folder.

    Several bundles share a folder if each was compiled with a --library-name of its own.
    """
    kit = write_device_kit(bundles, output)
    for name in kit.kept:
        notify(f"{output / name} differs from Offramp's and was kept; delete it to get ours")
    say(f"Wrote {output} for {kit.machine} Linux (target {', '.join(dict.fromkeys(kit.targets.values()))}).", "bold")
    print_table(("File", "What it is"), kit.contents.items(), names=2)
    say(f"Copy the folder to the device, and there run: ./offramp-run {next(iter(kit.targets))} input.npy -o outputs")
