"""What `offramp run` does: a bundle's results for each sample, in the terms of its task."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offramp.atomic import check_folder, replacing_file, replacing_folder
from offramp.deploy.emulation import load_anywhere
from offramp.deploy.loader.bundle import Bundle, read_bundle
from offramp.deploy.vision.results import Display
from offramp.errors import OfframpError
from offramp.ir import Array
from offramp.messages import Notify, once, silent
from offramp.tasks.data.arrays import save_arrays
from offramp.tasks.data.listing import IMAGE_SUFFIXES
from offramp.tasks.data.ports import Port, padded
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import Samples, bundle_samples
from offramp.tasks.planning import AnyTask, task_of
from offramp.tasks.scoring import model_runner, run_noting_bounds
from offramp.tasks.task import Outputs
from offramp.tasks.tensors import Tensors

Show = Callable[[str, Any, Display], None]  # takes a sample's name and its result


@dataclass(frozen=True)
class RunOptions:
    """The flags of `offramp run`."""

    output: Path | None = None
    draw: Path | None = None
    dump: Path | None = None
    top: int = 5
    settings: Mapping[str, float | None] = field(default_factory=dict)
    threads: int = 1
    preprocess: Preprocess | None = None


def run_bundle(folder: str, inputs: Sequence[str], options: RunOptions, show: Show, notify: Notify = silent) -> None:
    """`show` gets each result as it is ready. Files are written only if every sample succeeds."""
    bundle, notify = read_bundle(folder), once(notify)
    samples = bundle_samples(bundle, list(inputs), options.preprocess, notify)
    task = _shown_task(bundle, samples)
    settings = task.settings(options.settings, notify)
    _check_destinations(samples, options, inputs)
    kept: list[Outputs] = []
    display = task.display._replace(top=options.top)
    with load_anywhere(folder, options.threads, notify) as model, _pictures(options.draw, samples) as save_picture:
        runner = model_runner(model, keep_state=True)
        for at, (item, feed) in enumerate(zip(samples.items, samples, strict=True)):
            outputs = run_noting_bounds(runner, feed | settings, item.name, notify)
            prediction = task.read(outputs, task.view(item, samples.recipe))
            if notice := task.caveat(prediction):
                notify(f"{item.name}: {notice}")
            show(item.name, prediction, display)
            display = display if at else display._replace(first=prediction)
            if options.draw and (picture := task.draw(item, prediction)):
                save_picture(picture)
            if options.output:
                kept.append(outputs)
        if options.output:
            save_arrays(options.output, _saved_arrays(model.outputs, kept))
    if options.dump:
        with load_anywhere(folder) as fresh:  # a model with state starts over
            fresh.dump(samples[0] | settings, options.dump)


def _shown_task(bundle: Bundle, samples: Samples) -> AnyTask:
    """One vector is shown as class scores only if something says so: the task, names, or an image going in."""
    task = task_of(bundle)
    return task if task.spec or task.labels or samples.recipe else Tensors({}, task.ports)


def _check_destinations(samples: Samples, options: RunOptions, inputs: Sequence[str]) -> None:
    if options.dump and len(samples) > 1:
        raise OfframpError(f"--dump takes one sample, not {len(samples)}")
    photos = [item.photo.path for item in samples.items if item.photo and item.photo.path]
    sources = {path.resolve() for path in (*map(Path, inputs), *photos, *(photo.parent for photo in photos))}
    for path, what in ((options.output, "outputs"), (options.draw, "pictures")):
        if path and path.resolve() in sources:
            raise OfframpError(f"{path} is also an input, or holds one; save the {what} under another name")
    if options.draw and not all(item.photo for item in samples.items):
        raise OfframpError("--draw needs photos or camera frames to draw on, not arrays")
    if options.draw and not _is_picture(options.draw):
        check_folder(options.draw, "the pictures")
    elif options.draw and len(samples) > 1:
        raise OfframpError(f"{options.draw} is one picture, but there are {len(samples)} samples; give --draw a folder")


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


@contextlib.contextmanager
def _pictures(path: Path | None, samples: Samples) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that saves each sample's picture in turn: as the file `path`, or in that folder."""
    if path is None:
        yield lambda picture: None
    elif _is_picture(path):
        with replacing_file(path, "the picture") as file:
            yield lambda picture: picture.save(file, quality=90)
    else:
        stems = [Path(item.name).stem for item in samples.items]
        unique = len(set(stems)) == len(stems)
        names = (stem if unique else f"{at:05}-{stem}" for at, stem in enumerate(stems))
        with replacing_folder(path, "the pictures") as new:
            yield lambda picture: picture.save(new / f"{next(names)}.png", compress_level=1)


def _saved_arrays(ports: Sequence[Port], runs: Sequence[Outputs]) -> dict[str, Array]:
    """Several runs are stacked. Outputs whose lengths vary are then padded, and their lengths saved beside them."""
    if len(runs) == 1:
        pairs = [(port.name, runs[0][port.name]) for port in ports]
    else:
        pairs = [(port.name, np.stack([padded(run[port.name], port) for run in runs])) for port in ports]
        pairs += {
            port.length.output: np.array([run[port.name].shape[port.length.axis] for run in runs], np.int32)
            for port in ports
            if port.length
        }.items()
    return dict(zip(_distinct([name for name, _ in pairs]), (array for _, array in pairs), strict=True))


def _distinct(names: Sequence[str]) -> list[str]:
    """A model may list one tensor as two outputs."""
    keys: dict[str, None] = {}
    for name in names:
        key = name.replace("\0", "")
        while key in keys:
            key += "_"
        keys[key] = None
    return list(keys)
