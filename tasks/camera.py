"""Makes a model take a camera's frames, and prepare them itself as `data.image.prepare` prepares a photo."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from offramp import ir
from offramp.deploy.loader.bundle import Bundle
from offramp.deploy.loader.frames import Frame, encode_frame, rgb_to_components
from offramp.deploy.vision import image
from offramp.errors import OfframpError
from offramp.ir import Array, Module, Value, apply, apply_all, constant, originating_from
from offramp.ir.rewrite import inline
from offramp.messages import Notify
from offramp.tasks.data.ports import Port, input_ports
from offramp.tasks.data.preprocess import Preprocess, Recipe, recipe_for
from offramp.tasks.data.samples import Feed, Samples

_GREY = (0.299, 0.587, 0.114)  # ITU-R BT.601, as Pillow and OpenCV have it
_LEVELS = np.arange(256, dtype=np.float32)


@dataclass(frozen=True)
class Camera:
    """What a bundle does to frames. One without a `frame` leaves models and samples as they are."""

    frame: Frame | None
    recipe: Recipe
    shape: tuple[int, ...]  # of the source model's input, whose place the frame takes

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.frame.width, self.frame.height) if self.frame else None

    @property
    def metadata(self) -> dict[str, Any]:
        if self.frame is None:
            return {}
        return {"preprocess": self.recipe, "frame": asdict(self.frame), "prepared_shape": list(self.shape)}

    def attach(self, module: Module) -> Module:
        return with_frame(module, self.frame, self.recipe) if self.frame else module

    def frames_like(self, samples: Samples | None, module: Module) -> Samples | None:
        return _as_frames(samples, module, self.frame, self.recipe) if self.frame and samples else samples


def plan_camera(frame: Frame | None, module: Module, recipe: Recipe | None, notify: Notify) -> Camera:
    if frame is None:
        return Camera(None, {}, ())
    ports = input_ports(module)
    needed = [port for port in ports if port.default is None]
    if len(needed) != 1 or needed[0] is not ports[0] or ports[0].dtype.kind == "b":
        raise OfframpError("frames go to a model whose first and only input is an image; compile without --frame")
    if recipe is None:
        recipe = recipe_for(Preprocess(), ports, notify)
    return Camera(frame, recipe, ports[0].shape)


def camera_of(bundle: Bundle) -> Camera:
    metadata = bundle.metadata
    return Camera(bundle.frame, metadata.get("preprocess") or {}, tuple(metadata.get("prepared_shape", ())))


def with_frame(module: Module, frame: Frame, recipe: Recipe) -> Module:
    """The same model, whose first input keeps its name and holds a frame's bytes."""
    port, (picture, *others) = input_ports(module)[0], module.main.params
    raw = ir.parameter(ir.TensorType(frame.shape, "uint8"))
    with originating_from(ir.Origin(f"{frame.format} frame", "Frame")):
        prepared = _normalise(_resample(raw, frame, recipe, port), recipe, port)
        if picture.quant:
            (prepared,) = apply_all("bitcast", [prepared], {"dtype": "float32"}, picture.quant)
    if picture.label:
        ir.set_label(prepared, picture.label)
    main = ir.Function(module.main.name, [raw, *others], inline(module.main, [prepared, *others]))
    return replace(module, main=main)


def _as_frames(samples: Samples, module: Module, frame: Frame, recipe: Recipe) -> Samples:
    """For each of the model's own samples, a frame that shows about the same, to check the bundle on."""
    port = input_ports(module)[0]
    layout, height, width, channels = image.geometry(port.shape, recipe.get("layout"))
    place = image.placement(recipe, (frame.width, frame.height), (width, height))
    left, top = max(place.left, 0), max(place.top, 0)
    shown = (left, top, min(left + place.width, width), min(top + place.height, height))
    tables = _level_tables(recipe, port, channels).astype(np.float64)

    def load(index: int) -> Feed:
        feed: Feed = samples[index]
        values = feed[port.name].reshape(-1)[: channels * height * width]
        planes = values.reshape(channels, -1) if layout == "NCHW" else values.reshape(-1, channels).T
        levels = [np.interp(plane, table, _LEVELS) for plane, table in zip(planes, tables, strict=True)]
        pixels = np.stack(levels[::-1] if recipe.get("channels") == "BGR" else levels, axis=-1)
        rgb = np.broadcast_to(np.rint(pixels), (height * width, 3)).astype(np.uint8).reshape(height, width, 3)
        picture = Image.fromarray(rgb).resize((frame.width, frame.height), Image.Resampling.BILINEAR, shown)
        return feed | {port.name: encode_frame(np.asarray(picture), frame)}

    return Samples([replace(item, load=partial(load, index)) for index, item in enumerate(samples.items)], None)


def _resample(raw: Value, frame: Frame, recipe: Recipe, port: Port) -> Value:
    layout, height, width, channels = image.geometry(port.shape, recipe.get("layout"))
    place = image.placement(recipe, (frame.width, frame.height), (width, height))
    colours = np.linalg.inv(rgb_to_components(frame))[:3]
    if channels == 1 or recipe.get("channels") == "L":
        colours = np.tile(np.array(_GREY) @ colours, (channels, 1))
    elif recipe.get("channels") == "BGR":
        colours = colours[::-1]
    return apply(
        "resample_frame",
        raw,
        packing=frame.format if frame.is_yuv else "rgb",
        size=(frame.height, frame.width),
        resized=(place.height, place.width),
        corner=(place.top, place.left),
        canvas=(height, width),
        colours=tuple(map(tuple, colours.round(5).tolist())),  # rounding leaves zeros, which the kernel skips
        fill=image.LETTERBOX_GREY,
        planar=layout == "NCHW",
    )


def _level_tables(recipe: Recipe, port: Port, channels: int) -> Array:
    """[channel, 256]: what the input holds for each level of a pixel."""
    ramp = Image.fromarray(_LEVELS.astype(np.uint8)[None]).convert("RGB")
    levels_only = {key: recipe[key] for key in ("mean", "std") if key in recipe} | {"layout": "NHWC"}
    shape = (1, 256, channels)
    return image.prepare(ramp, levels_only, shape, port.dtype.name, port.scale, port.zero_point).reshape(256, -1).T


def _normalise(pixels: Value, recipe: Recipe, port: Port) -> Value:
    """By a gain and an offset where they give the tables' values, and otherwise by looking each pixel up."""
    layout, height, width, channels = image.geometry(port.shape, recipe.get("layout"))
    tables = _level_tables(recipe, port, channels)
    # With whole rows as the last axis, the generated loop is long enough to vectorise.
    rows = pixels if layout == "NCHW" else apply("reshape", pixels, shape=(height, width * channels))

    def per_channel(values: Array) -> Value:
        return constant(values.reshape(-1, 1, 1) if layout == "NCHW" else np.tile(values, width))

    offsets = tables[:, 0].astype(np.float32)
    gains = (tables[:, -1].astype(np.float32) - offsets) / 255
    if port.dtype == np.float32 or np.array_equal(_LEVELS * gains[:, None] + offsets[:, None], tables):
        values = rows
        if (gains != 1).any() or offsets.any():
            scaled = apply("mul", apply("cast", rows, dtype="float32"), per_channel(gains))
            values = apply("add", scaled, per_channel(offsets))
        if values.dtype != port.dtype.name:
            values = apply("cast", values, dtype=port.dtype.name)
    else:
        starts = per_channel(np.arange(channels, dtype=np.int32) * 256)
        places = apply("add", apply("cast", rows, dtype="int32"), starts)
        values = apply("gather", constant(tables.ravel()), places, axis=0)
    if values.size == np.prod(port.shape):
        return apply("reshape", values, shape=port.shape)
    return apply("broadcast", apply("reshape", values, shape=pixels.shape), shape=port.shape)  # to each of a batch
