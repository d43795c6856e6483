"""Stands for `tvm.relay.backend.contrib.tidl`, and for release 11.2's `tvm.contrib.tidl`."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from offramp import loading, pipeline
from offramp.analysis.compare.provenance import CALIBRATION
from offramp.compat.keywords import compile_options, nested
from offramp.compat.module import IRModule, require_module
from offramp.compat.notices import check_keywords, warn
from offramp.compat.relay.build_module import compile_with_warnings
from offramp.errors import OfframpError
from offramp.options import CompileOptions
from offramp.tasks.data.samples import MAX_STREAMED

__all__ = ["TIDLCompiler", "build_config", "compile_model", "remove_tidl_params"]

_RELEASE = "11.2"
_REUSE_VARIABLE = "REUSE_TIDL_ARTIFACTS"


class TIDLCompiler:
    """Holds the options of a compile. The build leaves its report in `artifacts_folder`/tempDir."""

    def __init__(
        self,
        platform: str = "J7",
        version: object = (7, 1),
        *,
        artifacts_folder: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        self.artifacts_folder = artifacts_folder
        self._options = compile_options(platform, version, keywords)

    def enable(self, mod: IRModule, params: dict[str, Any], graph_input_list: Any) -> tuple[IRModule, int]:
        """Partitions the model. The status is 1 if something is offloaded, 0 if nothing is, and -1 on failure.

        `graph_input_list` is the calibration data: a dict of arrays, or a list of them. The build calibrates.
        """
        source = require_module(mod, params).source
        options = replace(self._options, calibration=_as_numbers(graph_input_list))
        try:
            samples = loading.load_samples(source, options, warn)
            module = loading.load_source(source, options, warn)
            parts = pipeline.partition_to_build(module, options, samples is not None)
        except OfframpError as error:
            warn(f"nothing is offloaded, because {error}")
            return mod, -1
        if not parts.subgraph_of:
            _warn_of_no_offload(fallback.reason for fallback in parts.fallbacks.values())
        # The data may be an iterator, and the script may reuse its arrays before it builds.
        copies = samples and [{name: array.copy() for name, array in feed.items()} for feed in samples]
        folder = None if self.artifacts_folder is None else Path(self.artifacts_folder)
        return IRModule(source, replace(options, calibration=copies), folder), int(bool(parts.subgraph_of))


def build_config(tidl_compiler: TIDLCompiler | None = None, **keywords: Any) -> contextlib.AbstractContextManager[None]:
    """The module that `enable` returned carries everything that the build needs, so there is nothing to set."""
    unused = dict.fromkeys(("artifacts_folder", "platform", "version"), "give it to TIDLCompiler")
    check_keywords("build_config", keywords, (), unused)
    return contextlib.nullcontext()


def remove_tidl_params(params: object) -> None:
    """No weight is stored twice, so there are none to remove."""


def compile_model(
    platform: str,
    compile_for_device: bool,
    enable_tidl_offload: bool,
    delegate_options: Mapping[str, Any],
    calibration_input_list: Any,
    model_path: str | os.PathLike[str] | None = None,
    input_shape_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    mod: IRModule | None = None,
    params: dict[str, Any] | None = None,
) -> bool:
    """Writes a bundle to the options' `artifacts_folder`. If the compile fails, it warns and returns False."""
    keywords = nested(delegate_options)
    if not (folder := keywords.pop("artifacts_folder", None)):
        raise OfframpError("delegate_options needs an artifacts_folder")
    source = model_path if mod is None else require_module(mod, params).source
    if source is None:
        raise OfframpError("compile_model needs a model_path, or a mod from relay.frontend")
    options = compile_options(platform, _RELEASE, keywords)
    if not enable_tidl_offload:
        options = CompileOptions(soc=options.soc, offload=False, debug_level=options.debug_level)
    target = "aarch64" if compile_for_device else "host"
    try:
        options = replace(options, target=target, input_shapes=_known_shapes(input_shape_dict))
        if enable_tidl_offload:
            options = _calibrated(options, calibration_input_list, Path(folder, CALIBRATION))
        report = compile_with_warnings(source, options, folder)
    except OfframpError as error:
        warn(f"the compile failed: {error}")
        return False
    if enable_tidl_offload and not report.subgraphs:
        _warn_of_no_offload(layer.reason for layer in report.fallbacks)
    return True


def _known_shapes(given: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> dict[str, Any] | None:
    """TI's scripts hand on what ONNX Runtime says of an input, which has a name or None for an open extent."""
    tables = [given] if isinstance(given, Mapping) else given or []
    shapes = {name: shape for table in tables for name, shape in table.items()}
    return {name: shape for name, shape in shapes.items() if all(isinstance(n, Integral) for n in shape)} or None


def _calibrated(options: CompileOptions, samples: Any, saved: Path) -> CompileOptions:
    """TI's scripts compile for the PC, and then set a variable so that the board's compile keeps those numbers."""
    options = replace(options, calibration=None if isinstance(samples, list) and not samples else _as_numbers(samples))
    if os.environ.get(_REUSE_VARIABLE) and saved.exists():
        return replace(options, saved_calibration=saved, widen=(), latency_budget=None)
    return options


def _as_numbers(samples: Any) -> Any:
    """In TI's flow, bytes for a float input are cast as they are. Offramp would take them for photos to normalise."""
    if isinstance(samples, Mapping):
        return {name: _as_numbers(array) for name, array in samples.items()}
    if isinstance(samples, list | tuple | Iterator):
        return list(map(_as_numbers, itertools.islice(samples, MAX_STREAMED)))
    return samples.astype(np.int16) if isinstance(samples, np.ndarray) and samples.dtype == np.uint8 else samples


def _warn_of_no_offload(reasons: Iterable[str | None]) -> None:
    warn(f"nothing is offloaded: {'; '.join(map(str, list(dict.fromkeys(reasons))[:3]))}")
