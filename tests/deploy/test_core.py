"""The runtime's core and a compiled model, built with no operating system and no C library."""

import platform
import re
import shutil
import subprocess

import numpy as np

from offramp.deploy.formats.description import describe
from offramp.deploy.formats.table import generate_table
from offramp.deploy.layout import lay_out
from offramp.deploy.runtime import RUNTIME_FOLDER, runtime_source
from offramp.ir import Function, Module, TensorType, parameter
from offramp.ir import builder as b
from offramp.targets.cpu.codegen import generate
from offramp.targets.cpu.target import find_target
from offramp.targets.toolchain import build_archive, build_executable, write_sources
from support.tools import require

FIRMWARE = """
#include <stdio.h>
#include "core/executor.h"

int ofr_fail(const char *format, ...) { return -1; }

static _Alignas(OFR_ALIGNMENT) uint8_t weights[] = {%s}, memory[5][1024];

int main(void) {
    struct ofr_instance instance = {&ofr_table, weights, {memory[0], memory[1]}};
    struct ofr_executor executor = {{.parallel = ofr_run_serially, .workspace = memory[2]}, memory[3]};
    int32_t index, picked;
    const struct ofr_request request = {ofr_table.entries, (void *[]){&index, &picked}, memory[4]};
    ofr_reset_instance(&instance);
    for (int run = 0; run < 4; run++) {
        index = (int[]){0, 1, 7, 2}[run];
        if (ofr_run_request(&instance, &request, &executor)) puts("failed");
        else printf("%%d\\n", picked);
    }
    puts(offramp_output((offramp_model *)&instance, 0)->name);
}
"""


def build_core(folder, triple, cpu):
    """The model triples its state, and returns one element of it."""
    index, state = parameter(TensorType((), "int32"), "index"), parameter(TensorType((3,), "int32"))
    main = Function("main", [index, state], [b.gather(state, index), state * 3])
    program = generate(Module(main, ("index",), ("picked",), (np.int32([1, 2, 5]),)), find_target("portable"))
    layout = lay_out(program)
    table = generate_table(program, layout, describe(program, layout), "stamp")
    paths = [source.path for source in write_sources({**program.sources, "table.c": table}, folder)]
    sources = map(runtime_source, [*paths, *(RUNTIME_FOLDER / "core").glob("*.c")])
    build_archive(list(sources), triple, cpu, folder / "libcore.a")
    return program


def test_the_core_asks_nothing_of_a_system(tmp_path):
    require(shutil.which("nm"), "nm")
    build_core(tmp_path, "thumb-freestanding-eabihf", "cortex_m4+vfp4d16sp")
    symbols = re.findall(r" (\w) (\w+)$", subprocess.check_output(["nm", tmp_path / "libcore.a"], text=True), re.M)
    defined = {name for kind, name in symbols if kind != "U"}
    needed = {name for _, name in symbols if not re.match("(__aeabi_)?mem|__aeabi_unwind", name)} - defined
    assert {"ofr_run_request", "offramp_detections"} <= defined and needed == {"ofr_fail"}
    assert [name for kind, name in symbols if kind in "bBdDC"] == []  # it has no memory of its own


def test_the_core_runs_in_the_callers_memory(tmp_path):
    program = build_core(tmp_path, f"{platform.machine()}-freestanding-none", "baseline")
    (tmp_path / "main.c").write_text(FIRMWARE % ",".join(map(str, program.weights)))
    link = [str(tmp_path / "libcore.a")]
    build_executable([runtime_source(tmp_path / "main.c")], find_target("portable"), tmp_path / "firmware", link)
    assert subprocess.check_output([tmp_path / "firmware"], text=True).split() == ["1", "6", "failed", "45", "picked"]
