"""What programs can depend on in the imported Offramp: names, arguments, flags, JSON keys and C declarations."""

import importlib
import inspect
import json
import re
from importlib.resources import files

import click

from offramp.cli import COMMANDS, main
from support.small_models import command

MODULES = ("offramp", "offramp.te", "offramp.compat.relay", "offramp.compat.relay.frontend")
MODULES += ("offramp.compat.tidl", "offramp.compat.dlr")


def flags():
    for name in COMMANDS:
        for param in main.get_command(None, name).params:
            if isinstance(param, click.Option):
                yield from (f"offramp {name} {flag}" for flag in (*param.opts, *param.secondary_opts))


def arguments(name, function):
    """A positional argument is listed with its place, since callers depend on that too."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({place}: {parameter.name})"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name}({parameter.name}=)"


def python_names():
    for module in map(importlib.import_module, MODULES):
        own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            members = {m: getattr(thing, m) for m in dir(thing) if m[0] != "_"} if inspect.isclass(thing) else {}
            for dotted, part in [(path, thing), *((f"{path}.{m}", member) for m, member in members.items())]:
                yield dotted
                if inspect.isfunction(part) or dotted == "offramp.Preprocess":
                    yield from arguments(dotted, part)


def keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")


def json_keys(model, bundle, images):
    for name, *words in (
        ("check", model),
        ("inspect", bundle),
        ("compare", bundle),
        ("bench", bundle, "--runs", 1),
        ("eval", bundle, images, "--agreement"),
    ):
        yield from keys(json.loads(command(name, *words, "--json").stdout), f"{name} --json: ")
    for file in ("tempDir/report.json", "deploy_graph.json"):
        yield from keys(json.loads((bundle / file).read_bytes()), f"{file}: ")


def c_declarations():
    header = (files("offramp.deploy") / "runtime" / "offramp.h").read_text()
    code = " ".join(re.sub(r"/\*.*?\*/|^#.*?$", "", header, flags=re.S | re.M).split())
    return re.findall(r"OFFRAMP_API [^;]*;|typedef (?:enum|struct) \{[^}]*\} \w+;", code)


def surface(model, bundle, images):
    """`bundle` is `model`, calibrated on `images` by this same Offramp."""
    return sorted({*flags(), *python_names(), *json_keys(model, bundle, images), *c_declarations()})
