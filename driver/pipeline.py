"""The compiler's stages, each a function of the one before. `compile`, `check` and `export` are made of these."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from offramp.data.ports import input_ports
from offramp.data.samples import Feed, Samples, for_calibration, open_samples
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, import_model
from offramp.ir import Module, verify
from offramp.ir.passes import expand_transposed_convolutions, simplify
from offramp.ir.text import is_module_text, parse_module
from offramp.options import CompileOptions
from offramp.partitioner import Partition, partition
from offramp.quantizer import Quantized, quantize

Source = str | os.PathLike[str] | Module
Notify = Callable[[str], None]
Progress = Callable[[str, int, int], None]


def silent(*_: object) -> None:
    """Stands for a `Notify` or a `Progress` that nobody listens to."""


def import_source(source: Source, options: CompileOptions, notify: Notify = silent) -> Module:
    """The model as its author wrote it: from ONNX, TFLite, the IR's text form, or a builder."""
    if not isinstance(source, str | os.PathLike | Module):
        raise OfframpError(f"the model must be a file's path or what a Builder built, not {type(source).__name__}")
    importing = ImportOptions(options.input_shapes, options.outputs, notify)
    if not isinstance(source, Module):
        if not is_module_text(Path(source)):
            return import_model(source, importing)
        source = parse_module(Path(source).read_text("utf-8-sig", "replace"))
    verify(source)
    importing.bind_shapes({name: value.shape for name, value in source.inputs.items()})
    if options.outputs is not None:
        raise OfframpError("outputs cuts an ONNX or TFLite model; a built or parsed module returns what it says")
    return source


def load_source(source: Source, options: CompileOptions, notify: Notify = silent) -> Module:
    return simplify(import_source(source, options, notify))


def load_samples(module: Module, options: CompileOptions, notify: Notify = silent) -> Samples | None:
    """The calibration data, if any was given."""
    source, ports = options.calibration, input_ports(module)
    if source is None:
        return None
    samples = open_samples(source, ports, options.preprocess, notify)
    if not options.offload or options.bits == 32:
        return samples
    return for_calibration(
        samples, ports, str(source) if isinstance(source, str | os.PathLike) else "the calibration data"
    )


def is_quantized(module: Module) -> bool:
    """Whether the author quantized any of it, if only the weights."""
    return any(value.quant for node in module.main.walk() for value in (*node.inputs, *node.outputs))


def partition_model(module: Module, options: CompileOptions, calibrated: bool) -> Partition:
    """`calibrated` says whether float layers can be given scales."""
    return partition(
        module,
        options.chip,
        policy=options.policy,
        max_subgraphs=options.max_subgraphs,
        deny=options.deny,
        bits=options.bits,
        offload=options.offload,
        calibrated=calibrated,
    )


def partition_to_build(module: Module, options: CompileOptions, has_samples: bool) -> Partition:
    """A float model is never left on the CPU, for want of calibration, without a word."""
    calibrated = has_samples or options.saved_calibration is not None or options.bits == 32
    needs_data = options.offload and not calibrated and not is_quantized(module)
    if needs_data and partition_model(module, replace(options, policy="coverage"), calibrated=True).subgraph_of:
        raise OfframpError(
            "a float model needs calibration data to be offloaded: give some of its real inputs with "
            "--calibration (calibration=), or keep it all on the CPU with --no-offload (offload=False)"
        )
    return partition_model(module, options, calibrated)


def quantize_model(
    parts: Partition, samples: Sequence[Feed] | None, options: CompileOptions, progress: Progress = silent
) -> Quantized:
    module = expand_transposed_convolutions(parts.module)
    return quantize(module, options.chip, samples or (), options.quantizing, progress)
