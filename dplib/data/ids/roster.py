"""Gather the ids of all a data set's files, and refuse those that are not one person's only id.

An id's unit follows from that id and the keys. Other rows can only turn it into an error.
"""

import re
from collections import Counter
from collections.abc import Callable

import polars as pl

from dplib.data.ids.folding import (
    difference,
    folded_ids,
    other_readings,
    unquoted,
    with_plain_spaces,
)
from dplib.data.ids.rounding import ROUNDED_ID, are_rounded, digits_in_full, may_be_exact
from dplib.data.ids.totals import HINT_OF_A_TOTAL, are_only_totals, are_totals
from dplib.data.io.numbers import MISSING
from dplib.errors import InputError
from dplib.params.ids import IdRules

Place = Callable[[int], str]  # points at the id in a line, without quoting it

_WORDS_FOR_NONE = "|".join(map(re.escape, ["", "<na>", "(null)", *MISSING]))
_NO_ID = rf"(?:{_WORDS_FOR_NONE}|[+-]?inf(?:inity)?|#[a-z/0]+[!?])"  # the last, as in #REF!
_HINT_OF_NOBODY = rf"{HINT_OF_A_TOTAL}|^\W*{_NO_ID}\W*$"
_NO_UNIT = "A sum over units is no unit, and would reveal them. Remove such rows, or set"
_ONLY_A_TOTAL = f"the unit's id is a word for a total or an average. {_NO_UNIT} `total_ids: skip`."
_LIKE_A_TOTAL = (
    f"the unit's id has a word for a total or an average. {_NO_UNIT} `total_ids: skip`. If such "
    "ids are people's own, set `total_ids: keep`."
)
_MISSING = (
    "the unit's id is a word for a missing value, so its rows may be anyone's. Fill it in, or set "
    "`missing_ids: skip` to leave such rows out. If it is one unit's real id, set "
    "`missing_ids: keep`."
)


class Roster:
    """Call `add` for each part of each file, and then `check`. An empty id is left as it is."""

    def __init__(self, rules: IdRules) -> None:
        self._rules = rules
        self._places: list[Place] = []
        self._parts: list[pl.DataFrame] = []
        self._longest: Counter[str] = Counter()

    def units(self, ids: pl.Series) -> pl.Series:
        """The unit of each id, or null if its rows are to be left out."""
        rules = self._rules
        units = folded_ids(ids) if rules.similar_ids == "same" else ids
        if not ids.str.contains(_HINT_OF_NOBODY).any():
            return units
        is_nobody = (are_only_totals if rules.total_ids == "keep" else are_totals)(unquoted(ids))
        if rules.missing_ids != "keep":
            is_nobody |= _say_missing(ids)
        return units.clone().set(is_nobody.fill_null(False), None)

    def refuse_nobodies(self, ids: pl.Series, lines: pl.Series, place: Place) -> None:
        """Rows are left out only where a key says so, since an id may just look like nobody's."""

        def refuse(is_wrong: pl.Series, problem: str, **remedies: list[str]) -> None:
            if is_wrong.any():
                raise InputError(f"{place(lines.filter(is_wrong)[0])}: {problem}", remedies)

        if not ids.str.contains(_HINT_OF_NOBODY).any():
            return
        if not self._rules.total_ids:
            bare = unquoted(ids)
            refuse(
                are_totals(bare) & ~are_only_totals(bare), _LIKE_A_TOTAL, total_ids=["skip", "keep"]
            )
            refuse(are_only_totals(bare), _ONLY_A_TOTAL, total_ids=["skip"])
        if not self._rules.missing_ids:
            refuse(_say_missing(ids), _MISSING, missing_ids=["skip", "keep"])

    def add(self, ids: pl.Series, lines: pl.Series, place: Place, file: str) -> None:
        """Note some ids of a file, each with its line."""
        self.note_digits(digits_in_full(ids), file)
        rows = pl.DataFrame({"id": ids, "line": lines.cast(pl.Int64)})
        self._parts.append(rows.with_columns(part=len(self._places), file=pl.lit(file)))
        self._places.append(place)

    def note_digits(self, digits: pl.Series, file: str) -> None:
        """Note how long the numbers are that a file writes in full, by `digits_in_full`."""
        self._longest[file] = max(self._longest[file], digits.to_numpy().max(initial=0))

    def check(self) -> None:
        """Refuse an id that several units may share, and two ids that one unit may have."""
        if not self._parts:
            return
        rows = pl.concat(self._parts, rechunk=True).filter(pl.col("id") != "")
        rows = rows.unique(["id", "file"], keep="first", maintain_order=True)
        rows = rows.filter(self.units(rows["id"]).is_not_null())
        bare = rows.with_columns(id=unquoted(rows["id"]))
        for row in bare.filter(are_rounded(bare["id"])).iter_rows(named=True):
            if not may_be_exact(row["id"], self._longest[row["file"]]):
                raise InputError(f"{self._places[row['part']](row['line'])}: {ROUNDED_ID}")
        if self._rules.similar_ids != "same":
            self._refuse_similar(rows.unique("id", keep="first", maintain_order=True))
        if self._rules.similar_ids != "different":
            self._refuse_ambiguous(rows)

    def spellings(self) -> dict[str, str]:
        """Each unit's id as the files first have it."""
        ids = pl.concat([pl.Series(dtype=pl.String), *(part["id"] for part in self._parts)])
        pairs = zip(self.units(ids).reverse(), ids.reverse(), strict=True)
        return {unit: id for unit, id in pairs if unit is not None}

    def _refuse_similar(self, rows: pl.DataFrame) -> None:
        # Nobody tells two people apart by spaces alone.
        are_different = self._rules.similar_ids == "different"
        keys = (with_plain_spaces if are_different else folded_ids)(rows["id"])
        if (is_first := keys.is_first_distinct()).all():
            return
        pair = rows.filter(keys == keys.filter(~is_first)[0]).head(2)
        first, second = (self._places[part](line) for part, line in pair["part", "line"].rows())
        remedy = "If such ids are one unit's, write each in one way, or set `similar_ids: same`."
        ways = ["same"]
        if with_plain_spaces(pair["id"]).n_unique() > 1:
            remedy += " If they are different units', set `similar_ids: different`."
            ways.append("different")
        raise InputError(
            f"{second}: the unit's id differs only in {difference(*pair['id'])} from that at "
            f"{first}. {remedy}",
            {"similar_ids": ways},
        )

    def _refuse_ambiguous(self, rows: pl.DataFrame) -> None:
        """Even `similar_ids: same` cannot join these, without looking at the other rows."""
        others = other_readings(rows["id"])
        if not others.count():
            return
        keys = folded_ids(rows["id"])
        if (is_taken := others.is_in(keys.implode()).fill_null(False)).any():
            pair = rows.filter(is_taken)[0].vstack(rows.filter(keys == others.filter(is_taken)[0]))
            one, other, *_ = (self._places[part](n) for part, n in pair["part", "line"].rows())
            raise InputError(
                f"{one}: the unit's id has a mark of decimals or of thousands, and may be that at "
                f"{other}. Write each id in one way or, if they are different units', set "
                "`similar_ids: different`.",
                {"similar_ids": ["different"]},
            )


def _say_missing(ids: pl.Series) -> pl.Series:
    return (ids != "") & unquoted(ids).str.contains(f"(?i)^{_NO_ID}$")
