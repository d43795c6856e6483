"""Outside programs that some tests need."""

import os

import pytest


def require(available, what):
    """Skips, visibly, where `what` is missing. CI installs everything, so there it fails instead."""
    if available:
        return
    if os.environ.get("OFFRAMP_REQUIRE_TOOLS"):
        pytest.fail(f"{what} is needed, and CI may not skip it")
    pytest.skip(f"{what} is not installed")
