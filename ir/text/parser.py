"""Reads the text form. Every node is made, and so checked, as an importer would make it."""

import base64
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import offramp.ir.te.operator  # noqa: F401  (defines the operator that holds a tensor expression)
from offramp.errors import GraphError, OfframpError
from offramp.ir.graph import Function, Label, Module, Origin, ValidLength, Value
from offramp.ir.make import apply_all, constant, originating_from, parameter
from offramp.ir.ops import OPS
from offramp.ir.text.literals import MAGIC, VERSION, Tokens, check_keywords
from offramp.ir.traits import sums_codes
from offramp.ir.types import Array, Quant, TensorType
from offramp.ir.verifier import verify

_VALUE, _FUNCTION = r"%[\w.]+", r"@[\w.]+"
_MAX_NESTING = 32
# Up to format 2, the TFLite operator that a node came from stood for its `rounding`.
_ROUNDING_BY_ORIGIN = {"ADD": "xnnpack", "SUB": "xnnpack", "MEAN": "xnnpack", "AVERAGE_POOL_2D": "ties_away"}


def is_module_text(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(MAGIC.encode())
    except OSError:
        return False  # whoever reads the file next says what is wrong with it


def parse_module(text: str) -> Module:
    lines = dict(enumerate(text.split("\n"), 1))
    parser = _Parser(dict(line.partition(" ")[::2] for line in lines.values() if line[:1] == "#"))
    for number, line in lines.items():
        try:
            if line[:1] != "#" and (tokens := Tokens(line, parser.functions)).peek():
                parser.read_line(tokens)
                tokens.finish()
        except (OfframpError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise GraphError(f"line {number}: {error}") from None
    try:
        return parser.module()
    except GraphError as error:
        raise GraphError(f"line {text.rstrip().count(chr(10)) + 1}: {error}") from None


@dataclass(frozen=True)
class _Definition:
    name: str
    type: TensorType
    label: Label | None


def _read_type(tokens: Tokens) -> TensorType:
    storage = tokens.take(r"[a-z]+\d*", "a type such as float32[1, 3]")
    shape = tuple(int(tokens.take(r"\d+", "an extent")) for _ in tokens.each("[", "]"))
    if tokens.peek() != "Quant":
        return TensorType(shape, storage)
    quant: Quant = tokens.literal()
    if quant.dtype != storage:
        raise GraphError(f"codes of {quant.dtype} are not stored as {storage}")
    return TensorType(shape, "float32", quant)


def _read_definition(tokens: Tokens) -> _Definition:
    name = tokens.take(_VALUE, "a value such as %x")
    tokens.expect(":")
    type = _read_type(tokens)
    label = tokens.literal() if tokens.accept("as") else None if name[1:].isdigit() else name[1:]
    if isinstance(label, str):
        label = Label(label, tuple(range(type.rank)), type.shape)
    if label is not None and not (isinstance(label, Label) and _describes(label, type)):
        raise GraphError(f"{label!r} does not describe {name}")
    return _Definition(name, type, label)


def _describes(label: Label, type: TensorType) -> bool:
    gains_fit = not label.gains or type.shape[-1:] == (len(label.gains),)
    return sorted(label.axes) == list(range(type.rank)) and TensorType(label.shape).size == type.size and gains_fit


class _Parser:
    """`read_line` is whichever method reads the kind of line that may come next."""

    def __init__(self, blobs: dict[str, str]) -> None:
        self.blobs = blobs
        self.read_line = self.header
        self.version = VERSION
        self.functions: dict[str, Function] = {}
        self.depths: dict[Function, int] = {}
        self.names = ("", "")  # of the open function: in the text, and its own
        self.params: list[Value] = []
        self.values: dict[str, Value] = {}
        self.entries: list[Function] = []
        self.ports: dict[str, list[str]] = {"input": [], "output": []}
        self.state: list[Array] = []
        self.defaults: dict[str, Array] = {}
        self.lengths: dict[str, ValidLength] = {}
        self.overflow: str | None = None
        self.context = 0

    def module(self) -> Module:
        if not self.entries:
            raise GraphError("the text ends before its 'module' line")
        if not self.ports["output"]:
            raise GraphError("the module has no 'output' line")
        inputs, outputs = tuple(self.ports["input"]), tuple(self.ports["output"])
        main, *others = self.entries
        module = Module(
            main,
            inputs,
            outputs,
            tuple(self.state),
            self.defaults,
            self.lengths,
            self.overflow,
            others=tuple(others),
            context=self.context,
        )
        verify(module)
        return module

    def header(self, tokens: Tokens) -> None:
        tokens.expect(MAGIC)
        if (version := int(tokens.take(r"\d+", "a version"))) > VERSION:
            raise GraphError(f"this text has format {version}, and this Offramp reads up to {VERSION}: upgrade Offramp")
        self.version, self.read_line = version, self.top_level

    def top_level(self, tokens: Tokens) -> None:
        if tokens.take("function|module", "'function' or 'module'") == "module":
            if not tokens.peek().startswith("@"):
                raise tokens.unexpected("a function such as @main")
            self.entries, self.read_line = [tokens.literal()], self.interface
            while tokens.accept(","):
                if not tokens.peek().startswith("@"):
                    raise tokens.unexpected("another entry")
                self.entries.append(tokens.literal())
            return
        name = tokens.take(_FUNCTION, "a name such as @main")
        if name in self.functions:
            raise GraphError(f"{name} is defined twice")
        self.names, self.values = (name, tokens.string() if tokens.accept("as") else name[1:]), {}
        definitions = [_read_definition(tokens) for _ in tokens.each()]
        self.params = [self.bind(definition, parameter(definition.type)) for definition in definitions]
        tokens.expect("{")
        self.read_line = self.statement

    def interface(self, tokens: Tokens) -> None:
        word = tokens.take("input|output|state|context", "'input', 'output', 'state' or 'context'")
        if word == "context":
            self.context = int(tokens.take(r"\d+", "a number of tokens"))
            return None
        if word == "state":
            return self.state.append(self.typed_data(tokens))
        self.ports[word].append(name := tokens.string())
        if word == "input" and tokens.accept("default"):
            self.defaults[name] = self.typed_data(tokens)
        elif word == "output" and tokens.accept("axis"):
            axis = int(tokens.take(r"\d+", "an axis"))
            tokens.expect("length")
            self.lengths[name] = ValidLength(axis, tokens.string())
        elif word == "output" and tokens.accept("overflow"):
            self.overflow = name

    def typed_data(self, tokens: Tokens) -> Array:
        type = _read_type(tokens)
        tokens.expect("=")
        return self.data(tokens, type)

    def statement(self, tokens: Tokens) -> None:
        if tokens.accept("return"):
            return self.close_function(tokens)
        definitions = [_read_definition(tokens)]
        while tokens.accept(","):
            definitions.append(_read_definition(tokens))
        tokens.expect("=")
        type = definitions[0].type
        is_node = tokens.peek(1) == "("
        outputs = self.node(tokens, type) if is_node else (constant(self.data(tokens, type), quant=type.quant),)
        if len(outputs) != len(definitions):
            raise GraphError(f"{len(definitions)} values are defined, but there are {len(outputs)} results")
        for definition, output in zip(definitions, outputs, strict=True):
            self.bind(definition, output)

    def close_function(self, tokens: Tokens) -> None:
        results = [self.value(tokens)] if tokens.peek() else []
        while tokens.accept(","):
            results.append(self.value(tokens))
        function = self.functions[self.names[0]] = Function(self.names[1], self.params, results)
        self.depths[function] = 1 + max((self.depths[f] for node in function.nodes for f in node.bodies), default=0)
        if self.depths[function] > _MAX_NESTING:
            raise GraphError(f"functions are nested more than {_MAX_NESTING} deep")
        self.read_line = self.closing_brace

    def closing_brace(self, tokens: Tokens) -> None:
        tokens.expect("}")
        self.read_line = self.top_level

    def bind(self, definition: _Definition, value: Value) -> Value:
        if definition.name in self.values:
            raise GraphError(f"{definition.name} is defined twice")
        if value.type != definition.type:
            raise GraphError(f"{definition.name} is declared {definition.type}, but is {value.type}")
        value.label = definition.label
        self.values[definition.name] = value
        return value

    def value(self, tokens: Tokens) -> Value:
        if (name := tokens.take(_VALUE, "a value such as %x")) not in self.values:
            raise GraphError(f"{name} is not defined above, in this function")
        return self.values[name]

    def node(self, tokens: Tokens, type: TensorType) -> tuple[Value, ...]:
        if (op := tokens.take(r"\w+", "an operator")) not in OPS:
            raise GraphError(f"unknown operator {op!r}")
        inputs: list[Value] = []
        attrs: dict[str, object] = {}
        origins: list[Origin] = []
        for _ in tokens.each():
            if tokens.peek().startswith("%"):
                inputs.append(self.value(tokens))
            else:
                attrs.update([tokens.keyword()])
        while tokens.accept("," if origins else "from"):
            origins.append(Origin(op_type=tokens.string(), name=tokens.string()))
        check_keywords(op, OPS[op].infer, attrs)
        if self.version < 3 and sums_codes(op, inputs):
            attrs["rounding"] = next(filter(None, (_ROUNDING_BY_ORIGIN.get(one.op_type) for one in origins)), None)
        with originating_from(*origins):
            return apply_all(op, inputs, attrs, None if OPS[op].kind == "control" else type.quant)

    def data(self, tokens: Tokens, type: TensorType) -> Array:
        if tokens.peek() == "[":
            numbers = [tokens.literal() for _ in tokens.each("[", "]")]
            kinds = int | float if type.storage.startswith("float") else int
            if not all(isinstance(number, kinds) for number in numbers):
                raise GraphError(f"the elements are not all of {type.storage}")
            array = np.array(numbers, type.storage)
        elif (name := tokens.take(r"#\d+", "an operator, [elements] or #data")) in self.blobs:
            array = np.frombuffer(base64.b64decode(self.blobs[name].strip(), validate=True), type.storage)
        else:
            raise GraphError(f"the data {name} is missing; was the file cut short?")
        if array.size != type.size:
            raise GraphError(f"{type} has {type.size} elements, but {array.size} are given")
        return array.reshape(type.shape)
