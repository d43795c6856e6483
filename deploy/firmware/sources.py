"""The text of a library: one C file that needs no other of ours, its header, and a CMake file."""

import re
from collections.abc import Iterator
from pathlib import Path

from offramp.deploy.firmware.layout import FirmwareLayout
from offramp.deploy.formats.description import Json
from offramp.deploy.formats.table import c_array, c_string, c_struct, default_words, initial_offset_text
from offramp.deploy.loader.bundle import Port
from offramp.deploy.runtime import RUNTIME_FOLDER
from offramp.ir.ops.elementwise import FLOAT_FUNCTIONS
from offramp.targets.cpu.cortex_m.streams import HEADERS
from offramp.targets.toolchain import INCLUDE_FOLDERS, LANGUAGE_FLAGS

FOLDER = Path(__file__).resolve().parent
_SEARCHED = (FOLDER, HEADERS, RUNTIME_FOLDER, *INCLUDE_FOLDERS)
_PORTABLE = '#include "isa/portable.h"'
CLANG_FLAGS = ("-fno-vectorize", "-fno-slp-vectorize")  # prelude.h says why
_SCALAR_LOOPS = ('#include "expression.h"', "#undef OFR_VECTORIZE", "#define OFR_VECTORIZE")
_IN_FLOAT = ("rint", "floor", "ceil", "sqrt")
_MATHEMATICS = dict.fromkeys((*_IN_FLOAT, *FLOAT_FUNCTIONS, "tanh", "erf", "fmod", "pow", "atan2"))
_WORDS_IN_A_LINE = 12


def _joined(text: str, folder: Path, seen: set[Path]) -> str:
    """With our own files in place of their `#include`s. A header comes once, and an `.inc` each time."""

    def included(match: re.Match[str]) -> str:
        path = next(found for home in (folder, *_SEARCHED) if (found := (home / match[1]).resolve()).is_file())
        if path in seen and path.suffix != ".inc":
            return ""
        seen.add(path)
        return _joined(path.read_text(encoding="utf-8").replace("#include OFR_ISA", _PORTABLE), path.parent, seen)

    return re.sub(r'^#include "(.+)"\n', included, text, flags=re.MULTILINE)


def _own_functions() -> Iterator[str]:
    """Sends the kernels' calls of the C library to `functions.h`. The FPU has a float's root."""
    for name in _MATHEMATICS:
        yield f"#define __builtin_{name} ofr_math_{name}"
        yield f"#define __builtin_{name}f(...) (float)ofr_math_{name}(__VA_ARGS__)" * (name not in _IN_FLOAT)
    yield from (f"#define __builtin_{name}f ofr_math_{name}f" for name in _IN_FLOAT if name != "sqrt")


def _weights(data: bytes) -> str:
    """As words, since compilers limit the length of a string."""
    words = [hex(word) for word in memoryview(data + bytes(4 - len(data) % 4)).cast("I")]
    lines = (",".join(words[at : at + _WORDS_IN_A_LINE]) for at in range(0, len(words), _WORDS_IN_A_LINE))
    return "static const uint32_t ofr_weights[] __attribute__((aligned(16))) = {\n" + ",\n".join(lines) + "};"


def _tables(layout: FirmwareLayout, description: Json) -> Iterator[str]:
    program, entry, offsets = layout.firmware.program, layout.entry, layout.firmware.arena.offsets
    states = [
        c_struct(bytes=state.nbytes, offset=offset, initial_offset=initial_offset_text(state.initial_offset))
        for state, offset in zip(program.states, layout.common.state_offsets, strict=True)
    ]
    whole = c_struct(
        state_count=len(states), states=c_array("struct ofr_state", states), state_bytes=layout.common.state_bytes
    )
    yield f"static const struct ofr_program ofr_firmware = {whole};"

    yield "static const struct ofr_placed_step ofr_steps[] = {"
    for number, routine in enumerate(entry.routines):
        places = map(layout.place, (*routine.inputs, *routine.outputs))
        node = c_struct(
            routine=routine.symbol,
            input_count=len(routine.inputs),
            output_count=len(routine.outputs),
            operands=c_array("struct ofr_operand", (f"{{OFR_{place.upper()}, {at}}}" for place, at in places)),
            weights_offset=routine.weights_offset,
            scratch_bytes=routine.scratch_bytes,
        )
        yield f"    {{{node}, {offsets[number]}}},"
    yield "};"

    values = (*entry.module.inputs.values(), *entry.results)
    yield "static const struct ofr_placed_port ofr_ports[] = {"
    for value, port in zip(values, map(Port.from_json, description["inputs"] + description["outputs"]), strict=False):
        yield f"    {{{offsets[value]}, {port.nbytes}, {default_words(port)}}},"
    yield "};"


def source_file(name: str, layout: FirmwareLayout, description: Json) -> str:
    program = layout.firmware.program
    defines = dict(flag.removeprefix("-D").split("=", 1) for flag in program.target.defines) | {
        "OFR_NAME": c_string(name),
        "OFR_INPUTS": len(description["inputs"]),
        "OFR_OUTPUTS": len(description["outputs"]),
        "OFR_STEPS": len(layout.entry.routines),
        "OFR_STATE_AT": layout.firmware.arena.size,
    }
    lines = [*(f"#define {macro} {value}" for macro, value in defines.items()), '#include "prelude.h"']
    lines += [
        '#include "functions.h"',
        *_own_functions(),
        *_SCALAR_LOOPS,
        *program.sources.values(),
        _weights(program.weights),
    ]
    lines += [*_tables(layout, description), '#include "library.c"', ""]
    title = f"/* Generated by Offramp for the {program.target.name}. Compile it as GNU C11.\n"
    title += f" * Clang also needs {' '.join(CLANG_FLAGS)}. */"
    return f"{title}\n" + _joined("\n".join(lines), FOLDER, set())


def _port_lines(prefix: str, side: str, description: Json) -> Iterator[str]:
    ports = list(map(Port.from_json, description[f"{side}s"]))
    numbers = {port.name: number for number, port in enumerate(ports)}
    yield f"#define {prefix}_{side.upper()}S {len(ports)}"
    for number, port in enumerate(ports):
        macro = f"#define {prefix}_{side.upper()}_{number}"
        optional = ", optional: reset writes its default, and a run leaves it alone" * (port.default is not None)
        yield f"\n// {c_string(port.name)}: {port.dtype.name}{list(port.shape)}{optional}"
        yield f"{macro}_BYTES {port.nbytes}"
        if port.scale is not None:
            yield f"{macro}_SCALE {port.scale:.9e}f /* real = (code - zero point) * scale */"
            yield f"{macro}_ZERO_POINT ({port.zero_point})"
        if port.length:
            meaning = f"the output whose int32 says how much of axis {port.length.axis} is valid"
            yield f"{macro}_LENGTH {numbers[port.length.output]} /* {meaning} */"
    roles = dict(description.get("task", {}).get(f"{side}s", {}))
    if side == "output" and "overflow" in description:
        roles["overflow"] = description["overflow"]
    yield "\n".join(
        ["", *(f"#define {prefix}_{side.upper()}_{role.upper()} {numbers[p]}" for role, p in roles.items())]
    )


def header_file(name: str, layout: FirmwareLayout, description: Json) -> str:
    prefix = name.upper()
    ports = [*_port_lines(prefix, "input", description), *_port_lines(prefix, "output", description)]
    if labels := description.get("labels"):
        ports += [f"#define {prefix}_LABELS {{{', '.join(map(c_string, labels))}}}", ""]
    return (
        (FOLDER / "header.txt")
        .read_text(encoding="utf-8")
        .format(
            name=name,
            NAME=prefix,
            target=layout.firmware.program.target.name,
            ram=layout.ram_bytes,
            steps=len(layout.entry.routines),
            ports="\n".join(ports),
        )
    )


def cmake_file(name: str) -> str:
    template = (FOLDER / "cmake.txt").read_text(encoding="utf-8")
    return template.format(name=name, flags=" ".join(LANGUAGE_FLAGS), clang_flags=" ".join(CLANG_FLAGS))
