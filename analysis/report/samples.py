"""A few calibration pictures, with what the source model and the bundle each find in them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from offramp.deploy.emulation import runs_natively
from offramp.deploy.loader.bundle import read_bundle
from offramp.deploy.loader.model import load
from offramp.ir import Module
from offramp.messages import silent
from offramp.tasks.data.samples import Samples
from offramp.tasks.planning import AnyTask
from offramp.tasks.scoring import Dataset, Runner, model_runner, module_runner
from offramp.tasks.task import Labelling

_SHOWN, _LONGEST_SIDE, _MOST_LINES = 3, 420, 6


@dataclass(frozen=True)
class Finding:
    picture: str  # a data URL, so that the page stays one file
    lines: Sequence[str]


@dataclass(frozen=True)
class ShownSample:
    name: str
    source: Finding
    bundle: Finding


def show_samples(
    folder: Path, task: AnyTask, source: Module, built: Module, samples: Samples | None
) -> list[ShownSample]:
    """For tasks that draw their results. NumPy stands in for a bundle that cannot take these pictures here."""
    if samples is None or not task.annotated:
        return []
    data = Dataset(task, samples.spread(_SHOWN), None, Labelling(None, None, 0, silent))
    reference = module_runner(task.attach(source, samples.recipe))
    if not runs_natively(folder) or "frame" in read_bundle(folder).metadata:
        return _draw(data, reference, module_runner(task.attach(built, samples.recipe)))
    with load(folder) as model:
        return _draw(data, reference, model_runner(model))


def _draw(data: Dataset, source: Runner, bundle: Runner) -> list[ShownSample]:
    """With the bundle's own thresholds, as a user would see them."""
    shown = []
    predictions = zip(data.predict(source, {}), data.predict(bundle, {}), strict=True)
    for sample, pair in zip(data.samples.items, predictions, strict=True):
        findings = [
            Finding(_data_url(picture), prediction.lines(data.task.display)[:_MOST_LINES])
            for prediction in pair
            if (picture := data.task.draw(sample, prediction, _LONGEST_SIDE))
        ]
        if findings:
            shown.append(ShownSample(sample.name.replace("\\", "/").rpartition("/")[2], *findings))
    return shown


def _data_url(picture: Image.Image) -> str:
    stream = io.BytesIO()
    picture.convert("RGB").save(stream, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
