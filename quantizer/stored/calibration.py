"""Everything that calibration decided, by name, and the JSON file that holds it."""

import base64
import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from offramp import ir
from offramp.atomic import write_file
from offramp.errors import OfframpError
from offramp.ir import Array, Quant
from offramp.quantizer.formats import Range, rounding_of
from offramp.quantizer.graph.assembly import Weights
from offramp.quantizer.stored.version_1 import to_version_2
from offramp.targets.soc import Numerics, schema

FORMAT = "offramp-calibration"
VERSION = 2

_Finite = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]


@dataclass(frozen=True)
class Widened:
    """A layer that runs at 16 bits in an 8-bit model."""

    layer: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """docs/calibration-file.md explains each field. `ranges` are of the tensors as stored, after `gains`."""

    source: tuple[str, ...]
    fingerprint: str
    bits: int
    numerics: Numerics
    preprocess: dict[str, Any] | None = None  # the driver's own record of how photos were prepared
    gated: tuple[str, ...]
    adapters: tuple[str, ...]
    float_layers: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, Range]
    widened: tuple[Widened, ...]
    clamps: Mapping[str, float]
    offsets: Mapping[str, Array]
    gains: Mapping[str, Array]
    weights: Mapping[str, Weights]
    sketches: Mapping[str, Array]

    def save(self, path: str | os.PathLike[str]) -> None:
        """One entry a line, with the part that people edit first."""
        table = {"format": FORMAT, "version": VERSION, **vars(self)} | {
            "numerics": _as_json(self.numerics),
            "widened": {entry.layer: entry.reason for entry in self.widened},
        }
        lines = []
        for key, entry in table.items():
            if isinstance(entry, Mapping):
                rows = (f"\n  {json.dumps(name)}: {json.dumps(row, default=_as_json)}" for name, row in entry.items())
                lines.append(f' "{key}": {{{",".join(rows)}\n }}')
            else:
                lines.append(f' "{key}": {json.dumps(entry)}')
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
        table = to_version_2(table) if table.get("version") == 1 else table
        if table.get("version") != VERSION:
            raise OfframpError(
                f"the calibration file {path} has version {table.get('version')}, and this Offramp reads versions "
                f"1 to {VERSION}; upgrade Offramp or calibrate again"
            )
        try:
            return msgspec.convert(table, _File).calibration()
        except (msgspec.ValidationError, OfframpError, ValueError) as error:
            raise OfframpError(f"the calibration file {path} is damaged: {error}; fix it or calibrate again") from None


class _RangeEntry(msgspec.Struct, forbid_unknown_fields=True):
    low: _Finite
    high: _Finite
    bits: Literal[8, 16]
    symmetric: bool = False


class _WeightsEntry(msgspec.Struct):
    bits: Literal[8, 16]
    shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=2**31)], ...]
    scales: tuple[_Positive, ...]
    bias: list[_Finite]
    codes: bytes  # in base64, of little-endian integers

    def weights(self, numerics: Numerics) -> Weights:
        codes = np.frombuffer(self.codes, f"<i{self.bits // 8}").reshape(self.shape)
        quant = Quant.of(f"int{self.bits}", self.scales, 0, 0, rounding_of(numerics))
        return Weights(ir.constant(codes, quant=quant), np.array(self.bias, np.float32))


class _File(msgspec.Struct):
    source: tuple[str, ...]
    fingerprint: str
    bits: int
    numerics: dict[str, Any]
    gated: tuple[str, ...]
    adapters: tuple[str, ...]
    float_layers: dict[str, str]
    ranges: dict[str, Any]  # people edit these, so each is checked apart and named in its error
    widened: dict[str, str]
    clamps: dict[str, _Positive]
    offsets: dict[str, list[_Finite]]
    gains: dict[str, list[_Positive]]
    weights: dict[str, _WeightsEntry]
    sketches: dict[str, list[_Finite]]
    preprocess: dict[str, Any] | None = None

    def calibration(self) -> Calibration:
        mistakes: list[str] = []
        fields = msgspec.structs.asdict(self)
        fields["numerics"] = numerics = schema.read(Numerics, self.numerics, "numerics", mistakes)
        if mistakes:
            raise ValueError(mistakes[0])
        fields["ranges"] = {name: _read_range(name, entry) for name, entry in self.ranges.items()}
        fields["widened"] = tuple(Widened(*entry) for entry in self.widened.items())
        fields["weights"] = {name: entry.weights(numerics) for name, entry in self.weights.items()}
        for key in ("offsets", "gains", "sketches"):
            fields[key] = {name: np.array(numbers) for name, numbers in fields[key].items()}
        return Calibration(**fields)


def _read_range(name: str, entry: object) -> Range:
    with contextlib.suppress(msgspec.ValidationError):
        if (span := msgspec.convert(entry, _RangeEntry)).low < span.high:
            return Range(*msgspec.structs.astuple(span))
    raise ValueError(f"the range of {name!r} takes finite low < high, and bits of 8 or 16, not {json.dumps(entry)}")


def _as_json(entry: Array | Weights | Range | Numerics) -> Any:
    if isinstance(entry, np.ndarray):
        return entry.tolist()
    if isinstance(entry, Weights):
        quant, codes = entry.values.quant, entry.values.data
        assert quant and codes is not None
        packed = base64.b64encode(codes.astype(f"<i{quant.bits // 8}").tobytes()).decode()
        return {"bits": quant.bits, "shape": codes.shape, "scales": quant.scales, "bias": entry.bias, "codes": packed}
    return {key.name: value for key in dataclasses.fields(entry) if (value := getattr(entry, key.name)) != key.default}
