"""Keep any one unit from deciding which column is what.

A guess needs no confirming if each of two halves of the units gives it too. A unit is in only one
half, so two files that differ by it, and that both need no confirming, have the same guess.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from zlib import crc32

import polars as pl

from dplib.data.io.column_profile import Column
from dplib.errors import InputError
from dplib.workspace.proposal.draft import Draft


def halves(columns: list[Column], owners: Sequence[str | None] | None) -> list[list[Column]]:
    """The rows of each. Without `owners`, a record goes by its cells."""
    if owners is None:
        lasting = (each.cells for each in columns if not each.has_name_of_ids)
        owners = ["".join(sorted(row)) for row in zip(*lasting, strict=True)]  # in any order
    is_odd = pl.Series([bool(crc32((each or "").encode()) % 2) for each in owners])
    return [
        [Column(each.name, each.cells.filter(rows)) for each in columns]
        for rows in (is_odd, ~is_odd)
    ]


def doubt_unless_shared(
    draft: Draft,
    keys: Sequence[str],
    parts: list[list[Column]],
    guess: Callable[[Draft, list[Column]], None],
) -> None:
    """Leave unconfirmed each of the `keys` that `guess` sets otherwise on some part."""
    for part in parts:
        trial = Draft(draft.path, draft.given, ask=None)
        with suppress(InputError):  # an open question is no agreement
            if len(part[0].cells):
                guess(trial, part)
        for key in keys:
            if draft.get(key) not in (None, trial.get(key)):
                draft.doubt(key)
