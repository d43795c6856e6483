"""What a model's own file says of its pixels and classes."""

import zipfile

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

from offramp import OfframpError, Preprocess, loading
from offramp.frontends.metadata import Metadata, read_metadata
from offramp.options import CompileOptions
from offramp.tasks.data.ports import Port
from offramp.tasks.data.preprocess import settled
from support.tflite_models import Graph, options

MEAN, STD, NAMES = (1.0, 2.0, 3.0), (50.0,), ("red", "grün", "blue")


def model_metadata():
    """A ModelMetadata of tflite-support's schema, with a normalised input, and labels on the output."""
    builder = flatbuffers.Builder()

    def table(size, offsets, small=()):
        builder.StartObject(size)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, number in dict(small).items():
            builder.PrependUint8Slot(field, number, 0)
        return builder.EndObject()

    def vector(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    numbers = table(2, {at: builder.CreateNumpyVector(np.float32(x)) for at, x in enumerate((MEAN, STD))})
    image = table(7, {4: vector(table(2, {1: numbers}, {0: 1}))})
    scores = table(7, {6: vector(table(3, {0: builder.CreateString("names.txt")}, {2: 2}))})
    builder.Finish(table(4, {3: vector(table(4, {2: vector(image), 3: vector(scores)}))}), b"M001")
    return bytes(builder.Output())


def save(path, metadata, files):
    graph, buffer, entry = Graph(), schema.BufferT(), schema.MetadataT()
    means = graph.op("MEAN", [graph.input(np.zeros((1, 4, 4, 3), np.float32)), [1, 2]], options("Reducer"))
    buffer.data, entry.name, entry.buffer = list(metadata), "TFLITE_METADATA", len(graph.model.buffers)
    graph.model.buffers.append(buffer)
    graph.model.metadata = [entry]
    path.write_bytes(graph.finish(means))
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize(
    ("given", "mean", "names"),
    [
        ({}, MEAN, NAMES),
        ({"preprocess": Preprocess(fit="letterbox")}, MEAN, NAMES),
        ({"preprocess": Preprocess(std=1), "labels": ["a", "c", "d"]}, None, ("a", "c", "d")),
    ],
)
def test_metadata_serves_where_the_user_gives_nothing(tmp_path, given, mean, names):
    path, notices = save(tmp_path / "m.tflite", model_metadata(), {"names.txt": "\r\n".join(NAMES) + "\n"}), []
    chosen = CompileOptions(**given)
    (module,) = loading.import_entries(path, chosen)
    assert loading.with_own_preprocess(path, module, chosen, notices.append).preprocess.mean == mean
    assert tuple(loading.choose_task(path, module, chosen, notices.append).labels) == names
    assert ["metadata" in notice for notice in notices] == [True] * 2 * (mean == MEAN)


@pytest.mark.parametrize(
    "files", [{"metadata.json": '{"names": {"1": "b", "0": "a"}}'}, {"temp_meta.txt": "{'names': {0: 'a', 1: 'b'}}"}]
)
def test_ultralytics_names(tmp_path, files):
    assert read_metadata(save(tmp_path / "m.tflite", b"", files)) == Metadata(labels=("a", "b"))


def test_damaged_metadata_is_left_out(tmp_path):
    whole, rng = model_metadata(), np.random.default_rng(0)
    assert read_metadata(save(tmp_path / "m.tflite", whole[:20], {"metadata.json": "[1"})) == Metadata()
    for at in range(len(whole)):
        damaged = whole[:at] + rng.bytes(1) + whole[at + 1 :]
        assert read_metadata(save(tmp_path / "m.tflite", damaged, {})).labels == ()


IMAGE = [Port("x", (1, 3, 8, 8), np.dtype("float32"))]


@pytest.mark.parametrize(
    ("entries", "given", "wanted"),
    [
        ({"task": "pose"}, None, {"std": (255,), "fit": "letterbox-centred"}),
        ({"task": "pose"}, Preprocess(fit="letterbox"), {"std": (255,), "fit": "letterbox"}),
        ({"task": "obb"}, Preprocess(std=1), {"std": (1,), "fit": "letterbox-centred"}),
        ({"task": "classify"}, None, {"std": (255,), "resize": 8}),
        ({"task": "detect", "description": "Ultralytics RT-DETR-l model"}, None, {"std": (255,), "fit": "stretch"}),
    ],
)
def test_an_onnx_file_of_ultralytics_gives_its_preprocessing(tmp_path, entries, given, wanted):
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g" * 300, [], []))
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "names": "{0: 'é'}", "kpt_shape": "[17, 3]"} | entries)
    onnx.save(model, tmp_path / "m.onnx")
    own = read_metadata(tmp_path / "m.onnx")
    assert (own.labels, own.point_shape, own.task) == (("é",), (17, 3), entries["task"].replace("obb", "oriented"))
    assert vars(settled(given, own, None, IMAGE, print)).items() >= wanted.items()


def test_a_saved_calibration_gives_its_preprocessing_and_refuses_another():
    saved = {"mean": [3.0], "std": [255.0], "channels": "BGR", "fit": "letterbox", "layout": "NCHW"}
    own = Metadata(mean=(0,), std=(2,))
    assert settled(None, own, saved, IMAGE, print) == settled(Preprocess(std=255), own, saved, IMAGE, print)
    assert settled(None, own, saved, IMAGE, print) == Preprocess(**saved)
    with pytest.raises(OfframpError, match="leave --std out, or calibrate again"):
        settled(Preprocess(std=1), own, saved, IMAGE, print)
    for damaged in ({"std": [255.0]}, saved | {"typo": 1}):
        with pytest.raises(OfframpError, match="lacks or misnames"):
            settled(None, own, damaged, IMAGE, print)
