import math
import random
from dataclasses import replace

import numpy as np
import pytest

from offramp import ir
from offramp.errors import GraphError
from offramp.ir import builder as b
from offramp.ir import control
from offramp.ir.passes import simplify
from offramp.ir.text import format_module, is_module_text, parse_module
from offramp.ir.types import DTYPES
from offramp.targets.layers.lowering import simulate
from support.graphs import module_of, numbers, tensor
from support.random_graphs import random_module

HAND_WRITTEN = """\
offramp-ir 1
// Twice the input, clipped.
function @main(%x: float32[2, 3]) {
  %two: float32[] = [2]
  %y: float32[2, 3] = mul(%x, %two, activation=Activation(kind="clip", beta=5)) from "Mul" "double"
  return %y
}
module @main
input "x"
output "y"
"""


def structure(function):
    """Everything about a function, as plain data that compares by value."""
    numbers = {}

    def value(v):
        return numbers.setdefault(v, len(numbers)), v.type, v.label, v.is_constant and v.data.tobytes()

    def node(n):
        attrs = {name: structure(a) if isinstance(a, ir.Function) else a for name, a in n.attrs.items()}
        return n.op, [*map(value, n.inputs)], attrs, [*map(value, n.outputs)], n.origins

    return function.name, [*map(value, function.params)], [*map(node, function.nodes)], [*map(value, function.results)]


def assert_round_trip(module):
    parsed = parse_module(format_module(module, constants=True))
    assert structure(parsed.main) == structure(module.main)
    assert (parsed.input_names, parsed.output_names) == (module.input_names, module.output_names)
    assert [(a.dtype, a.tolist()) for a in parsed.state] == [(a.dtype, a.tolist()) for a in module.state]


@pytest.mark.parametrize("seed", range(20))
def test_random_modules_parse_back(seed):
    module = random_module(seed, quantized=seed % 2)
    assert_round_trip(module)
    assert_round_trip(simplify(module))


def test_control_flow_and_state_parse_back():
    x, memory = tensor(12), tensor(12)

    def body(count, y):
        return [count + 1, *control.cond(count < 1, lambda: [y + x], lambda: [y * numbers(12)])]

    _, y = control.while_loop(lambda count, _: count < 3, body, [ir.constant(0), memory])
    assert_round_trip(ir.Module(ir.Function("a model", [x, memory], [y, y]), ("x",), ("y",), (numbers(12).array,)))


def test_defaults_and_valid_lengths_parse_back():
    x, count = tensor(12), ir.constant([3], "int32")
    interface = {"defaults": {"x": numbers(12).array}, "lengths": {"y": ir.ValidLength(0, "n")}, "overflow": "cut"}
    module = ir.Module(ir.Function("main", [x], [-x, count, count]), ("x",), ("y", "n", "cut"), **interface)
    parsed = parse_module(format_module(module))
    np.testing.assert_equal({name: getattr(parsed, name) for name in interface}, interface)
    assert parsed.visible_outputs == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("copies", [1, 5])
def test_every_dtype_keeps_its_extremes(dtype, copies):
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        elements = [info.max, info.smallest_subnormal, -0.0, 0.1, -math.inf, math.nan]
    else:
        elements = [True, False] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    assert_round_trip(module_of([], ir.constant(elements * copies, dtype), ir.constant(np.zeros((0, 2), dtype))))


def test_any_name_survives():
    names = ['a "b" // c', "7", "t7", "", "x", "x", "x.1", "\u540d\u524d\n\u2028", "#0", "%y", "n" * 300, "..."]
    x = y = tensor(2)
    for name in names:
        with ir.originating_from(ir.Origin(name, name), ir.Origin("other", "Neg")):
            y = ir.set_label(-y, name)
    assert_round_trip(ir.Module(ir.Function("main", [x], [y]), (names[0],), (names[7],)))


def test_hand_written_text():
    module = parse_module(HAND_WRITTEN.replace("\n", "\r\n"))
    (y,) = ir.evaluate_module(module, {"x": np.arange(-1, 5, dtype=np.float32).reshape(2, 3)})
    assert y.tolist() == [[0, 0, 2], [4, 5, 5]]
    assert module.main.nodes[0].origins == (ir.Origin("double", "Mul"),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ir 1", "ir 4", "line 1: .*format 4.*upgrade"),
        ('input "x"', 'input "x" default int8[] = [1]', "line 10: the default of 'x' does not fit"),
        ('output "y"', 'output "y" axis 0 length "y"', "line 10: valid lengths .* must be the last outputs"),
        ("[2]", "[2, 3]", "line 4: .*1 elements, but 2"),
        ("[2]", "#0", "line 4: the data #0 is missing"),
        ("float32[] = [2]", "int8[] = [2.5]", "line 4: .*not all of int8"),
        ("float32[] = [2]", "int8[] = [300]", "line 4: "),
        ("%two: f", "%x: f", "line 4: %x is defined twice"),
        ("mul(", "mult(", "line 5: unknown operator 'mult'"),
        ("%two,", "%three,", "line 5: %three is not defined"),
        ("%y: float32[2, 3]", "%y: float32[3, 2]", r"line 5: %y is declared float32\[3, 2\], but is float32\[2, 3\]"),
        ("activation=", "after=", "line 5: mul has no attribute 'after'"),
        ("beta=5", 'beta="5"', "line 5: '5' is not a valid beta"),
        ("return %y", "return %y %x", "line 6: expected the end of the line"),
        ('input "x"', "", "line 10: the inputs and the state do not match"),
    ],
)
def test_errors_name_their_line(old, new, message):
    with pytest.raises(GraphError, match=message):
        parse_module(HAND_WRITTEN.replace(old, new))


def test_a_listing_without_constants_says_why_it_cannot_be_read():
    x = tensor(2, 40)
    listing = format_module(module_of(x, b.dense(x, numbers(40, 40))), constants=False)
    assert len(listing) < 400
    with pytest.raises(GraphError, match=r"line 4: .*for reading only"):
        parse_module(listing)


def test_damaged_text_is_refused_or_still_a_valid_module():
    text, rng, refused = format_module(simplify(random_module(1, 6, quantized=True))), random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(text.index("\n#0"))
        try:
            ir.verify(parse_module(text[:at] + rng.choice(["", *'(),"=-.0%\n']) + text[at + rng.choice([1, 2, 9]) :]))
        except GraphError as error:
            assert str(error).startswith("line ")
            refused += 1
    assert refused > 150


def test_files_are_recognised_by_content(tmp_path):
    (tmp_path / "text").write_text("\ufeff" + HAND_WRITTEN, "utf-8")
    (tmp_path / "binary").write_bytes(b"\x08\x07\xff")
    assert [is_module_text(tmp_path / name) for name in ("text", "binary", "absent", ".")] == [
        True,
        False,
        False,
        False,
    ]


SUM_OF_CODES = """\
offramp-ir {version}
function @main(%x: int8[4] Quant(dtype="int8", scales=(0.5), zero_points=(0))) {{
  %y: int8[4] Quant(dtype="int8", scales=(2.0), zero_points=(0)) = add(%x, %x) from "{origin}" "sum"
  return %y
}}
module @main
input "x"
output "y"
"""


@pytest.mark.parametrize(
    ("version", "origin", "codes"), [(2, "ADD", [1, 2, 3, 0]), (2, "Add", [0, 2, 2, 0]), (3, "ADD", [0, 2, 2, 0])]
)
def test_an_origin_decides_rounding_only_in_older_text(version, origin, codes):
    stored = parse_module(SUM_OF_CODES.format(version=version, origin=origin))
    for module in (stored, parse_module(format_module(stored))):
        assert simulate(module.main, [np.int8([1, 3, 5, -1])])[0].tolist() == codes


def test_the_second_name_of_rounding_to_even_is_read():
    text = SUM_OF_CODES.format(version=2, origin="Add")
    marked = text.replace("zero_points=(0)", 'zero_points=(0), rounding="half_even_v1"')
    assert structure(parse_module(marked).main) == structure(parse_module(text).main)


def test_entries_survive():
    entries = [module_of(x, -x) for x in (tensor(2, 3), tensor(5, 3))]
    parsed = parse_module(format_module(ir.Module.join(entries)))
    assert [structure(entry.main) for entry in parsed.entries] == [structure(entry.main) for entry in entries]
    with pytest.raises(GraphError, match="same shapes"):
        ir.verify(ir.Module.join(entries[:1] * 2))
    with pytest.raises(GraphError, match="other inputs or outputs"):
        ir.Module.join([entries[0], replace(entries[1], output_names=("other",))])
