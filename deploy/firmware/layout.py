"""Where everything lies in a library's arena: the planned tensors and scratch first, and then the state."""

from dataclasses import dataclass
from functools import cached_property

from offramp.deploy.formats.description import Json, describe_entry
from offramp.deploy.layout import Layout, Place, lay_out
from offramp.ir import Value
from offramp.targets.cpu.cortex_m.program import Firmware
from offramp.targets.cpu.cortex_m.streams import ALIGNMENT
from offramp.targets.program import Entry


@dataclass(frozen=True)
class FirmwareLayout:
    firmware: Firmware

    @property
    def entry(self) -> Entry:
        return self.firmware.program.entries[0]

    @cached_property
    def common(self) -> Layout:
        """Only its places for the state are used."""
        return lay_out(self.firmware.program)

    @property
    def reserved_bytes(self) -> int:
        """Two copies of the state, and a word that says which is current."""
        return 2 * self.common.state_bytes + ALIGNMENT if self.firmware.program.states else 0

    @property
    def ram_bytes(self) -> int:
        return max(self.firmware.arena.size + self.reserved_bytes, ALIGNMENT)

    def place(self, value: Value) -> Place:
        common = self.common.entries[0].places[value]
        return ("arena", self.firmware.arena.offsets[value]) if common[0] in ("port", "arena") else common

    def first_offset(self, value: Value) -> int:
        """Where a step leaves its output in the first run after a reset."""
        kind, offset = self.place(value)
        return offset + (kind != "arena") * self.firmware.arena.size + (kind == "next_state") * self.common.state_bytes

    def describe(self) -> Json:
        """The metadata of a bundle for Linux, with the places from which a step's outputs can be read."""
        target, arena, described = self.firmware.program.target, self.firmware.arena, describe_entry(self.entry)
        for node, routine in zip(described["nodes"], self.entry.routines, strict=True):
            node["output_offsets"] = list(map(self.first_offset, routine.outputs))
        buffers = [
            {
                "name": holder.label.name if isinstance(holder, Value) and holder.label else "scratch",
                "offset": arena.offsets[holder],
                "bytes": buffer.size,
                "first": max(buffer.first, 0),
                "last": min(max(buffer.last, 0), len(self.entry.routines) - 1),
            }
            for holder, buffer in arena.buffers.items()
            if buffer.size
        ]
        sizes = {
            "arena_bytes": arena.size,
            "scratch_bytes": 0,
            "workspace_bytes": 0,
            "state_bytes": self.reserved_bytes,
        }
        return described | {
            "target": {"name": target.name, "machine": target.machine, "features": list(target.features)},
            "memory": {"ram_bytes": self.ram_bytes, **sizes, "buffers": buffers},
        }
