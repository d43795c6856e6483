"""Names for the tensors and nodes of an exported model."""

import re
from collections import Counter
from collections.abc import Iterable

from offramp.ir import Module


def port_names(module: Module) -> tuple[list[str], list[str]]:
    """Of the inputs and of the outputs. Recurrent state follows the model's own, as `state_N` and `next_state_N`."""
    states = [f"state_{slot}" for slot in range(len(module.state))]
    return [*module.input_names, *states], [*module.output_names, *(f"next_{name}" for name in states)]


class Names:
    """Gives out each name once. The reserved ones are the model's inputs and outputs, which stay as they are."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken, self._tries = set(reserved), Counter[str]()

    def fresh(self, wish: str) -> str:
        """Vendors' tools take names in lists, so a comma or a line break becomes an underscore."""
        name = wish = re.sub(r"[,\r\n]", "_", wish).strip() or "unnamed"
        while name in self._taken:
            self._tries[wish] += 1
            name = f"{wish}_{self._tries[wish]}"
        self._taken.add(name)
        return name
