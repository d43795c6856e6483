"""Stands for `tvm.relay`."""

from offramp.compat.relay import build_module, frontend
from offramp.compat.relay.build_module import build, save_param_dict

__all__ = ["build", "build_module", "frontend", "save_param_dict"]
