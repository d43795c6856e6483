"""Compiles and links C for any target with the Clang and LLD inside the `ziglang` wheel."""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from offramp.errors import OfframpError
from offramp.targets.cpu.headers import INCLUDE_FOLDERS
from offramp.targets.cpu.target import Target

_PACKAGE = Path(__file__).resolve().parents[2]

# What results depend on, whichever compiler is used. Kernels ask for a fused multiply-add where they want one.
LANGUAGE_FLAGS = ("-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
_CODE_FLAGS = (
    "-O2",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-sanitize=undefined",
    "-fno-stack-protector",
    "-fomit-frame-pointer",
    "-ffunction-sections",
    "-fdata-sections",
)
_SHOWN_LINES = 30
_LINK_COMMANDS = ("ld.lld -", "ar rcs ")
_FULL_DISK = re.compile("No space left|NoSpaceLeft|Disk quota exceeded|DiskQuota")
_LITTLE_SPACE = 1 << 20  # bytes


@dataclass(frozen=True)
class Source:
    """A C or assembly file. `baseline` code runs on any CPU of the target's architecture."""

    path: Path
    flags: tuple[str, ...] = ()
    baseline: bool = False


def write_sources(texts: Mapping[str, str], folder: Path) -> list[Source]:
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [Source(folder / name) for name in texts]


def build_library(sources: Sequence[Source], target: Target, output: Path, link_flags: Sequence[str] = ()) -> None:
    """A stripped shared library that exports only what its sources mark as visible."""
    _build(sources, target, output, ["-shared", "-Wl,-z,defs", *link_flags])


def build_executable(sources: Sequence[Source], target: Target, output: Path, link_flags: Sequence[str] = ()) -> None:
    _build(sources, target, output, link_flags)


def _build(sources: Sequence[Source], target: Target, output: Path, link_flags: Sequence[str]) -> None:
    if platform.system() != "Linux":
        raise OfframpError(
            f"building native code needs Linux, and this is {platform.system() or 'another system'}; use a Linux "
            "container or WSL. `offramp check` and `offramp export` work here."
        )
    with tempfile.TemporaryDirectory(prefix="offramp-") as name:
        folder = Path(name)
        objects = [folder / f"{index}.o" for index in range(len(sources))]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(functools.partial(_compile, target), sources, objects))
        # Linking for the baseline keeps newer instructions out of the support routines that zig adds.
        arguments = [*_machine_flags(target, baseline=True), "-O2", "-s", "-Wl,--gc-sections", *map(str, objects)]
        linked, purpose = folder / output.name, f"link {output.name}"
        arguments += [*link_flags, "-lm", "-lpthread", "-ldl", "-o", str(linked)]
        said = _run_zig(["cc", *arguments], folder, folder, purpose, shows_link=bool(target.linker_flags))
        if target.linker_flags:
            paths = [str(linked), str(folder), str(_lasting_cache()), *",".join(link_flags).split(",")]
            _run_zig([*_linker_command(said, paths), *target.linker_flags], folder, folder, purpose)
        output.unlink(missing_ok=True)  # a process may have the old file mapped
        shutil.copy(linked, output)


def _linker_command(said: str, paths: Sequence[str]) -> list[str]:
    """The last command that zig printed, which it does not quote: only `paths` can hold spaces.

    Running it again is the only way to give LLD a flag that zig does not know.
    """
    command = said[said.rindex("ld.lld ") :].partition("\n")[0]
    whole = "|".join(map(re.escape, sorted(filter(None, paths), key=len, reverse=True)))
    return re.findall(rf"(?:{whole}|\S)+", command)


def _compile(target: Target, source: Source, output: Path) -> None:
    path = source.path.resolve()
    includes = [f"-I{folder}" for folder in INCLUDE_FOLDERS]
    arguments = [*_machine_flags(target, source.baseline), *LANGUAGE_FLAGS, *_CODE_FLAGS, *includes]
    arguments += [*(() if source.baseline else target.defines), *source.flags]
    # Only our own files are worth keeping. Zig's cache is never trimmed, and it does not see what `.incbin` reads.
    ours = path.is_relative_to(_PACKAGE) and any((folder / "__init__.py").exists() for folder in path.parents[:3])
    cache = _lasting_cache() if ours else output.parent
    _run_zig(["cc", *arguments, "-c", str(path), "-o", str(output)], path.parent, cache, f"compile {path.name}")


def _machine_flags(target: Target, baseline: bool) -> list[str]:
    return ["-target", target.triple, f"-mcpu={target.architecture.baseline if baseline else target.cpu}"]


@functools.cache
def _zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise OfframpError("the C compiler is missing; install it with `pip install ziglang`")
    return Path(spec.origin).with_name("zig")


def _lasting_cache() -> Path:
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


def _run_zig(arguments: Sequence[str], folder: Path, cache: Path, purpose: str, shows_link: bool = False) -> str:
    """Returns what zig said."""
    # The host's search paths must not leak into a cross build.
    ignored = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    environment |= {"ZIG_GLOBAL_CACHE_DIR": str(_lasting_cache()), "ZIG_LOCAL_CACHE_DIR": str(cache)}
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
    fullest = min((cache, _lasting_cache(), Path(tempfile.gettempdir())), key=lambda at: shutil.disk_usage(at).free)
    if _FULL_DISK.search(said) or shutil.disk_usage(fullest).free < _LITTLE_SPACE:
        raise OfframpError(
            f"the C compiler could not {purpose}: no space is left on the disk that holds {fullest}; "
            "free some, or set TMPDIR and ZIG_GLOBAL_CACHE_DIR to folders on another disk"
        )
    lines = [line for line in done.stderr.decode(errors="replace").splitlines() if not line.startswith(_LINK_COMMANDS)]
    shown = "\n".join(lines[:_SHOWN_LINES])
    raise OfframpError(f"the C compiler could not {purpose} (exit status {done.returncode}):\n{shown}")
