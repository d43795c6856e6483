"""`offramp.compare`: which layers of a bundle cost accuracy."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp.analysis.compare.comparison import Comparison, compare_dumps, compare_with_source
from offramp.analysis.compare.dump import save_pairs
from offramp.analysis.compare.plot import plot_format, plot_pair
from offramp.atomic import write_file
from offramp.deploy.loader.bundle import GRAPH_FILE
from offramp.errors import OfframpError
from offramp.exports.emulated import Emulated
from offramp.exports.record import as_bundle
from offramp.messages import Notify, Progress, describe_failure, silent
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import SampleSource

PathLike = str | os.PathLike[str]


def compare(
    bundle: PathLike,
    data: SampleSource | None = None,
    *,
    samples: int = 2,
    top: int = 5,
    layer: str | None = None,
    plot: PathLike | None = None,
    dump: PathLike | None = None,
    model: PathLike | None = None,
    preprocess: Preprocess | None = None,
) -> dict[str, Any]:
    """Sets each layer of a bundle against its source model, and returns what `offramp compare --json` prints.

    Without `data`, it uses a calibration sample kept from the compile. Given two dumps' folders, it compares those.
    Each keyword does what the command's flag of that name does.
    """
    try:
        return run_comparison(**locals()).to_dict()
    except (OSError, MemoryError) as error:
        raise OfframpError(describe_failure(error)) from error


def run_comparison(
    bundle: PathLike,
    data: SampleSource | None,
    *,
    samples: int,
    top: int,
    layer: str | None,
    plot: PathLike | None,
    dump: PathLike | None,
    model: PathLike | None,
    preprocess: Preprocess | None,
    notify: Notify = silent,
    progress: Progress = silent,
) -> Comparison:
    for name, count in (("samples", samples), ("top", top)):
        if not isinstance(count, int) or count < 1:
            raise OfframpError(f"{name} must be a whole number, 1 or more, not {count!r}")
    file_format = plot_format(Path(plot)) if plot else ""
    if isinstance(data, str | os.PathLike) and Path(data, GRAPH_FILE).exists():
        found = compare_dumps(Path(bundle), Path(data))
    else:
        with as_bundle(bundle, model, notify, progress) as folder:
            found = compare_with_source(
                Path(folder),
                data,
                count=samples,
                model=None if model is None else os.fspath(model),
                preprocess=preprocess,
                trace=layer is None,
                notify=notify,
                progress=progress,
                departures=emulated.departures if (emulated := Emulated.at(bundle)) else None,
            )
    found = replace(found, culprits=found.culprits[:top]) if layer is None else found.only(layer)
    if plot:
        write_file(plot, plot_pair(found.worst, found.dumps or ("float", "bundle"), file_format), "the plot")
        notify(f"drew {found.worst.layer.name} in {plot}")
    if dump:
        notify(f"wrote {len(save_pairs(found.pairs, Path(dump)))} files in {dump}")
    return found
