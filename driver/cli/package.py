"""`offramp package`."""

from pathlib import Path

import click

from offramp.cli.terminal import print_table, say
from offramp.deploy.kit import CONTENTS, write_device_kit
from offramp.tasks import image_script


@click.command("package")
@click.argument("bundle")
@click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="The folder to copy to the device.")
def command(bundle: str, output: Path) -> None:
    """Put a bundle and its device runners in one folder."""
    target = write_device_kit(bundle, output, image_script.__name__).metadata["target"]
    say(f"Wrote {output} for {target['machine']} Linux (target {target['name']}).", "bold")
    print_table(("File", "What it is"), CONTENTS.items(), names=2)
    say("Copy the folder to the device, and there run: ./offramp-run bundle input.npy -o outputs")
