"""The manual's commands work, its links lead somewhere, and its reference lists all that is public."""

import dataclasses
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import offramp
from offramp.cli import COMMANDS, main
from offramp.frontends import limits
from offramp.options import CompileOptions
from support.tools import require

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Lines that start with these fetch, install or test the project itself, and are left to CI's own set-up.
SET_UP = re.compile(r"^\s*(git|cd offramp|make|pip|python3? -m (pip|venv)|(sudo )?apt(-get)?|source|\.)(\s.*)?$", re.M)


def blocks(page):
    found = re.findall(r"^```(sh|python)\n(.*?)^```$", page.read_text(), re.M | re.S)
    runnable = [(language, SET_UP.sub("", code) if language == "sh" else code) for language, code in found]
    return [(language, code) for language, code in runnable if code.strip()]


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if done.returncode and "qemu" in done.stderr:
        require(shutil.which("qemu-aarch64") and shutil.which("qemu-x86_64"), "QEMU")
    assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run(["offramp", "demo", "--keep", "."], folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, demo_folder, tmp_path):
    """A page's shell and Python blocks are one Python session, so later blocks may use earlier ones' names."""
    if any("import tensorflow" in code for _, code in blocks(page)):
        require(importlib.util.find_spec("tensorflow"), "TensorFlow")
    if any('target="opencl"' in code for _, code in blocks(page)):
        require(importlib.util.find_spec("pyopencl"), "the opencl extra")
    folder = shutil.copytree(demo_folder, tmp_path / "work")
    (folder / "scripts").symlink_to(ROOT / "scripts")
    steps = [
        code if language == "python" else f"__import__('subprocess').run(['bash', '-euxc', {code!r}], check=True)"
        for language, code in blocks(page)
    ]
    (folder / "page.py").write_text("\n".join(steps))
    run([sys.executable, "page.py"], folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?![a-z]+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def section(title):
    return re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", REFERENCE, re.M | re.S)[1]


def first_column(title):
    return {name for cell in re.findall(r"^\| (.*?) \|", section(title), re.M) for name in re.findall(r"`(\w+)", cell)}


def test_the_reference_lists_exactly_the_public_names_and_keywords():
    assert first_column("Python API") == set(offramp.__all__)
    assert all(getattr(offramp, name) for name in [*offramp.__all__, "compat", "te"])
    assert first_column("Keywords of `compile`") == {field.name for field in dataclasses.fields(CompileOptions)}
    assert first_column("Keywords of `Preprocess`") == {field.name for field in dataclasses.fields(offramp.Preprocess)}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_lists_exactly_the_flags_of_a_command(name):
    text = section(f"offramp {name}")
    for group in re.findall(r"\[(\w+ flags)\]", text):
        text += re.search(rf"^\| {group} \|.*", section("Shared flags"), re.M)[0]
    options = [param for param in main.get_command(None, name).params if isinstance(param, click.Option)]
    spellings = [{*option.opts, *option.secondary_opts} for option in options]
    documented = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))
    assert [flags for flags in spellings if not flags & documented] == []
    assert documented - set().union(*spellings) == set()


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "docs" / "compiling.md").read_text()
    sizes = (limits.MAX_FILE_BYTES, limits.MAX_WEIGHT_BYTES, limits.MAX_TENSOR_BYTES)
    stated = [f"| {size / 2**30:.0f} GiB" for size in sizes]
    stated += [f"{limits.MAX_RANK} axes", f"| {limits.MAX_NODES:,} |", f"| {limits.MAX_NESTING} deep"]
    assert [text for text in stated if text not in page] == []
