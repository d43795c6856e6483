"""The compiler's stages, each a function of the one before. `compile`, `check` and `export` are made of these."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from offramp import frontends
from offramp.errors import OfframpError
from offramp.frontends import ImportOptions, Source
from offramp.frontends.identity import identify
from offramp.frontends.metadata import read_metadata
from offramp.ir import Module
from offramp.messages import Notify, Progress, silent
from offramp.options import CompileOptions
from offramp.partitioner import Partition, partition
from offramp.quantizer import Quantized, quantize
from offramp.quantizer.dynamic_range import NeedsFloat
from offramp.reuse import partition_for, simplify_for
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.preprocess import with_own_normalisation
from offramp.tasks.data.samples import Feed, Samples, for_calibration, open_samples
from offramp.tasks.planning import AnyTask, plan_task


def import_options(options: CompileOptions, notify: Notify = silent) -> ImportOptions:
    return ImportOptions(
        options.input_shapes, options.outputs, notify, signature=options.signature, max_length=options.max_length
    )


def import_source(source: Source, options: CompileOptions, notify: Notify = silent) -> Module:
    module = frontends.import_source(source, chosen := import_options(options, notify))
    if options.calibration is None and options.saved_calibration is None:
        return module
    return replace(module, digests=identify(source, module, chosen))


def load_source(source: Source, options: CompileOptions, notify: Notify = silent) -> Module:
    return simplify_for(import_source(source, options, notify), options.quantizing.calibration)


def with_own_preprocess(source: Source, module: Module, options: CompileOptions, notify: Notify) -> CompileOptions:
    """The options, with the mean and std of the model's metadata if the user gave none."""
    stated = with_own_normalisation(options.preprocess, read_metadata(source), input_ports(module), notify)
    return options if stated is options.preprocess else replace(options, preprocess=stated)


def choose_task(source: Source, module: Module, options: CompileOptions, notify: Notify = silent) -> AnyTask:
    own = () if options.labels is not None else read_metadata(source, from_onnx=options.task is not None).labels
    return plan_task(module, options.task, options.head, options.labels, own, options.max_length, notify)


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


def partition_model(
    module: Module, options: CompileOptions, calibrated: bool, keep_float: Mapping[str, str] | None = None
) -> Partition:
    """`calibrated` says whether float layers can be given scales."""
    place = partial(
        partition,
        module,
        max_subgraphs=options.max_subgraphs,
        deny=options.deny,
        bits=options.bits,
        offload=options.offload,
        calibrated=calibrated,
    )
    if (saved := options.quantizing.calibration) and options.offload and options.bits != 32:
        return partition_for(saved, options.chip, options.policy, options.bits, place)
    return place(options.chip, policy=options.policy, keep_float=keep_float)


def partition_to_build(module: Module, options: CompileOptions, has_samples: bool) -> Partition:
    """A float model is never left on the CPU, for want of calibration, without a word."""
    calibrated = has_samples or options.saved_calibration is not None or options.bits == 32
    needs_data = options.offload and not calibrated and not module.is_quantized
    if needs_data and partition_model(module, replace(options, policy="coverage"), calibrated=True).subgraph_of:
        raise OfframpError(
            "a float model needs calibration data to be offloaded: give some of its real inputs with "
            "--calibration (calibration=), or keep it all on the CPU with --no-offload (offload=False)"
        )
    return partition_model(module, options, calibrated)


@dataclass(frozen=True)
class Lowered:
    """A model that is partitioned and quantized: all that code generation and the exporters need."""

    options: CompileOptions
    parts: Partition
    quantized: Quantized

    @property
    def notices(self) -> tuple[str, ...]:
        return (*self.parts.notices, *self.quantized.notices)


def lower(
    module: Module,
    samples: Sequence[Feed] | None,
    options: CompileOptions,
    progress: Progress = silent,
    finished: Callable[[str, Module], None] = silent,
) -> Lowered:
    """`module` is simplified. `finished` hears of each stage and its result.

    Calibration can find layers that no scale suits. The model is then partitioned again, with those on the CPU.
    """
    parts, keep_float = partition_to_build(module, options, samples is not None), dict[str, str]()
    while True:
        finished("partition", parts.module)
        try:
            quantized = quantize(parts.module, options.chip, samples or (), options.quantizing, progress)
            break
        except NeedsFloat as refusal:
            if refusal.layers.keys() <= keep_float.keys():
                raise
            keep_float |= refusal.layers
            parts = partition_model(module, options, True, keep_float)
    if keep_float and quantized.calibration:
        quantized = replace(quantized, calibration=replace(quantized.calibration, float_layers=keep_float))
    finished("quantize", quantized.module)
    return Lowered(options, parts, quantized)
