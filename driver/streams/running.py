"""Finds the entry of a bundle that some data was made for."""

from collections.abc import Callable
from dataclasses import replace

from offramp.deploy.loader.bundle import Bundle, task_of_entry
from offramp.errors import OfframpError
from offramp.tasks.data.samples import Samples


def entry_for(bundle: Bundle, read: Callable[[Bundle], Samples]) -> tuple[Bundle, Samples]:
    """The bundle with the ports and the task of the first entry for which `read` succeeds, and what it read."""
    failures = []
    for entry in bundle.entries:
        own = {"task": task} if (task := task_of_entry(bundle.metadata, entry.number)) else {}
        view = replace(bundle, inputs=entry.inputs, outputs=entry.outputs, metadata=bundle.metadata | own)
        try:
            return view, read(view)
        except OfframpError as error:
            failures.append(str(error))
    raise OfframpError("\n".join(dict.fromkeys(failures)))
