"""Weights that a model keeps in another file, as ONNX and TFLite both allow."""

from pathlib import Path

from offramp.errors import OfframpError


def read_external(model_path: Path | None, tensor: str, location: str, offset: int, size: int) -> bytes:
    """`location` is relative to the model's folder, and must not lead out of it."""
    where = f"the tensor {tensor!r} keeps its data in {location!r}"
    if model_path is None:
        raise OfframpError(f"{where}; load the model with its external data, or pass its path")
    file = (model_path.parent / location).resolve()
    # Where the model is itself a link, as in download caches, its data may lie beside what it links to.
    if not any(map(file.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
        raise OfframpError(f"{where}, outside the model's folder; put the data beside the model and save it again")
    try:
        if not file.is_file():
            raise OfframpError(f"{where}, which is missing; copy that file into the model's folder")
        if not 0 <= offset <= file.stat().st_size - size:
            raise OfframpError(f"{where}, which is too short: it is truncated, or a Git LFS pointer")
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)
    except OSError as error:
        raise OfframpError(f"{where}, which cannot be read: {error.strerror}") from None
