"""Chooses which of a model's entry points to import."""

from collections.abc import Sequence

from offramp.frontends.options import ImportOptions, require_known
from offramp.frontends.tflite.reader import Signature

_DEFAULT = "serving_default"


def choose_signature(signatures: Sequence[Signature], options: ImportOptions) -> Signature:
    """The one that the user names, or else `serving_default`, or else the first subgraph, as LiteRT's `invoke` runs."""
    by_key = {signature.key: signature for signature in signatures}
    if options.signature is not None:
        require_known([options.signature], by_key, "signature", "a signature")
        return by_key[options.signature]
    first = next((signature for signature in signatures if signature.subgraph == 0), Signature("", 0, {}, {}))
    chosen = by_key.get(_DEFAULT, first)
    if others := [key for key in by_key if key != chosen.key]:
        used = f"the signature {chosen.key!r}" if chosen.key else "the first subgraph"
        options.notify(
            f"using {used}; the model also has {', '.join(map(repr, others))}: choose with --signature (signature=)"
        )
    return chosen
