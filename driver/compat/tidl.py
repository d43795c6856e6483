"""Stands for `tvm.relay.backend.contrib.tidl`."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp import pipeline
from offramp.compat.keywords import compile_options
from offramp.compat.module import IRModule, require_module
from offramp.compat.notices import check_keywords, warn
from offramp.errors import OfframpError

__all__ = ["TIDLCompiler", "build_config", "remove_tidl_params"]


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
        options = replace(self._options, calibration=graph_input_list)
        try:
            samples = pipeline.load_samples(source, options, warn)
            module = pipeline.load_source(source, options, warn)
            parts = pipeline.partition_to_build(module, options, samples is not None)
        except OfframpError as error:
            warn(f"nothing is offloaded, because {error}")
            return mod, -1
        if not parts.subgraph_of:
            reasons = dict.fromkeys(fallback.reason for fallback in parts.fallbacks.values())
            warn(f"nothing is offloaded: {'; '.join(list(reasons)[:3])}")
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
    """The accelerator's weights are only ever in the library, so there are none to remove."""
