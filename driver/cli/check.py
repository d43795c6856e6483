"""`offramp check`"""

from typing import Any

import click

from offramp.analysis.report.summary import layer_table, summary_lines
from offramp.api.check import check, demand_offload
from offramp.cli.keywords import given_keywords, keyword_options
from offramp.cli.terminal import notify, print_table, say
from offramp.frontends import Source


@click.command("check")
@keyword_options("check")
@click.option("--brief", is_flag=True, help="Leave out the table of layers.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, for scripts.")
@click.option("--require-offload", is_flag=True, help="Fail if any layer would compute on the CPU.")
def command(model: Source, brief: bool, as_json: bool, require_offload: bool, **flags: Any) -> None:
    """Show what would be offloaded, and estimate its latency.

    Needs no calibration data, and builds nothing.
    """
    report = check(model, **given_keywords(flags))
    for notice in report.notices:
        notify(notice)
    if as_json:
        click.echo(report.to_json(), nl=False)
    else:
        if report.layers and not brief:
            print_table(*layer_table(report), names=4)
            say()
        for line in summary_lines(report):
            say(*line)
    if require_offload:
        demand_offload(report)
