"""Every generation of TI's compile options, as the options of `offramp.compile`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import tflite

from offramp.compat.notices import check_keywords, warn
from offramp.errors import OfframpError
from offramp.options import CompileOptions
from offramp.quantizer import EFFORTS, Recipe

# Each of our SoCs, with the other names that TI gives it. The AM62 has no accelerator.
_OTHER_NAMES = {
    "tda4vm": ("J7", "J721E", "AM68PA"),
    "am68a": ("J721S2", "TDA4VL", "TDA4AL", "TDA4VE"),
    "am69a": ("J784S4", "TDA4VH"),
    "am62a": (),
    "am67a": ("J722S", "TDA4AEN"),
}
PLATFORMS = {name: soc for soc, names in _OTHER_NAMES.items() for name in (soc.upper(), *names)} | {"AM62": "cpu"}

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
_DENY_LISTS = ("deny_list:layer_type", "deny_list:layer_name")


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


_DETECTION = "meta_arch_type meta_layers_names_list confidence_threshold nms_type nms_threshold top_k keep_top_k"
_FOR_TIS_TOOLS = "it only concerns the vendor's own compiler and runtime"
_UNUSED = {
    "tidl_tools_path": "Offramp needs none of the vendor's tools",
    "data_layout": "the model gives the layout",
    "allow_list:layer_name": "the vendor's TVM flow has none either; use deny_list",
    **_because("the platform is an argument of its own", "platform version"),
    **_because(_FOR_TIS_TOOLS, "ti_internal_nc_flag priority max_pre_empt_delay core_number"),
    **_because(
        "a detector's last layers are compiled as the model has them",
        " ".join(["model_type", *(f"object_detection:{name}" for name in _DETECTION.split())]),
    ),
}
_UNUSED_IN_TABLES = {
    **_because("each layer is corrected in one pass", "iterations calibration_iterations"),
    **_because("every sample that is given is used", "calibration_frames"),
    **_because("weight ranges follow the switch for activation ranges", "weight_range weight_clipping"),
    **_because(
        "the platform decides the form of the scales",
        "per_channel_weight channel_wise_quantization quantization_scale_type",
    ),
    **_because("a model's own scales are used without being asked for", "prequantized_model"),
    **_because("Offramp calibrates for itself", "quant_params_proto_path enable_tfr_optimization bias_clipping"),
    **_because("a batch norm is folded wherever it can be", "pre_batchnorm_fold optimize_batchnorm_higherdims"),
    **_because("inputs and outputs keep the model's types", "add_data_convert_ops net_inelement_type"),
    **_because("operators of your own come from a plugin", "enable_custom_layers custom_layers_names_list"),
    **_because(
        "one accelerator is simulated",
        "inference_mode num_cores single_core_layers_names_list m_spatial_split_layers_names_list "
        "m_channel_split_layers_names_list",
    ),
    **_because(
        _FOR_TIS_TOOLS,
        "high_resolution_optimization max_num_subgraph_nodes enable_rt_multi_subgraph_support network_name "
        "c7x_firmware_version log_file_name temp_buffer_dir nc_temp_info_dir batch_mode partial_init_during_compile "
        "packetize_mode enable_shape_folding",
    ),
}


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `compile_model`, such as "advanced_options:num_cores", as keywords of `TIDLCompiler`."""
    prefix, keywords = "advanced_options:", dict[str, Any]()
    for name, value in flat.items():
        if str(name).startswith(prefix):
            keywords["advanced_options"] = {**keywords.get("advanced_options", {}), name.removeprefix(prefix): value}
        else:
            keywords[name] = value
    return keywords


def compile_options(platform: str, version: object, keywords: Mapping[str, Any]) -> CompileOptions:
    """Either generation's keywords work with either version, which only chooses the defaults."""
    if str(platform).upper() not in PLATFORMS:
        raise OfframpError(f"unknown platform {platform!r}; use one of {', '.join(PLATFORMS)}")
    given = _given(keywords)
    renamed = (name for names in _RENAMED.values() for name in names)
    used = (*renamed, *_TABLES, *_DENY_LISTS, "accuracy_level", "debug_level", "c7x_codegen")
    check_keywords("TIDLCompiler", given, used, _UNUSED)
    options: dict[str, Any] = dict(_SDK_7_DEFAULTS) if _major(version) < 8 else {}
    for ours, (old, new) in _RENAMED.items():
        if old in given and new in given:
            raise OfframpError(f"{old} and {new} are one option; give only one of them")
        if old in given or new in given:
            options[ours] = given.get(old, given.get(new))
    types, layers = (_names(given.get(key, ())) for key in _DENY_LISTS)
    options["deny"] = [*_names(options.get("deny", ())), *map(_operator_type, types), *layers]

    tuning = _tuning(given)
    if given.get("c7x_codegen") or tuning.get("c7x_codegen"):
        warn("c7x_codegen has no effect: the layers that fall back run on the Arm cores")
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


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """TI's scripts leave an option unset with None or an empty string."""
    return {name: value for name, value in options.items() if value is not None and value != ""}


def _names(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [name.strip() for name in given.split(",") if name.strip()]
    return list(given) if isinstance(given, Iterable) else [given]


def _operator_type(entry: Any) -> Any:
    """TFLite's operators go by their numbers."""
    return tflite.BUILTIN_OPCODE2NAME.get(int(entry), entry) if str(entry).isdecimal() else entry


def _tuning(given: Mapping[str, Any]) -> dict[str, Any]:
    """The two tables of calibration options, as one."""
    merged: dict[str, Any] = {}
    for table in _TABLES:
        if not isinstance(options := given.get(table, {}), Mapping):
            raise OfframpError(f"{table} must be a dict, not {options!r}")
        used = (*_SWITCHES, *_WIDE_LISTS, "mixed_precision_factor", "c7x_codegen")
        check_keywords(table, _given(options), used, _UNUSED_IN_TABLES)
        merged |= _given(options)
    return merged


def _recipe(level: object, tuning: Mapping[str, Any]) -> Recipe:
    """Levels 0, 1 and 2 are fixed recipes. Level 9, or none, leaves the steps to the switches."""
    if level not in (None, 0, 1, 2, 9):
        raise OfframpError(f"accuracy_level must be 0, 1, 2 or 9, not {level!r}")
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
