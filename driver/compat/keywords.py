"""Both generations of TIDLCompiler's keywords, as the options of `offramp.compile`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offramp.compat.notices import check_keywords, warn
from offramp.errors import OfframpError
from offramp.options import CompileOptions
from offramp.quantizer import EFFORTS, Recipe

PLATFORMS = {"J7": "tda4vm", "J721E": "tda4vm", "AM68PA": "tda4vm", "TDA4VM": "tda4vm"}
PLATFORMS |= {"J721S2": "am68a", "AM68A": "am68a", "AM62A": "am62a"}

# Each of our options, with its keyword in SDK 7 and from SDK 8 on.
_RENAMED = {
    "max_subgraphs": ("num_tidl_subgraphs", "max_num_subgraphs"),
    "bits": ("tidl_tensor_bits", "tensor_bits"),
    "deny": ("tidl_denylist", "deny_list"),
}
_SDK_7_DEFAULTS = {"max_subgraphs": 1, "bits": 16}
_TABLES = ("tidl_calibration_options", "advanced_options")
_WIDE_LISTS = ("output_feature_16bit_names_list", "params_16bit_names_list")
# The switches of the calibration, with the steps of the recipe that each one turns on or off.
_SWITCHES = {
    "activation_range": ("trim_ranges",),
    "activation_clipping": ("trim_ranges",),
    "bias_calibration": ("correct_bias", "refit", "compensate_rounding"),
}
_ONE_PASS = "each layer is corrected in one pass"
_BY_PLATFORM = "the platform decides the form of the scales"
_ONE_SWITCH = "weight ranges follow the switch for activation ranges"
_UNUSED = {"tidl_tools_path": "Offramp needs none of the vendor's tools", "data_layout": "the model gives the layout"}
_UNUSED_IN_TABLES = {
    **dict.fromkeys(("iterations", "calibration_iterations"), _ONE_PASS),
    **dict.fromkeys(("weight_range", "weight_clipping"), _ONE_SWITCH),
    **dict.fromkeys(("per_channel_weight", "channel_wise_quantization", "quantization_scale_type"), _BY_PLATFORM),
}


def compile_options(platform: str, version: object, keywords: Mapping[str, Any]) -> CompileOptions:
    """Either generation's keywords work with either version, which only chooses the defaults."""
    if str(platform).upper() not in PLATFORMS:
        raise OfframpError(f"unknown platform {platform!r}; use one of {', '.join(PLATFORMS)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    used = (*(name for names in _RENAMED.values() for name in names), *_TABLES, "accuracy_level", "debug_level")
    check_keywords("TIDLCompiler", given, used, _UNUSED)
    options: dict[str, Any] = dict(_SDK_7_DEFAULTS) if _major(version) < 8 else {}
    for ours, (old, new) in _RENAMED.items():
        if old in given and new in given:
            raise OfframpError(f"{old} and {new} are one option; give only one of them")
        if old in given or new in given:
            options[ours] = given.get(old, given.get(new))
    options["deny"] = _names(options.get("deny", ()))

    tuning = _tuning(given)
    wide = {"widen": [name for key in _WIDE_LISTS for name in _names(tuning.get(key, ()))]}
    if (factor := tuning.get("mixed_precision_factor", -1)) != -1:
        wide["latency_budget"] = factor
    if options.get("bits", 8) == 8:
        options |= wide
    elif any(wide.values()):
        warn(f"mixed precision has no effect: every layer already has {options['bits']} bits")
    return CompileOptions(
        soc=PLATFORMS[platform.upper()],
        policy="coverage",
        effort=_recipe(given.get("accuracy_level"), tuning),
        debug_level=given.get("debug_level"),
        **options,
    )


def _major(version: object) -> int:
    """From (7, 1), "8.0" or 9.1."""
    if found := re.search(r"\d+", str(version)):
        return int(found[0])
    raise OfframpError(f"the SDK's version must be like (7, 1) or '8.0', not {version!r}")


def _names(given: Any) -> Any:
    return [name.strip() for name in given.split(",") if name.strip()] if isinstance(given, str) else given


def _tuning(given: Mapping[str, Any]) -> dict[str, Any]:
    """The two tables of calibration options, as one."""
    merged: dict[str, Any] = {}
    for table in _TABLES:
        if not isinstance(options := given.get(table, {}), Mapping):
            raise OfframpError(f"{table} must be a dict, not {options!r}")
        check_keywords(table, options, (*_SWITCHES, *_WIDE_LISTS, "mixed_precision_factor"), _UNUSED_IN_TABLES)
        merged |= options
    return merged


def _recipe(level: object, tuning: Mapping[str, Any]) -> Recipe:
    """Levels 0 and 1 are fixed recipes. Level 9, or none, leaves the steps to the switches."""
    if level not in (None, 0, 1, 9):
        raise OfframpError(f"accuracy_level must be 0, 1 or 9, not {level!r}")
    recipe = EFFORTS["minmax" if level == 0 else "full"]
    for name in filter(tuning.__contains__, _SWITCHES):
        if tuning[name] not in ("on", "off", 0, 1):
            raise OfframpError(f"{name} must be 'on', 'off', 1 or 0, not {tuning[name]!r}")
        switched = replace(recipe, **dict.fromkeys(_SWITCHES[name], tuning[name] in ("on", 1)))
        if level in (None, 9):
            recipe = switched
        elif switched != recipe:
            warn(f"{name} has no effect: accuracy_level is {level}, and only 9 reads the switches")
    return recipe
