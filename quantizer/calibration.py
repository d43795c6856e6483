"""Everything that calibration decided, by name, and the JSON file that holds it."""

import base64
import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from offramp import ir
from offramp.atomic import write_file
from offramp.errors import OfframpError
from offramp.ir import Array, Quant
from offramp.quantizer.assembly import Weights
from offramp.quantizer.formats import Range, activation_format, rounding_of
from offramp.targets.soc import Numerics, schema

FORMAT = "offramp-calibration"
VERSION = 2


@dataclass(frozen=True)
class Widened:
    """A layer that runs at 16 bits in an 8-bit model."""

    layer: str
    reason: str


@dataclass(frozen=True)
class Calibration:
    """docs/calibration-file.md explains each field. `ranges` are of the tensors as stored, after `gains`."""

    fingerprint: str
    numerics: Numerics
    bits: int
    ranges: Mapping[str, Range]
    widened: tuple[Widened, ...]
    gains: Mapping[str, Array]
    offsets: Mapping[str, Array]
    clamps: Mapping[str, float]
    weights: Mapping[str, Weights]
    source: tuple[str, ...] = ()
    gated: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    float_layers: Mapping[str, str] = field(default_factory=dict)
    sketches: Mapping[str, Array] = field(default_factory=dict)
    version: int = VERSION

    def format_of(self, span: Range) -> Quant:
        quant = activation_format(span, self.numerics)
        is_version_1 = self.version == 1 and quant.rounding == "half_even"
        return dataclasses.replace(quant, rounding="half_even_v1") if is_version_1 else quant

    def save(self, path: str | os.PathLike[str]) -> None:
        """One entry a line, with the part that people edit first."""
        head: dict[str, Any] = {
            "format": FORMAT,
            "version": self.version,
            "fingerprint": self.fingerprint,
            "bits": self.bits,
        }
        tables: dict[str, Mapping[str, Any]] = {
            "numerics": _without_defaults(self.numerics),
            "ranges": {name: _without_defaults(span) for name, span in self.ranges.items()},
            "widened": {entry.layer: entry.reason for entry in self.widened},
            "clamps": self.clamps,
            "offsets": {name: array.tolist() for name, array in self.offsets.items()},
            "gains": {name: array.tolist() for name, array in self.gains.items()},
            "weights": {name: _weights_entry(weights) for name, weights in self.weights.items()},
        }
        if self.version > 1:  # a file that was read as version 1 is written as it was
            head |= {"source": self.source, "gated": self.gated, "adapters": self.adapters}
            tables["float_layers"] = self.float_layers
            tables["sketches"] = {name: array.tolist() for name, array in self.sketches.items()}
        lines = [f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in head.items()]
        for title, table in tables.items():
            rows = ",".join(f"\n  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in table.items())
            lines.append(f' "{title}": {{{rows}\n }}')
        write_file(path, "{\n" + ",\n".join(lines) + "\n}\n", "the calibration file")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Calibration":
        try:
            table = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise OfframpError(f"cannot read the calibration file {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise OfframpError(f"the calibration file {path} is not valid JSON: {error}") from None
        if not isinstance(table, dict) or table.get("format") != FORMAT:
            raise OfframpError(f"{path} is not a calibration file; use one that an earlier compile saved")
        if table.get("version") not in range(1, VERSION + 1):
            raise OfframpError(
                f"the calibration file {path} has version {table.get('version')}, and this Offramp reads versions "
                f"1 to {VERSION}; upgrade Offramp or calibrate again"
            )
        try:
            return _parse(table)
        except (OfframpError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise OfframpError(
                f"the calibration file {path} is damaged: {problem}; fix it or calibrate again"
            ) from None


def _without_defaults(record: Numerics | Range) -> dict[str, Any]:
    fields = dataclasses.fields(record)
    return {key.name: getattr(record, key.name) for key in fields if getattr(record, key.name) != key.default}


def _weights_entry(weights: Weights) -> dict[str, Any]:
    quant, codes = weights.values.quant, weights.values.data
    assert quant and codes is not None
    packed = base64.b64encode(codes.astype(codes.dtype.newbyteorder("<")).tobytes()).decode()
    return {
        "bits": quant.bits,
        "shape": codes.shape,
        "scales": quant.scales,
        "bias": weights.bias.tolist(),
        "codes": packed,
    }


def _parse(table: dict[str, Any]) -> Calibration:
    mistakes: list[str] = []
    numerics: Numerics = schema.read(Numerics, table["numerics"], "numerics", mistakes)
    if mistakes:
        raise ValueError(mistakes[0])
    return Calibration(
        str(table["fingerprint"]),
        numerics,
        int(table["bits"]),
        {name: _parse_range(name, entry) for name, entry in table["ranges"].items()},
        tuple(Widened(layer, str(reason)) for layer, reason in table["widened"].items()),
        {name: _numbers(name, entry, positive=True) for name, entry in table["gains"].items()},
        {name: _numbers(name, entry) for name, entry in table["offsets"].items()},
        {name: _numbers(name, [entry], positive=True).item() for name, entry in table["clamps"].items()},
        {name: _parse_weights(name, entry, numerics) for name, entry in table["weights"].items()},
        source=_names("source", table.get("source", [])),
        gated=_names("gated", table.get("gated", [])),
        adapters=_names("adapters", table.get("adapters", [])),
        float_layers={name: str(reason) for name, reason in table.get("float_layers", {}).items()},
        sketches={name: _numbers(name, entry) for name, entry in table.get("sketches", {}).items()},
        version=int(table["version"]),
    )


def _names(key: str, entry: object) -> tuple[str, ...]:
    if not isinstance(entry, list) or not all(isinstance(name, str) for name in entry):
        raise ValueError(f"{key!r} needs a list of names")
    return tuple(entry)


def _parse_range(name: str, entry: dict[str, Any]) -> Range:
    low, high, bits = (entry.get(key) for key in ("low", "high", "bits"))
    if not (isinstance(low, int | float) and isinstance(high, int | float) and -math.inf < low < high < math.inf):
        raise ValueError(f"the range of {name!r} needs finite numbers with low < high, not {low!r} and {high!r}")
    if bits not in (8, 16) or entry.keys() - {"low", "high", "bits", "symmetric"}:
        raise ValueError(f"the range of {name!r} takes low, high and bits (8 or 16), not {json.dumps(entry)}")
    return Range(float(low), float(high), int(bits), bool(entry.get("symmetric")))


def _numbers(name: str, entry: list[float], positive: bool = False) -> Array:
    array = np.array(entry, np.float64)
    if array.ndim != 1 or not (np.abs(array) < 1e38).all() or (positive and (array <= 0).any()):
        raise ValueError(f"{name!r} needs a list of finite{' positive' * positive} numbers")
    return array


def _parse_weights(name: str, entry: dict[str, Any], numerics: Numerics) -> Weights:
    dtype = {8: "int8", 16: "int16"}[entry["bits"]]
    codes = np.frombuffer(base64.b64decode(entry["codes"], validate=True), np.dtype(dtype).newbyteorder("<"))
    quant = Quant.of(dtype, _numbers(name, entry["scales"], positive=True), 0, 0, rounding_of(numerics))
    bias = _numbers(name, entry["bias"]).astype(np.float32)
    return Weights(ir.constant(codes.reshape(entry["shape"]), quant=quant), bias)
