"""How `host` is chosen, and what the toolchain owes particular cores and systems."""

import platform
import shutil
import struct
import subprocess

import pytest

from offramp.errors import OfframpError
from offramp.targets import toolchain
from offramp.targets.cpu import target as targets
from offramp.targets.cpu.target import TARGETS, find_target

NOP, BRANCH = 0xD503201F, 0b000101


@pytest.mark.parametrize(
    ("machine", "lines", "wanted"),
    [
        ("aarch64", {"Features": ["fp asimd"], "CPU part": ["0xd03"] * 4}, "cortex-a53"),
        ("aarch64", {"Features": ["fp asimd"], "CPU part": ["0xd03", "0xd08"]}, "aarch64"),
        ("aarch64", {"Features": ["fp asimd asimddp"], "CPU part": ["0xd0b"]}, "cortex-a76"),
        ("aarch64", {"Features": ["fp asimd asimddp"], "CPU part": ["0xd05", "0xd0b"]}, "aarch64-dotprod"),
        ("aarch64", {"Features": ["fp asimd asimddp i8mm"], "CPU part": ["0xd40"]}, "aarch64-i8mm"),
        ("armv7l", {"Features": ["half neon vfpv4"], "CPU part": ["0xc07"]}, "armv7"),
        ("armv7l", {"Features": ["half neon vfpv3"], "CPU part": ["0xc09"]}, "portable"),
        ("riscv64", {"isa": ["rv64imafdcv_zicsr"]}, "riscv64"),
        ("riscv64", {"isa": ["rv64imafdc_zicsr_svpbmt"]}, "portable"),
        ("arm64", {}, "portable"),
    ],
)
def test_host_is_the_best_target_that_every_core_runs(monkeypatch, machine, lines, wanted):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(targets, "_cpu_info", lambda *keys: [line for key in keys for line in lines.get(key, ())])
    assert find_target("host").name == wanted


@pytest.mark.parametrize(("granted", "wanted"), [(True, "x86-64-amx"), (False, "x86-64-vnni")])
def test_host_has_amx_only_if_linux_grants_its_registers(monkeypatch, granted, wanted):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(targets, "host_features", lambda: frozenset(TARGETS["x86-64-amx"].features))
    monkeypatch.setattr(targets, "_may_use_amx", lambda: granted)
    assert find_target("host").name == wanted


def words_after(marker, source, folder, name="cortex-a53"):
    """The instructions of an AArch64 library that follow a marking one."""
    folder.mkdir()
    toolchain.build_library(toolchain.write_sources({"a.c": source}, folder), TARGETS[name], folder / "my lib.so")
    library = (folder / "my lib.so").read_bytes()
    return struct.unpack_from("<6I", library, library.index(struct.pack("<I", marker)) + 4)


def test_the_linker_breaks_up_the_sequence_of_erratum_843419(tmp_path):
    code = r"b 1f\n.balign 4096\n.space 4084\n1: brk 0x777\nadrp x0, far\nldr x1, [x1]\nldr x0, [x0, :lo12:far]"
    source = f'long far; __attribute__((visibility("default"))) void f(void) {{ __asm__("{code}" :: "m"(far)); }}'
    assert words_after(0xD420EEE0, source, tmp_path / "my folder")[2] >> 26 == BRANCH


@pytest.mark.parametrize("name", ["aarch64", "cortex-a53", "cortex-a72"])
def test_the_compiler_breaks_up_the_sequence_of_erratum_835769(tmp_path, name):
    source = """__attribute__((visibility("default"))) long f(long a, long b, long c, long *p) {
        __asm__ volatile("brk 0x777" : "+r"(a), "+r"(c), "+r"(p));
        *p = c;
        return a * b + c;
    }"""
    words = words_after(0xD420EEE0, source, tmp_path / "folder", name)
    multiply = next(at for at, word in enumerate(words) if word >> 21 == 0b10011011000)
    assert words[multiply - 1] == NOP


def test_another_system_is_told_what_building_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(OfframpError, match="needs Linux"):
        toolchain.build_library([], find_target("portable"), tmp_path / "lib.so")


def test_a_linker_that_dies_on_a_full_disk_is_explained(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -7, b"", b""))
    with pytest.raises(OfframpError, match="no space is left"):
        toolchain.build_library([], find_target("portable"), tmp_path / "lib.so")
