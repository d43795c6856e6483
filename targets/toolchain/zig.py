"""Runs the Clang and LLD inside the `ziglang` wheel, and turns their failures into our errors."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from offramp.errors import OfframpError

_SHOWN_LINES = 30
_LINK_COMMANDS = ("ld.lld -", "ar rcs ")
_FULL_DISK = re.compile("No space left|NoSpaceLeft|Disk quota exceeded|DiskQuota")
_LITTLE_SPACE = 1 << 20  # bytes


@functools.cache
def _zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise OfframpError("the C compiler is missing; install it with `pip install ziglang`")
    return Path(spec.origin).with_name("zig")


def lasting_cache() -> Path:
    """Zig's usual cache, or a private folder among the temporary files where that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or Path(home, "zig")).absolute()
    for folder in (usual, Path(tempfile.gettempdir(), f"offramp-zig-{os.getuid()}")):
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(folder, os.W_OK) and (folder == usual or folder.stat().st_uid == os.getuid()):
            return folder
    raise OfframpError(f"the C compiler cannot write its cache in {usual}; set ZIG_GLOBAL_CACHE_DIR to another folder")


def run_zig(arguments: Sequence[str], folder: Path, cache: Path, purpose: str, shows_link: bool = False) -> str:
    """Returns what zig said."""
    # The host's search paths must not leak into a cross build.
    ignored = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    environment |= {"ZIG_GLOBAL_CACHE_DIR": str(lasting_cache()), "ZIG_LOCAL_CACHE_DIR": str(cache)}
    if shows_link:
        environment["ZIG_VERBOSE_LINK"] = "1"
    try:
        done = subprocess.run(
            [_zig(), *arguments], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise OfframpError(f"the C compiler did not start ({error}); reinstall the `ziglang` package") from None
    said = os.fsdecode(done.stderr)
    if not done.returncode:
        return said
    # LLD maps its output into memory, so on a full disk it can die without a word.
    fullest = min((cache, lasting_cache(), Path(tempfile.gettempdir())), key=lambda at: shutil.disk_usage(at).free)
    if _FULL_DISK.search(said) or shutil.disk_usage(fullest).free < _LITTLE_SPACE:
        raise OfframpError(
            f"the C compiler could not {purpose}: no space is left on the disk that holds {fullest}; "
            "free some, or set TMPDIR and ZIG_GLOBAL_CACHE_DIR to folders on another disk"
        )
    lines = [line for line in done.stderr.decode(errors="replace").splitlines() if not line.startswith(_LINK_COMMANDS)]
    shown = "\n".join(lines[:_SHOWN_LINES])
    raise OfframpError(f"the C compiler could not {purpose} (exit status {done.returncode}):\n{shown}")
