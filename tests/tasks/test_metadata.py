"""What a model's own file says of its pixels and classes."""

import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from offramp import Preprocess, loading
from offramp.frontends.metadata import Metadata, read_metadata
from offramp.options import CompileOptions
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
        ({"preprocess": Preprocess(std=1), "labels": ["a", "c", "d"]}, (0,), ("a", "c", "d")),
    ],
)
def test_metadata_serves_where_the_user_gives_nothing(tmp_path, given, mean, names):
    path, notices = save(tmp_path / "m.tflite", model_metadata(), {"names.txt": "\r\n".join(NAMES) + "\n"}), []
    chosen = CompileOptions(**given)
    module = loading.import_source(path, chosen)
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
