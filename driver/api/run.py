"""What `offramp run` does: a bundle's results for each sample, in the terms of its task."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from offramp.streams.running import entry_for
from offramp.tasks.data.arrays import save_arrays
from offramp.tasks.data.listing import IMAGE_SUFFIXES
from offramp.tasks.data.ports import Port, padded
from offramp.tasks.data.preprocess import Preprocess
from offramp.tasks.data.samples import Samples, bundle_samples
from offramp.tasks.data.video import CODECS, USUAL_RATE, Video, is_video, video_writer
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
    limit: int | None = None


def run_bundle(folder: str, inputs: Sequence[str], options: RunOptions, show: Show, notify: Notify = silent) -> None:
    """`show` gets each result as it is ready. Files are written only if every sample succeeds."""
    bundle, notify = read_bundle(folder), once(notify)
    kept: list[Outputs] = []
    with contextlib.ExitStack() as stack:
        video = stack.enter_context(contextlib.closing(_open_video(inputs))) if any(map(is_video, inputs)) else None
        if video:
            parts = _frames(bundle, video, options.preprocess, notify)
        else:
            bundle, samples = entry_for(
                bundle, lambda one: bundle_samples(one, list(inputs), options.preprocess, notify)
            )
            parts = iter([samples[: options.limit]])
        first = next(parts)
        task = _shown_task(bundle, first)
        settings, display = task.settings(options.settings, notify), task.display._replace(top=options.top)
        _check_destinations(first, options, inputs, video)
        model = load_anywhere(folder, options.threads, notify)
        stack.callback(model.close)
        runner = model_runner(model, keep_state=True)
        save_picture = stack.enter_context(_pictures(options.draw, first, video))
        pairs = (pair for part in itertools.chain([first], parts) for pair in zip(part.items, part, strict=True))
        with _until_interrupted(video):
            for item, feed in itertools.islice(pairs, options.limit):
                outputs = run_noting_bounds(runner, feed | settings, item.name, notify)
                prediction = task.read(outputs, task.view(item, first.recipe))
                if options.draw and (picture := task.draw(item, prediction)):
                    save_picture(picture)
                if options.output:
                    kept.append(outputs)
                show(item.name, prediction, display)
                display = display._replace(first=display.first or prediction)
        if options.output:
            save_arrays(options.output, _saved_arrays(model.outputs, kept))
    if options.dump:
        with load_anywhere(folder) as fresh:  # a model with state starts over
            fresh.dump(first[0] | settings, options.dump)


def _open_video(inputs: Sequence[str]) -> Video:
    if len(inputs) > 1:
        raise OfframpError(f"{next(filter(is_video, inputs))} is a video or a camera, so it must be the only input")
    return Video(inputs[0])


def _frames(bundle: Bundle, video: Video, preprocess: Preprocess | None, notify: Notify) -> Iterator[Samples]:
    """Each is read only when the last has been shown, since a camera's never end."""
    for at, picture in enumerate(video):
        samples = bundle_samples(bundle, picture, preprocess, notify)
        yield replace(samples, items=[replace(samples.items[0], name=f"{video.name}[{at}]")])


def _until_interrupted(video: Video | None) -> contextlib.AbstractContextManager[None]:
    """Ctrl-C is the usual end of a camera's run, so what it has given is kept."""
    return contextlib.suppress(KeyboardInterrupt) if video and video.is_camera else contextlib.nullcontext()


def _shown_task(bundle: Bundle, samples: Samples) -> AnyTask:
    """One vector is shown as class scores only if something says so: the task, names, or an image going in."""
    task = task_of(bundle)
    return task if task.spec or task.labels or samples.recipe else Tensors({}, task.ports)


def _check_destinations(samples: Samples, options: RunOptions, inputs: Sequence[str], video: Video | None) -> None:
    several = len(samples) > 1 or (video and options.limit != 1)
    count = "a video's frames" if video else f"{len(samples)} samples"
    if options.dump and several:
        raise OfframpError(f"--dump takes one sample, not {count}")
    photos = [item.photo.path for item in samples.items if item.photo and item.photo.path]
    sources = {path.resolve() for path in (*map(Path, inputs), *photos, *(photo.parent for photo in photos))}
    for path, what in ((options.output, "outputs"), (options.draw, "pictures")):
        if path and path.resolve() in sources:
            raise OfframpError(f"{path} is also an input, or holds one; save the {what} under another name")
    if options.draw and not all(item.photo for item in samples.items):
        raise OfframpError("--draw needs photos or camera frames to draw on, not arrays")
    if options.draw and _is_picture(options.draw) and several:
        raise OfframpError(f"{options.draw} is one picture, too few for {count}; give --draw a folder, or an .mp4")
    if options.draw and not _is_picture(options.draw) and options.draw.suffix.lower() not in CODECS:
        check_folder(options.draw, "the pictures")


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


@contextlib.contextmanager
def _pictures(path: Path | None, samples: Samples, video: Video | None) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that saves each sample's picture in turn: as the picture or video `path`, or in that folder."""
    if path is None:
        yield lambda picture: None
    elif _is_picture(path):
        with replacing_file(path, "the picture") as file:
            yield lambda picture: picture.save(file, quality=90)
    elif path.suffix.lower() in CODECS:
        with video_writer(path, video.rate if video else USUAL_RATE) as write:
            yield write
    else:
        stems = [Path(item.name).stem for item in samples.items]
        unique = len(set(stems)) == len(stems)
        names = (stem if unique else f"{at:05}-{stem}" for at, stem in enumerate(stems))
        names = (f"{at:05}" for at in itertools.count()) if video else names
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
