"""Imports a decoder as its exporters write it, with an entry for each of a few numbers of tokens."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offramp.errors import GraphError, OfframpError
from offramp.frontends.options import DeclaredShape, ImportOptions
from offramp.frontends.streams.cache import MASK, POSITIONS, with_cache
from offramp.ir import Array, Module, evaluate
from offramp.messages import silent

TOKENS, PAST = "input_ids", "past_key_values."
# A run of any length is cut into these, widest first. The widest shares one pass over the weights among many tokens.
WIDTHS = (32, 4, 1)
_CACHED_BRANCH = "use_cache_branch"  # of Optimum's merged decoders
_LARGEST_ERROR = 1e-5  # as a share of the outputs' power: float rounding stays far below it


@dataclass(frozen=True)
class Decoder:
    """`in_place` says that the model writes its new rows inside the past, which may be longer than what it holds."""

    load: Callable[[ImportOptions], Module]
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
        probed = widths[-2:][0]
        start = self._at(probed, 0, probed, {})  # an empty past fits whatever its other extents are
        ends = dict(zip(start.output_names, start.outputs, strict=True))
        shapes = {past: ends[name].shape for name, past in self.pairs.items()}
        if not any(len(shape) == 4 and shape[2] == probed for shape in shapes.values()):
            raise OfframpError("context needs keys and values in the shape [batch, heads, tokens, depth]")
        whole = {width: self._at(width, context, context + (0 if self.in_place else width), shapes) for width in widths}
        references = [start, self._at(probed, context - probed, context, shapes)]
        for fuse in (True, False):
            try:
                entries = {width: with_cache(module, TOKENS, self.pairs, fuse) for width, module in whole.items()}
            except GraphError:
                continue
            if all(self._agrees(entries[probed], reference) for reference in references):
                if not any(node.op == "cached_attention" for node in entries[probed].main.nodes):
                    self.options.notify("its attention is not plainly causal, so every run reads the whole cache")
                return list(entries.values())
        raise OfframpError(
            "the model takes its positions or its mask from the length of its past, so a cache of a fixed size would "
            "change its results; export it with the inputs position_ids and attention_mask"
        )

    def _at(self, width: int, past: int, mask: int, caches: Mapping[str, tuple[int, ...]]) -> Module:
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
            )
        )

    def _agrees(self, entry: Module, reference: Module) -> bool:
        """Runs both on random tokens and a random past. What the cache holds past its valid rows must not matter."""
        random, pasts = np.random.default_rng(0), list(self.pairs.values())
        held, width = reference.inputs[pasts[0]].shape[2], entry.inputs[TOKENS].size
        caches = [random.standard_normal(array.shape, np.float32) for array in entry.state[1:]]
        feed: dict[str, Array] = {
            name: random.standard_normal(port.shape) if port.dtype.startswith("float") else np.ones(port.shape)
            for name, port in reference.inputs.items()
        }
        feed |= {TOKENS: np.arange(width) % 4, **dict.fromkeys(POSITIONS, held + np.arange(width))}
        for name, cache in zip(pasts, caches, strict=True):
            cache[...] = cache.astype(reference.inputs[name].dtype)
            feed[name] = cache.reshape(-1, entry.context, cache.shape[1])[:, :held]
        feed = {name: feed[name].astype(port.dtype).reshape(port.shape) for name, port in reference.inputs.items()}
        try:
            wanted = evaluate(reference.main, list(feed.values()))
        except GraphError as error:
            raise OfframpError(
                f"the model cannot take {held + width} tokens ({error}); give a smaller context"
            ) from None
        got = evaluate(entry.main, [*(feed[name] for name in entry.input_names), np.array([held], np.int32), *caches])
        pairs = ((x[:, -1:].astype(float), y) for x, y in zip(wanted[: len(entry.output_names)], got, strict=False))
        return all(np.square(x - y).sum() <= _LARGEST_ERROR * np.square(x).sum() for x, y in pairs)
