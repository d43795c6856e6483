"""Which axes of an ONNX tensor an accelerator works along. The writer obeys this, and TI's check applies it."""

from collections.abc import Collection, Sequence

from offramp.targets.soc import Limits


def takes_axes(operator: str, axes: Collection[int], rank: int, limits: Limits) -> bool:
    """`operator` is a name of the SoC's description. The last three axes are C, H and W, and any before them N."""
    if allowed := (limits.axes or {}).get(operator):
        letters = ("N" * rank + "CHW")[-rank:]
        return "".join(letters[axis] for axis in sorted(axes)) in allowed
    if operator in ("concat", "slice", "pad") and limits.whole_batch and 0 in axes:
        return False
    last = {"concat": limits.concat_axes, "pad": 2 if limits.zero_padding else None}.get(operator) or rank
    return all(rank - axis <= last for axis in axes)


def takes_transpose(order: Sequence[int], limits: Limits) -> bool:
    rank = len(order)
    return rank <= (limits.free_transpose_rank or rank) or rank - 1 not in order[:2]
