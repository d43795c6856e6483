"""Imports a decoder as its exporters write it, with an entry for each of a few numbers of tokens."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offramp.errors import OfframpError
from offramp.frontends.bounded import Bounds, Extent
from offramp.frontends.options import DeclaredShape, ImportOptions
from offramp.frontends.streams.cache import HELD, MASK, POSITIONS, with_cache
from offramp.ir import Array, Module, Shape, TensorType, Value, evaluate, parameter
from offramp.ir import builder as b
from offramp.ir.types import FLOATS
from offramp.messages import silent

TOKENS, PAST = "input_ids", "past_key_values."
# A run of any length is cut into these, widest first. The widest shares one pass over the weights among many tokens.
WIDTHS = (32, 4, 1)
_CACHED_BRANCH = "use_cache_branch"  # of Optimum's merged decoders
_LARGEST_ERROR = 1e-5  # as a share of the outputs' power: float rounding stays far below it

Inputs = dict[str, Value]
# Gives the parameters, and what the graph reads in place of some of them.
Rebind = Callable[[Bounds, Inputs], tuple[Inputs, Inputs]]


@dataclass(frozen=True)
class Decoder:
    """`in_place` says that the model writes its new rows inside the past, which may be longer than what it holds."""

    load: Callable[[ImportOptions, Rebind | None], Module]
    inputs: Mapping[str, DeclaredShape]
    outputs: tuple[str, ...]
    in_place: bool
    options: ImportOptions

    @property
    def pairs(self) -> dict[str, str]:
        """Each present's past. An encoder's keys and values never change, and stay inputs."""
        pasts = {name: re.sub(r"^present\.", PAST, name) for name in self.outputs if ".encoder." not in name}
        return {name: past for name, past in pasts.items() if past != name and past in self.inputs}

    def entries(self, context: int) -> list[Module]:
        if TOKENS not in self.inputs or not self.pairs:
            raise OfframpError(
                f"context needs a decoder with the inputs {TOKENS} and {PAST}*, and the outputs present.*; "
                "export the model with its cache"
            )
        stated = (self.inputs[TOKENS] or (None,))[-1]
        widths = [stated] if isinstance(stated, int) else [width for width in WIDTHS if width < context or width == 1]
        if widths[-1] != 1:
            raise OfframpError(f"the model takes {stated} tokens at a time; export it with an open sequence length")
        probed = widths[-2:][0]  # of several tokens if it can be, so that the trials see the causal mask
        start = self._at(probed, 0, probed, {})  # an empty past fits whatever its other extents are
        ends = dict(zip(start.output_names, start.outputs, strict=True))
        shapes = {past: ends[name].shape for name, past in self.pairs.items()}
        if not all(len(shape) == 4 and shape[2] == probed for shape in shapes.values()):
            raise OfframpError("context needs keys and values in the shape [batch, heads, tokens, depth]")
        trials = [self._trial(start, context, shapes)]
        try:
            trials.append(self._trial(self._at(probed, context - probed, context, shapes), context, shapes))
        except OfframpError as error:
            raise OfframpError(f"the model cannot take {context} tokens ({error}); give a smaller context") from None
        for fuse, is_live in itertools.product((True, False), (False,) if self.in_place else (False, True)):
            try:
                tried = self._entry(probed, context, shapes, fuse, is_live)
                if all(passes(tried) for passes in trials):
                    break
            except OfframpError:
                continue
        else:
            raise OfframpError(
                "the model takes its positions or its mask from the length of its past in a way that a cache of a "
                "fixed size cannot follow; export it with the inputs position_ids and attention_mask"
            )
        if not any(node.op == "cached_attention" for node in tried.main.nodes):
            self.options.notify("its attention is not plainly causal, so every run reads the whole cache")
        entries = [tried if width == probed else self._entry(width, context, shapes, fuse, is_live) for width in widths]
        for name in tried.input_names[1:]:
            if len({entry.inputs[name].shape for entry in entries}) > 1:
                raise OfframpError(f"the input {name!r} has a value for each token; fix it with --constant {name}=0")
        return entries

    def _entry(self, width: int, context: int, shapes: Mapping[str, Shape], fuse: bool, is_live: bool) -> Module:
        """A past of a fixed length suits any operator, but is right only if the model is told its positions and mask.

        One of a live length is always right, where the operators can follow it.
        """

        def with_live_past(bounds: Bounds, params: Inputs) -> tuple[Inputs, Inputs]:
            count = parameter(TensorType((1,), "int32"))
            held = Extent.between(0, context - width, lambda: b.reshape(count, ()))
            padded = {name: bounds.sized(b.cast(params[name], "float32"), 2, held) for name in self.pairs.values()}
            padded |= {MASK: bounds.sized(params[MASK], 1, held + width)} if MASK in params else {}
            return params | {HELD: count}, padded

        mask = context if self.in_place or is_live else context + width
        module = self._at(width, context, mask, shapes, with_live_past if is_live else None)
        return with_cache(module, TOKENS, self.pairs, fuse)

    def _at(
        self, width: int, past: int, mask: int, caches: Mapping[str, Shape], rebind: Rebind | None = None
    ) -> Module:
        """The model as it is written, for `width` tokens after `past` rows."""
        shapes = {TOKENS: (1, width), MASK: (1, mask), POSITIONS[0]: (1, width), POSITIONS[1]: (width,)}
        for name in self.pairs.values():
            known = caches.get(name) or [at if isinstance(at, int) else 1 for at in self.inputs[name] or (1,) * 4]
            shapes[name] = (1, known[1], past, known[-1])
        given = {name: shape for name, shape in shapes.items() if name in self.inputs}
        options = self.options
        constants = {_CACHED_BRANCH: True} if _CACHED_BRANCH in self.inputs else {}
        wanted = options.outputs or [name for name in self.outputs if not name.startswith("present.")]
        return self.load(
            replace(
                options,
                input_shapes={**(options.input_shapes or {}), **given},
                outputs=[*wanted, *self.pairs],
                constants={**constants, **options.constants},
                notify=options.notify if not past else silent,
            ),
            rebind,
        )

    def _trial(self, reference: Module, context: int, shapes: Mapping[str, Shape]) -> Callable[[Module], bool]:
        """Whether an entry gives what `reference` does, for a random past. Rows past the valid ones must not matter."""
        random, ports = np.random.default_rng(0), reference.inputs
        held, width = ports[next(iter(shapes))].shape[2], ports[TOKENS].size
        feed: dict[str, Array] = {  # any other mask, such as an encoder's, must hide something
            name: random.standard_normal(port.shape) if port.dtype in FLOATS else (np.arange(port.size) + 1) % 2
            for name, port in ports.items()
        }
        feed |= {
            MASK: np.ones(held + width),
            TOKENS: np.arange(width) % 4,
            **dict.fromkeys(POSITIONS, held + np.arange(width)),
        }
        state = [np.array([held], np.int32)]
        for name, (_, heads, _, depth) in shapes.items():
            cache = random.standard_normal((heads, context, depth)).astype(ports[name].dtype)
            feed[name] = cache[:, :held]
            state.append(cache.reshape(-1, depth).astype(np.float32))
        feed = {name: feed[name].astype(port.dtype).reshape(port.shape) for name, port in ports.items()}
        wanted = [x[:, -1:].astype(float) for x in evaluate(reference.main, list(feed.values()))[: -len(shapes)]]

        def passes(entry: Module) -> bool:
            got = evaluate(entry.main, [*(feed[name] for name in entry.input_names), *state])
            return all(
                np.square(x - y).sum() <= _LARGEST_ERROR * np.square(x).sum() for x, y in zip(wanted, got, strict=False)
            )

        return passes
