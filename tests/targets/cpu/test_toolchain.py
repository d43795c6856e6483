import ctypes
import subprocess

import pytest

from offramp.errors import OfframpError
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_executable, build_library, write_sources

HOST = find_target("host")


def test_a_library_builds_under_an_awkward_path_and_hides_its_internals(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    shown = 'int hidden(void); __attribute__((visibility("default"))) int shown(void) { return hidden() + 1; }'
    sources = write_sources({"a.c": shown, "b é.c": "int hidden(void) { return 41; }"}, folder)
    build_library(sources, HOST, folder / "lib.so")
    library = ctypes.CDLL(str(folder / "lib.so"))
    assert library.shown() == 42
    assert not hasattr(library, "hidden")


def test_a_changed_incbin_file_is_never_served_from_a_cache(tmp_path):
    text = r'__asm__(".section .rodata\nbyte: .incbin \"data\"\n.text"); extern const char byte[];'
    sources = write_sources({"main.c": text + "int main(void) { return byte[0]; }"}, tmp_path)
    for status in (3, 4):
        (tmp_path / "data").write_bytes(bytes([status]))
        build_executable(sources, HOST, tmp_path / "program")
        assert subprocess.run([tmp_path / "program"]).returncode == status


@pytest.mark.parametrize(
    ("text", "said"),
    [("int broken(", r"compile a\.c"), ('int no(); __attribute__((visibility("default"))) int f() { no(); }', "link")],
)
def test_a_failure_is_our_error(tmp_path, text, said):
    with pytest.raises(OfframpError, match=said):
        build_library(write_sources({"a.c": text}, tmp_path), HOST, tmp_path / "lib.so")
