"""Rebuilds the partition that a saved calibration was made for, whatever has changed since."""

from collections.abc import Callable
from dataclasses import replace

from offramp.partitioner import Partition
from offramp.quantizer import Calibration
from offramp.quantizer.build import network_for
from offramp.quantizer.stored.matching import require_same_model, require_same_settings, uncalibrated_layers
from offramp.targets.soc import Soc

_NO_RANGE = "the saved calibration has no entries that fit it; calibrate again to offload it"


def partition_for(
    saved: Calibration, soc: Soc, policy: str, bits: int, partition: Callable[..., Partition]
) -> Partition:
    """Offloads the layers that the entries of `saved` fit.

    `partition` is the partitioner, bound to the model and to the user's other options.
    """
    require_same_settings(saved, soc, bits)
    soc = replace(soc, numerics=saved.numerics)
    asked = partition(soc, policy=policy, keep_float=saved.float_layers)
    require_same_model(saved, asked.module.digests)
    if network_for(asked.module, saved).fingerprint == saved.fingerprint:
        return asked
    on_cpu = dict(saved.float_layers)
    while True:
        parts = partition(soc, policy="coverage", keep_float=on_cpu)
        lacking = uncalibrated_layers(saved, network_for(parts.module, saved)) - on_cpu.keys()
        if not lacking:
            break
        on_cpu |= dict.fromkeys(sorted(lacking), _NO_RANGE)
    if not parts.subgraph_of and not saved.source:  # nothing shows that it is this model's, so it will be refused
        return asked
    notices = parts.notices
    if parts.subgraph_of.keys() != asked.subgraph_of.keys():
        notices += ("the saved calibration decides what is offloaded; calibrating again would offload other layers",)
    return replace(parts, policy=policy, notices=notices)
