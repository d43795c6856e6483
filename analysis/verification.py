"""The last step of a compile: run what was built against the source model, before it replaces the previous bundle."""

from collections.abc import Sequence
from pathlib import Path

from offramp.analysis.compare.layers import LayerComparison, Pair
from offramp.analysis.compare.outputs import OutputComparison
from offramp.analysis.compare.replay import to_real
from offramp.analysis.report import Fidelity, OutputFidelity
from offramp.deploy.emulation import runs_natively
from offramp.deploy.loader.model import load
from offramp.errors import GraphError, OfframpError
from offramp.ir import Array, Module, Value, evaluate_module
from offramp.ir.cost import macs
from offramp.tasks.data.ports import input_ports
from offramp.tasks.data.samples import Feed, Samples, made_up_feed

_MOST_SAMPLES, _MACS_TO_SPEND = 8, 2.5e9
_MOST_TAPPED = 2**26  # elements of all layers together; comparing them holds several float copies at once
_FLOAT_DB, _QUANTIZED_DB, _QUANTIZED_NOISE_DB = 40, 15, 5  # below these, outputs are far off


def _feeds(source: Module, samples: Samples | None) -> tuple[Sequence[Feed], str]:
    """What to run, and what to call it; or nothing, and why."""
    if samples is not None:
        affordable = int(_MACS_TO_SPEND // max(sum(map(macs, source.main.nodes)), 1))
        chosen = samples.spread(max(1, min(affordable, _MOST_SAMPLES)))
        return chosen, f"{len(chosen)} calibration sample{'s' * (len(chosen) > 1)}"
    if any(node.op == "while" for node in source.main.walk()):
        return [], "the model has a loop, which made-up data might never leave"
    return [made_up_feed(input_ports(source))], "one made-up input"


def layers_fit_in_memory(built: Module) -> bool:
    return sum(value.size for node in built.main.walk() if not node.bodies for value in node.outputs) <= _MOST_TAPPED


def verify_bundle(
    folder: Path, source: Module, built: Module, samples: Samples | None, by_layer: bool, is_embedding: bool | None
) -> tuple[Fidelity, list[Pair]]:
    """How close the outputs are and, with `by_layer`, each layer on the first sample.

    `built` is what the code was generated from. NumPy evaluates it in place of a bundle for another CPU.
    """
    feeds, data = _feeds(source, samples)
    try:
        expected = [evaluate_module(source, feed) for feed in feeds]
    except GraphError as error:
        if samples is not None:
            raise OfframpError(f"the model itself fails on its calibration data: {error}") from None
        feeds, data = [], "the model indexes by its inputs, and made-up data falls out of range"
    if not feeds:
        return Fidelity(f"not run: {data}; give --calibration to have it checked"), []
    outputs, pairs = OutputComparison(source, is_embedding), []
    if runs_natively(folder):
        method = f"ran the bundle against the source model on {data}"
        with load(folder) as model:
            for feed, wanted in zip(feeds, expected, strict=True):
                outputs.add(wanted, model.run(feed))
                model.reset()
                if outputs.needs_layers:
                    outputs.add_taps(feed, model.tap(feed))
                    model.reset()
            if by_layer:
                pairs = LayerComparison(source).add(feeds[0], model.tap(feeds[0]))
    else:
        method = (
            f"the bundle is for another CPU and was not run; NumPy evaluated its graph against the source on {data}"
        )
        for feed, wanted in zip(feeds, expected, strict=True):
            outputs.add(wanted, evaluate_module(built, feed))
            if outputs.needs_layers:
                outputs.add_layers(feed, _evaluated_layers(built, feed))
    agreement = outputs.agreement if samples else None
    closeness = tuple(
        OutputFidelity(port.name, difference.sqnr_db, agreement, difference.cosine, basis)
        for slot, port in enumerate(outputs.ports)
        for difference, basis in [outputs.worst(slot)]
    )
    return Fidelity(method, closeness, _warnings(closeness, built.is_quantized, samples is not None)), pairs


def _evaluated_layers(built: Module, feed: Feed) -> dict[str, Array]:
    tensors = {}

    def keep(value: Value, stored: Array) -> None:
        if value.label:
            tensors[value.label.name] = to_real(value, stored)

    evaluate_module(built, feed, keep)
    return tensors


def _warnings(outputs: Sequence[OutputFidelity], quantized: bool, real_data: bool) -> tuple[str, ...]:
    floor = _FLOAT_DB if not quantized else _QUANTIZED_DB if real_data else _QUANTIZED_NOISE_DB
    far = [f"{output.name!r} ({output.sqnr_db:.1f} dB)" for output in outputs if output.sqnr_db < floor]
    if not far:
        return ()
    if not real_data:
        advice = "The input was noise, which may be the cause: run `offramp compare` on a real one."
    elif quantized:
        advice = (
            "Check that the preprocessing is the model's own. Then run `offramp compare` on the bundle: "
            "it ranks the layers at fault, and prints the flags that mend them."
        )
    else:
        advice = (
            "Nothing was quantized, so the model is unstable or Offramp is at fault; `offramp compare` shows where."
        )
    return (f"far from the source model: {', '.join(far)}. {advice}",)
