"""Runs a module on this computer over many samples, without leaving a bundle behind."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from offramp import pipeline
from offramp.deploy.loader.model import load
from offramp.deploy.writer import write_bundle
from offramp.ir import Module
from offramp.ir.cost import macs
from offramp.ir.passes import simplify
from offramp.messages import Progress
from offramp.options import CompileOptions
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.target import find_target
from offramp.tasks.scoring import Runner, model_runner, module_runner

_MACS_WORTH_COMPILING = 3e10  # NumPy takes about as long over these as the C compiler takes over a model


@contextlib.contextmanager
def native_runner(built: Module, threads: int = 1, starts: Collection[int] = ()) -> Iterator[Runner]:
    """`built` is ready for code generation. Its integers are those of a bundle for any other CPU."""
    with tempfile.TemporaryDirectory(prefix="offramp-") as scratch:
        write_bundle(generate(built, find_target("host")), Path(scratch, "bundle"))
        with load(Path(scratch, "bundle"), threads) as model:
            yield model_runner(model, starts=starts)


@contextlib.contextmanager
def source_runner(
    source: Module, samples: int, threads: int, progress: Progress, starts: Collection[int] = ()
) -> Iterator[Runner]:
    """NumPy evaluates the source model, unless compiling it as it is would be quicker for that many samples."""
    if samples * sum(map(macs, source.main.nodes)) < _MACS_WORTH_COMPILING:
        yield module_runner(source, starts)
        return
    progress("compiling the source model", 0, 1)
    lowered = pipeline.lower(simplify(source), None, CompileOptions(offload=False))
    with native_runner(lowered.quantized.module, threads, starts) as runner:
        yield runner
