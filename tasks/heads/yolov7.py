"""YOLOv7 exported with its suppression, whose rows begin with the image's place in the batch."""

from offramp.tasks.heads.evidence import Evidence
from offramp.tasks.heads.head import Head, Match
from offramp.tasks.heads.rows import match_listed, only_table


def _match(evidence: Evidence) -> Match | None:
    table = only_table(evidence)
    if not table or table.width != 7 or not table[:1].within(0, 0).all():
        return None
    return match_listed(evidence, table[1:5], table[6:], table[5:6], table[:0])


HEAD = Head("[N, 7]: image, corners, class and score", _match)
