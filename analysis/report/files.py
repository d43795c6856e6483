"""Writes the report's three files."""

import html
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from offramp.analysis.report.samples import ShownSample
from offramp.analysis.report.summary import Report

_PAGE = Path(__file__).with_name("page")


def write_report(report: Report, folder: Path, samples: Sequence[ShownSample] = ()) -> None:
    """report.json, relay.gv.svg and report.html, in a folder that exists."""
    from offramp.analysis.report.picture import draw  # a check draws nothing, and need not load Graphviz

    picture = draw(report)
    (folder / "report.json").write_text(report.to_json(), "utf-8")
    (folder / "relay.gv.svg").write_text(picture, "utf-8")
    (folder / "report.html").write_text(_page(report, picture, samples), "utf-8", "replace")


def _page(report: Report, picture: str, samples: Sequence[ShownSample]) -> str:
    """One file that loads nothing else. The script builds it from the data, and sets names only as text."""
    data = report.to_dict() | {"samples": list(map(asdict, samples))}
    parts = {
        "title": html.escape(report.model),
        "style": (_PAGE / "report.css").read_text("utf-8"),
        "script": (_PAGE / "report.js").read_text("utf-8"),
        "picture": picture,
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (_PAGE / "report.html").read_text("utf-8"))
