"""Heads that users define with the Builder."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from offramp.errors import GraphError, OfframpError
from offramp.frontends.builder.graph import Builder
from offramp.frontends.builder.tensor import Tensor, inside_source_node, value_of
from offramp.ir import Value
from offramp.ir import builder as b
from offramp.ir.compose.arithmetic import full
from offramp.ir.compose.indexing import unstack
from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Candidates, Fields, Head, Match, best_class, real

Definition = TypeVar("Definition", bound=Callable[..., Any])
PLUGINS: dict[str, Head] = {}
# The shapes that each result may have after its first axis. None is any extent.
_SHAPES: dict[str, list[tuple[int | None, ...]]] = {
    "boxes": [(4,)],
    "scores": [(), (None,)],
    "classes": [()],
    "keypoints": [(None, 3)],
    "corners": [(4, 2)],
}


def register_head(name: str, *, suppress: bool = True) -> Callable[[Definition], Definition]:
    """Decorates `define(builder, outputs, size)`, which `head=name` then decodes a detector with.

    `outputs` are the model's, as floats, and `size` is its input's (width, height). It returns a dict of `boxes` and
    `scores`, and perhaps `classes`, `keypoints` and `corners`: docs/tasks.md has their shapes.
    """
    if not isinstance(name, str) or not name:
        raise OfframpError('register_head takes a name, as in @offramp.register_head("centernet")')

    def register(define: Definition) -> Definition:
        def match(evidence: Evidence) -> Match:
            found = _results(
                name, define, Fields(evidence.module.outputs, Match(certain=True, parts={}), evidence.size)
            )
            roles = [{"corners": "angle"}.get(key, key) for key in found]
            classes = found["scores"].shape[1] if found["scores"].rank > 1 else None if "classes" in found else 1
            return Match(certain=True, parts={role: [] for role in roles}, classes=classes, suppresses=suppress)

        PLUGINS[name] = Head("what its plugin says", match, lambda fields: _candidates(_results(name, define, fields)))
        return define

    return register


def _results(name: str, define: Callable[..., Any], fields: Fields) -> dict[str, Value]:
    token = inside_source_node.set(True)
    try:
        returned = define(Builder(), [Tensor(real(output)) for output in fields.outputs], tuple(fields.size))
    except Exception as error:
        raise OfframpError(f"the head {name} failed on this model: {type(error).__name__}: {error}") from error
    finally:
        inside_source_node.reset(token)
    if not isinstance(returned, Mapping) or not {"boxes", "scores"} <= returned.keys() <= _SHAPES.keys():
        raise GraphError(f"the head {name} must return a dict with boxes and scores, and at most {', '.join(_SHAPES)}")
    found = {key: real(value_of(tensor)) for key, tensor in returned.items()}
    for key, value in found.items():
        wanted = [(*found["boxes"].shape[:1], *rest) for rest in _SHAPES[key]]
        fitting = (shape for shape in wanted if len(shape) == value.rank)
        if not any(all(a in (None, c) for a, c in zip(shape, value.shape, strict=True)) for shape in fitting):
            shapes = " or ".join(str(list(shape)).replace("None", "any") for shape in wanted)
            raise GraphError(f"the head {name} gives {key} the shape {list(value.shape)}, not {shapes}")
    if "classes" in found and found["scores"].rank > 1:
        raise GraphError(f"the head {name} gives classes beside a score for each class; leave one out")
    return found


def _candidates(found: dict[str, Value]) -> Candidates:
    scores = found["scores"]
    if scores.rank > 1:
        scores, classes = best_class(scores, 0, scores.shape[1])
    else:
        classes = b.cast(b.elementwise("round", found.get("classes", full(scores.shape, 0, "float32"))), "int32")
    extras = {key: value for key, value in found.items() if key not in ("boxes", "scores", "classes")}
    return Candidates(unstack(found["boxes"], 1), scores, classes, extras)
