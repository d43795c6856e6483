"""What a caller may ask of the quantizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from offramp.errors import OfframpError
from offramp.quantizer.stored.calibration import Calibration
from offramp.targets.soc import Numerics


@dataclass(frozen=True)
class Recipe:
    """The switches of `pipeline.STEPS`. By default, ranges are min/max and weights round to the nearest code."""

    float_tails: bool = True
    gate_activations: bool = False
    widen_small: bool = False
    bound_flat_tails: bool = True
    recover_pixels: bool = False
    balance_outputs: bool = False
    equalize: bool = False
    widen_by_error: bool = False
    rescue_outliers: bool = False
    steady_state: bool = False
    trim_ranges: bool = False
    fill_powers_of_two: bool = False
    correct_bias: bool = False
    refit: bool = False
    compensate_rounding: bool = False

    @property
    def fits_layers(self) -> bool:
        return self.correct_bias or self.refit or self.compensate_rounding


_BALANCED = Recipe(
    gate_activations=True,
    recover_pixels=True,
    equalize=True,
    widen_by_error=True,
    rescue_outliers=True,
    steady_state=True,
    fill_powers_of_two=True,
    correct_bias=True,
)
EFFORTS = {
    "minmax": Recipe(),
    "balanced": _BALANCED,
    "full": replace(_BALANCED, trim_ranges=True, refit=True, compensate_rounding=True),
}


@dataclass(frozen=True)
class QuantizeOptions:
    """`widen` names layers to keep at 16 bits. With a saved `calibration`, no samples are read."""

    bits: int = 8
    effort: str | Recipe = "full"
    latency_budget: float | None = None
    widen: Sequence[str] = ()
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.effort, Recipe) and self.effort not in list(EFFORTS):
            raise OfframpError(f"effort must be one of {', '.join(EFFORTS)}, not {self.effort!r}")
        budget = self.latency_budget
        if budget is not None and not (isinstance(budget, int | float) and 1 <= budget < math.inf):
            raise OfframpError(f"latency_budget is a multiple of the 8-bit time, such as 1.3, not {budget!r}")
        if budget is not None or self.widen:
            if self.bits != 8:
                raise OfframpError(
                    f"only an 8-bit model has layers to widen, and bits is {self.bits}; drop one of them"
                )
            if self.calibration:
                raise OfframpError(
                    "a saved calibration already fixes which layers are 16-bit; "
                    "calibrate from samples to choose again, or edit its `bits` entries"
                )

    def recipe_for(self, numerics: Numerics) -> Recipe:
        """The effort's switches, and those that a latency budget or the SoC turns on."""
        recipe = self.effort if isinstance(self.effort, Recipe) else EFFORTS[self.effort]
        if self.latency_budget is not None:
            return replace(recipe, widen_small=True, balance_outputs=True, widen_by_error=True)
        return replace(recipe, widen_small=True) if numerics.widens_small_tensors else recipe

    @property
    def cheaper_efforts(self) -> list[str]:
        """The efforts that the result must be no worse than, dearest first. A `Recipe` is followed as it stands."""
        return [] if isinstance(self.effort, Recipe) else list(EFFORTS)[: list(EFFORTS).index(self.effort)][::-1]
