"""Writes operators.md from the importers' tables and the allowlist: `python docs/generate_operators.py`."""

import textwrap
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from onnx import defs

from offramp.frontends import limits, tflite
from offramp.frontends.onnx import registry, schemas
from offramp.ir.make import MAX_RANK, MAX_TENSOR_BYTES
from offramp.partitioner import allowlist
from offramp.targets.soc import built_in_socs, load_soc

PAGE = Path(__file__).with_name("operators.md")


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)


def names(operators: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(operators))


def table(headings: tuple[str, str], notes: Mapping[str, str]) -> str:
    """Operators with the same note share a row, and those with none have no row."""
    groups: dict[str, list[str]] = {}
    for name, note in sorted(notes.items()):
        if note:
            groups.setdefault(note, []).append(name)
    rows = [headings, ("---", "---"), *((names(group), note) for note, group in groups.items())]
    return "\n".join(f"| {left} | {right} |" for left, right in rows)


def listing(notes: Mapping[str, str]) -> list[str]:
    return [paragraph(names(notes)), table(("Operator", "Limit"), notes)]


def onnx_section() -> list[str]:
    own, contrib = (
        {name: converter.note for (where, name), converter in registry.CONVERTERS.items() if where == domain}
        for domain in ("", registry.MICROSOFT)
    )
    standard = (schemas.find_schema(schema.name, registry.NEWEST_OPSET) for schema in defs.get_all_schemas())
    others = {schema.name: schema for schema in standard if schema and schema.name not in {*own, *registry.REFUSED}}
    expanded = {name for name, schema in others.items() if schemas.has_body(schema)}
    return [
        "## ONNX",
        paragraph(
            f"""Opsets {registry.OLDEST_OPSET} to {registry.NEWEST_OPSET}, with model-local functions, external data
            and sparse constants. Any operand that decides a shape must be computable from constants and input shapes.
            Floats narrower than float32 are computed as float32; inputs and outputs keep float16. Weights may also be
            bfloat16, 8-bit floats, or 4-bit and 2-bit integers. A node without a name goes by its first output's, and a
            node inside a function by `call/node`."""
        ),
        *listing(own),
        "These are imported through the definitions that the standard gives them:",
        paragraph(names(expanded)),
        f"### ONNX Runtime's `{registry.MICROSOFT}` domain",
        *listing(contrib),
        paragraph(
            """Its layouts for one kind of CPU (`com.microsoft.nchwc`, `NhwcMaxPool`) are refused. Save an optimized
            model at the level `ORT_ENABLE_EXTENDED`, which does not use them."""
        ),
        "### Refused",
        table(("Operator", "Why"), registry.REFUSED | dict.fromkeys(set(others) - expanded, "not implemented")),
        "### Where ONNX Runtime and the standard's evaluator disagree",
        DISAGREEMENTS,
    ]


DISAGREEMENTS = """\
| Case | Offramp | As in |
| --- | --- | --- |
| `AveragePool` with `ceil_mode` and `count_include_pad` | cells past the stated padding do not count | ONNX Runtime |
| Nearest `Resize` on a tie | decided in float32 | ONNX Runtime |
| Linear `Resize` of integers | truncates | ONNX Runtime |
| `Conv` with `SAME` padding and a stride far wider than the kernel | never crops | the standard's evaluator |"""


def accelerator_section() -> list[str]:
    """Each operator and each limit stands once, beside the SoCs that have it."""
    socs = {name: load_soc(name) for name in built_in_socs()}
    owners: dict[str, list[str]] = {}
    rules: dict[str, dict[str, set[str]]] = {}
    for name, soc in socs.items():
        operators = allowlist.describe(soc).keys()
        for operator in operators:
            owners.setdefault(operator, []).append(name)
        for constraint in allowlist.constraints_of(soc):
            rules.setdefault(constraint.statement(soc.limits), {})[name] = operators & constraint.operators(soc.limits)

    def which(chosen: Collection[str]) -> str:
        rest = [name for name in socs if name not in chosen]
        return ", ".join(chosen) if len(chosen) <= len(rest) else f"all but {', '.join(rest)}" if rest else "all"

    rows: dict[str, list[str]] = {}
    for statement, limited in rules.items():
        rows.setdefault(which(limited), []).append(
            f"| {names(set().union(*limited.values())) or 'all'} | {statement} |"
        )
    return [
        "## The accelerator",
        paragraph(
            """The allowlist applies to IR operators, after simplification. Everything else runs on the CPU.
            `offramp check MODEL` shows where each node of a model goes, and why."""
        ),
        table(("Operators", "SoCs"), {operator: which(chosen) for operator, chosen in owners.items()}),
        *(
            "\n".join([f"### Limits of {chosen}", "", "| Operators | Limit |", "| --- | --- |", *lines])
            for chosen, lines in rows.items()
        ),
    ]


def size_section() -> list[str]:
    rows = {
        "Model file": f"{limits.MAX_FILE_BYTES / 2**30:.0f} GiB",
        "All weights, with external data": f"{limits.MAX_WEIGHT_BYTES / 2**30:.0f} GiB",
        "One tensor": f"{MAX_TENSOR_BYTES / 2**30:.0f} GiB and {MAX_RANK} axes",
        "Nodes, with functions expanded": f"{limits.MAX_NODES:,}",
        "Branches, loops and functions inside each other": f"{limits.MAX_NESTING}",
    }
    lines = ["| What | At most |", "| --- | --- |", *(f"| {what} | {most} |" for what, most in rows.items())]
    return ["## Size limits", "\n".join(lines)]


def render() -> str:
    blocks = [
        "# Operators",
        "<!-- Generated: edit and run docs/generate_operators.py. -->",
        paragraph(
            """Every supported operator compiles for the CPU; the last section says which layers can be offloaded.
            A model with any other is refused, with every offending node named. Cut the graph before such a node with
            `--outputs`, or define its operator with `offramp.register_operator` and load the file with `--plugin`."""
        ),
        *onnx_section(),
        "## TFLite",
        paragraph(
            """Of several signatures, `--signature` chooses one; the default is `serving_default`, or else the first
            subgraph. External buffers are read from the files that their groups name, in the model's folder."""
        ),
        *listing({name: converter.note for name, converter in tflite.CONVERTERS.items()}),
        *size_section(),
        *accelerator_section(),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
