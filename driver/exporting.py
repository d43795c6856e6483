"""`offramp.export`: the calibrated model, for other toolchains."""

import os
import tempfile
from pathlib import Path

from offramp.errors import OfframpError
from offramp.exporters.onnx.files import EQUALIZED, FILES, QDQ, contents
from offramp.messages import Notify, Progress, silent
from offramp.options import CompileOptions
from offramp.pipeline import load_samples, load_source, partition_to_build, quantize_model


def export(
    source: Path, folder: Path, options: CompileOptions, notify: Notify = silent, progress: Progress = silent
) -> None:
    """Takes the same steps as a compile, up to the generation of code."""
    if folder.exists() and not folder.is_dir():
        raise OfframpError(f"cannot export to {folder}: it is not a folder")
    if source.resolve() in [(folder / name).resolve() for name in FILES]:
        raise OfframpError(f"exporting to {folder} would replace the model itself; choose another folder")
    module = load_source(source, options, notify)
    samples = load_samples(module, options, notify)
    parts = partition_to_build(module, options, samples is not None)
    for notice in parts.notices:
        notify(notice)
    quantized = quantize_model(parts, samples, options, progress)
    if quantized.calibration is None:
        notify(f"no layer was calibrated, so {QDQ} and {EQUALIZED} are the same model")
    if module.state:
        notify(
            "the model's state became the inputs state_N and the outputs next_state_N; feed each back for the next run"
        )
    _write(folder, contents(quantized))


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """No file is replaced until all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".offramp-export-", dir=folder) as staging:
        for name, content in files.items():
            Path(staging, name).write_bytes(content)
        for name in files:
            os.replace(Path(staging, name), folder / name)
