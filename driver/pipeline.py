"""The middle of the compiler: partitions a loaded model and quantizes it, for a bundle or for an export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from offramp.errors import OfframpError
from offramp.ir import Module
from offramp.ir.passes.small_weights import decode_blocks, shrink_tables, shrink_weights
from offramp.messages import Progress, silent
from offramp.options import CompileOptions
from offramp.partitioner import Partition, partition
from offramp.quantizer import NeedsFloat, Quantized, quantize
from offramp.reuse import partition_for
from offramp.tasks.data.samples import Feed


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
    other_shapes: Sequence[tuple[Module, Sequence[Feed]]] = (),
) -> Lowered:
    """`module` is simplified. `finished` hears of each stage and its result.

    Calibration can find layers that no scale suits. The model is then partitioned again, with those on the CPU.
    The calibration also suits `other_shapes`: the same model at other input shapes, each with some samples.
    """
    parts, keep_float = partition_to_build(module, options, samples is not None), dict[str, str]()
    while True:
        finished("partition", parts.module)
        others = [(partition_model(other, options, True, keep_float).module, own) for other, own in other_shapes]
        try:
            quantized = quantize(parts.module, options.chip, samples or (), options.quantizing, progress, others)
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


def lower_for_bundle(
    module: Module,
    samples: Sequence[Feed] | None,
    options: CompileOptions,
    progress: Progress = silent,
    finished: Callable[[str, Module], None] = silent,
    other_shapes: Sequence[tuple[Module, Sequence[Feed]]] = (),
) -> Lowered:
    """`lower`, with small weights, which only a bundle's own kernels read."""
    if options.weight_bits:
        has_codes = any(value.quant for node in module.main.walk() for value in node.outputs)
        lowered = lower(module, None, replace(options, offload=options.offload and has_codes), progress, finished)
        small = shrink_weights(lowered.quantized.module, options.weight_bits)
    elif options.offload and (samples is not None or options.saved_calibration or options.bits == 32):
        others = [(decode_blocks(other), own) for other, own in other_shapes]
        lowered = lower(decode_blocks(module), samples, options, progress, finished, others)
        if options.bits != 8 or not lowered.quantized.calibration:
            return lowered
        small = shrink_tables(lowered.quantized.module)
    else:
        return lower(module, samples, options, progress, finished)
    return replace(lowered, quantized=replace(lowered.quantized, module=small))
