"""Makes a model take a camera's frames, and prepare them itself as a photo is prepared."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from offramp import ir
from offramp.deploy.loader.bundle import Bundle
from offramp.deploy.loader.frames import GREY, Frame, components_to_rgb, encode_frame
from offramp.deploy.vision import image
from offramp.errors import OfframpError
from offramp.ir import Array, Module, Value, apply, apply_all, constant, originating_from
from offramp.ir import builder as b
from offramp.ir.rewrite import inline
from offramp.messages import Notify
from offramp.tasks.data.ports import Port, input_ports
from offramp.tasks.data.preprocess import Preprocess, Recipe, recipe_for
from offramp.tasks.data.samples import Feed, Photo, Sample, Samples, spread_indices
from offramp.tasks.region import REGION, REGION_TYPE, Region, whole_frame

PLANES = "frame_planes"
_MOST_FRAME_BYTES = 2**27  # of all the frames that a compile checks its bundle on
_LEVELS = np.arange(256, dtype=np.float32)


@dataclass(frozen=True)
class Camera:
    """What a bundle does to frames. One without a `frame` leaves models and samples as they are."""

    frame: Frame | None
    recipe: Recipe
    shape: tuple[int, ...]  # of the source model's input, whose place the frame takes

    @property
    def size(self) -> tuple[int, int] | None:
        return self.frame.size if self.frame else None

    @property
    def added_inputs(self) -> tuple[str, ...]:
        return (REGION, PLANES) if self.frame else ()

    @property
    def metadata(self) -> dict[str, Any]:
        if self.frame is None:
            return {}
        return {"preprocess": self.recipe, "frame": asdict(self.frame), "prepared_shape": list(self.shape)}

    def attach(self, module: Module) -> Module:
        return with_frame(module, self.frame, self.recipe) if self.frame else module

    def frames_like(self, samples: Samples | None, module: Module) -> Samples | None:
        return _as_frames(samples, module, self.frame, self.recipe) if self.frame and samples else samples

    def as_seen(self, samples: Samples | None, module: Module) -> Samples | None:
        """Photos as the camera stage would prepare them: unlike Pillow, it does not smooth what it shrinks."""
        if not (self.frame and samples):
            return samples
        load = partial(_through_the_stage, module=module, frame=self.frame, recipe=self.recipe)
        return replace(samples, items=[replace(item, load=partial(load, item)) for item in samples.items])


def plan_camera(frame: Frame | None, module: Module, recipe: Recipe | None, notify: Notify) -> Camera:
    if frame is None:
        return Camera(None, {}, ())
    ports = input_ports(module)
    needed = [port for port in ports if port.default is None]
    if len(needed) != 1 or needed[0] is not ports[0] or ports[0].dtype.kind == "b":
        raise OfframpError("frames go to a model whose first and only input is an image; compile without --frame")
    if recipe is None:
        recipe = recipe_for(Preprocess(), ports, notify)
    camera = Camera(frame, recipe, ports[0].shape)
    camera.attach(module)  # so that a misfit shows before the long stages
    return camera


def camera_of(bundle: Bundle) -> Camera:
    metadata = bundle.metadata
    return Camera(bundle.frame, metadata.get("preprocess") or {}, tuple(metadata.get("prepared_shape", ())))


def with_frame(module: Module, frame: Frame, recipe: Recipe) -> Module:
    """The same model, whose first input keeps its name and holds a frame's bytes. It gains two optional inputs."""
    port, (picture, *others) = input_ports(module)[0], module.main.params
    if np.prod(image.geometry(port.shape, recipe.get("layout"))[1:]) < np.prod(port.shape):
        raise OfframpError(
            f"a frame is one picture, and the input {port.name!r} takes a batch of {port.shape[0]}; "
            "give the model a batch of 1, with --input-shapes if it is open, or compile without --frame"
        )
    defaults = {REGION: whole_frame(frame.size), PLANES: np.array(frame.planes, np.int32)}
    types = {REGION: REGION_TYPE, PLANES: ir.TensorType(defaults[PLANES].shape, "int32")}
    added = {name: ir.parameter(types[name], name) for name in types if name not in module.inputs}
    raw, inputs = ir.parameter(ir.TensorType(frame.shape, "uint8")), {**module.inputs, **added}
    with originating_from(ir.Origin(f"{frame.format} frame", "Frame")):
        planes = _checked_planes(inputs[PLANES], frame)
        prepared = _normalise(_resample(raw, inputs[REGION], planes, frame, recipe, port), recipe, port)
        if picture.quant:
            (prepared,) = apply_all("bitcast", [prepared], {"dtype": "float32"}, picture.quant)
    if picture.label:
        ir.set_label(prepared, picture.label)
    given, state = others[: len(module.inputs) - 1], others[len(module.inputs) - 1 :]
    main = ir.Function(
        module.main.name, [raw, *given, *added.values(), *state], inline(module.main, [prepared, *others])
    )
    return replace(module, main=main, input_names=tuple(inputs), defaults={**module.defaults, **defaults})


def _checked_planes(planes: Value, frame: Frame) -> Value:
    """The kernel trusts its planes, so it gets the usual ones in a run that is to fail."""
    last = list({one.plane: one for one in frame.components}.values())
    rows = np.array([frame.height >> one.y_shift for one in last])
    row_bytes = np.array([(frame.width >> one.x_shift) * one.step for one in last])
    read_past = 2 * (np.arange(len(last)) == 0) * (len(last) > 1)  # luma is loaded in words
    offsets, strides = (b.gather(b.cast(planes, "int64"), column, axis=1) for column in (0, 1))
    size = int(np.prod(frame.shape))
    inside = (
        (offsets >= 0) & (strides >= row_bytes) & (offsets + strides * (rows - 1) + (row_bytes + read_past) <= size)
    )
    fit = b.reduce("min", b.cast(inside, "int32")) > 0
    message = f"{PLANES} must keep each plane inside the {size} bytes; compile for a larger stride, or more rows"
    return b.require(b.where(fit, planes, np.array(frame.planes)), fit, message)


def _through_the_stage(sample: Sample, module: Module, frame: Frame, recipe: Recipe) -> Feed:
    """The photo stands for a frame of its own size, in the camera's format."""
    if sample.photo is None:
        return sample.load()
    pixels = np.asarray(sample.photo.open().convert("RGB"))
    height, width = pixels.shape[:2]
    pixels = np.pad(pixels, ((0, height % 2), (0, max(width % 2, 4 - width)), (0, 0)), mode="edge")
    own = Frame(frame.format, pixels.shape[1], len(pixels), colorspace=frame.colorspace)
    name, picture = module.input_names[0], module.main.params[0]
    stage = with_frame(Module(ir.Function("main", [picture], [picture]), (name,), (name,)), own, recipe)
    defaults = {name: np.asarray(default) for name, default in module.defaults.items()}
    return defaults | {name: ir.evaluate_module(stage, {name: encode_frame(pixels, own)})[0]}


def _as_frames(samples: Samples, module: Module, frame: Frame, recipe: Recipe) -> Samples:
    """For each of the model's own samples, a frame that shows about the same, to check the bundle on."""
    port = input_ports(module)[0]
    layout, height, width, channels = image.geometry(port.shape, recipe.get("layout"))
    place = image.placement(recipe, frame.size, (width, height))
    left, top = max(place.left, 0), max(place.top, 0)
    shown = (left, top, min(left + place.width, width), min(top + place.height, height))
    tables = _level_tables(recipe, port, channels).astype(np.float64)

    def picture(index: int) -> Image.Image:
        values = samples[index][port.name].reshape(-1)[: channels * height * width]
        planes = values.reshape(channels, -1) if layout == "NCHW" else values.reshape(-1, channels).T
        levels = [np.interp(plane, table, _LEVELS) for plane, table in zip(planes, tables, strict=True)]
        pixels = np.stack(levels[::-1] if recipe.get("channels") == "BGR" else levels, axis=-1)
        rgb = np.broadcast_to(np.rint(pixels), (height * width, 3)).astype(np.uint8).reshape(height, width, 3)
        return Image.fromarray(rgb).resize(frame.size, Image.Resampling.BILINEAR, shown)

    def framed(index: int, item: Sample) -> Sample:
        photo = Photo(item.name, partial(picture, index), None, frame.size)

        def load() -> Feed:
            feed: Feed = samples[index]
            return feed | {port.name: encode_frame(np.asarray(photo.open()), frame)}

        return replace(item, load=load, photo=photo)

    affordable = spread_indices(len(samples), max(1, _MOST_FRAME_BYTES // int(np.prod(frame.shape))))
    return Samples([framed(index, samples.items[index]) for index in affordable], recipe)


def _resample(raw: Value, region: Value, planes: Value, frame: Frame, recipe: Recipe, port: Port) -> Value:
    layout, height, width, channels = image.geometry(port.shape, recipe.get("layout"))
    colours = components_to_rgb(frame)
    if channels == 1 or recipe.get("channels") == "L":
        colours = np.tile(np.array(GREY) @ colours, (channels, 1))
    elif recipe.get("channels") == "BGR":
        colours = colours[::-1]
    return apply(
        "resample_frame",
        raw,
        Region(region, recipe, (width, height)).placing(frame),
        planes,
        components=tuple(map(tuple, frame.components)),
        size=(frame.height, frame.width),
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
    return apply("reshape", values, shape=port.shape)
