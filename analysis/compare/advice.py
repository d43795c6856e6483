"""What to do about the layers that cost the most accuracy."""

import shlex
from collections.abc import Sequence

from offramp.analysis.compare.layers import NOTABLE_SATURATION, ComparedLayer

_MINOR_DB = 6  # clipping that causes a quarter of a layer's harm or less is not its fault
_WITHIN_DB = 10  # of the worst layer: a tenth of its noise
_CLOSE_ENOUGH_DB = 40
_MOST_LAYERS = 8


def remedies(culprits: Sequence[ComparedLayer], prequantized: bool) -> list[str]:
    """`culprits` come worst first. Each line of advice ends with the flags to add to `offramp compile`, if any."""
    if not culprits or _cost(culprits[0]) >= _CLOSE_ENOUGH_DB:
        return [f"No layer's error brings an output under {_CLOSE_ENOUGH_DB} dB: there is nothing to fix."]
    worst = [layer for layer in culprits[:_MOST_LAYERS] if _cost(layer) <= _cost(culprits[0]) + _WITHIN_DB]
    if prequantized:
        return ["The model brings its own scales. Compile the float model that it was made from to have others chosen."]
    quantized = [layer for layer in worst if layer.device == "accelerator"]
    if joins := [layer for layer in quantized[:1] if layer.op_type.lower().startswith("concat")]:
        return [f"{joins[0].name} gives parts of unlike sizes one scale. To keep it in float: {_flag('deny', joins)}"]
    clipping = [layer for layer in quantized if _suffers_from_clipping(layer)]
    narrow = [layer for layer in quantized if layer.storage.endswith("int8") and layer not in clipping]
    wide = [layer for layer in quantized if layer not in clipping + narrow]
    lines = [
        f"{layer.name} clips {layer.saturation:.0%} of its values, which more bits will not mend. Calibrate on data "
        f"like this, or extend the range of {layer.tensor!r} in tempDir/calibration.json and pass that file as "
        "--saved-calibration."
        for layer in clipping
    ]
    if clipping:
        lines.append(f"To keep {'it' if len(clipping) == 1 else 'them'} in float instead: {_flag('deny', clipping)}")
    if narrow:
        lines.append(f"To give the worst layers 16 bits: {_flag('widen', narrow)}")
        lines.append("To have them chosen for you, within 30% more estimated time: --latency-budget 1.3")
    if wide:
        lines.append(f"These already store more than 8 bits. To widen their weights too: {_flag('widen', wide)}")
        lines.append(f"To keep them in float on the CPU: {_flag('deny', wide)}")
    return lines or [
        "The worst layers run in float, where rounding alone differs. If they are far off, Offramp is at fault."
    ]


def _suffers_from_clipping(layer: ComparedLayer) -> bool:
    is_harmless = layer.clipping_db is not None and layer.clipping_db > _cost(layer) + _MINOR_DB
    return layer.saturation > NOTABLE_SATURATION and not is_harmless


def _cost(layer: ComparedLayer) -> float:
    return layer.added.sqnr_db if layer.output_db is None else layer.output_db


def _flag(option: str, layers: Sequence[ComparedLayer]) -> str:
    names = dict.fromkeys(layer.name.replace(",", "\\,") for layer in layers)
    return f"--{option} {shlex.quote(','.join(names))}"
