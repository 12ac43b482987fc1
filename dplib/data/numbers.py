"""Read a column of numbers, however they are spelt."""

import re
from collections.abc import Callable

import polars as pl

from dplib.data.spelling import Clue, Clues
from dplib.errors import InputError

MISSING = ["null", "na", "n/a", "#n/a", "nan", "none", "?", "-", "--", "\\n"]
_POINT_CELL = re.compile(r"; *-?0\.\d+ *[;\n]")
_SPACES = "[ '\u00a0\u2019\u202f]"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:{thousands}|{_SPACES})\d{{3}})+)"
    return rf"^[+-]?{whole}(?:{decimal}\d*)?(?:[eE][+-]?\d+)?$"


def _two_way(mark: str) -> str:
    return rf"^[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}$"


def parse_numbers(
    text: pl.Series, place: Callable[[int], str], decimal: str | None, clues: Clues
) -> pl.Series:
    """Return Float64, null where the cell says that it is missing. `place` points at a row."""
    if text.dtype.is_numeric():
        return text.cast(pl.Float64)
    text = text.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    if decimal is None:
        _note_clues(text, place, clues)
    unread = numbers.is_null() & text.is_not_null()
    if decimal == "comma":
        unread |= text.str.contains(".", literal=True).fill_null(False)
    if not unread.any():
        return numbers

    rows = unread.arg_true()
    spelt = text.gather(rows).str.replace("\u2212", "-", literal=True)
    respelt = spelt.to_frame("text").select(_respell(decimal)).to_series()
    wrong = respelt.is_null() & ~spelt.str.to_lowercase().is_in(MISSING)
    if wrong.any():
        rule = f"with a decimal {decimal} (`decimal`)" if decimal else "without a unit or a note"
        raise InputError(
            f"{place(rows.filter(wrong)[0])}: is not a number. "
            f"Write it {rule}, or leave the cell empty."
        )
    return numbers.scatter(rows, respelt)


def note_separator(separator: str, rows: str, file: str, clues: Clues) -> None:
    """Semicolons put a point in doubt, unless the `rows`, unused columns included, settle it."""
    if separator == ";":
        clues.places.setdefault("semicolons", file)
        if "point in any column" not in clues.places and _POINT_CELL.search(rows):
            clues.places["point in any column"] = file


def _respell(decimal: str | None) -> pl.Expr:
    text = pl.col("text")
    ways = {
        "comma": pl.when(text.str.contains(_pattern(",", r"\."))).then(
            text.str.replace_all(rf"\.|{_SPACES}", "").str.replace(",", ".", literal=True)
        ),
        "point": pl.when(text.str.contains(_pattern(r"\.", ","))).then(
            text.str.replace_all(f",|{_SPACES}", "")
        ),
    }
    if decimal:
        return ways[decimal].cast(pl.Float64, strict=False)
    # A lone point is a decimal point here too, as it is for numbers that needed no respelling.
    has_comma = text.str.contains(",", literal=True)
    either = pl.coalesce(pl.when(has_comma).then(ways["comma"]), ways["point"], ways["comma"])
    return either.cast(pl.Float64, strict=False)


def _note_clues(text: pl.Series, place: Callable[[int], str], clues: Clues) -> None:
    kinds: list[tuple[Clue, Clue, Clue, str]] = [
        ("point", "point or thousands", "comma", r"\."),
        ("comma", "comma or thousands", "point", ","),
    ]
    for sure, doubtful, other, mark in kinds:
        if sure in clues.places and doubtful in clues.places:
            continue
        if not text.str.contains(mark).any():
            continue
        two_way = text.str.contains(_two_way(mark))
        # A decimal mark is the last mark in a number, and occurs once.
        one_way = text.str.contains(rf"^[^{mark}]*{mark}[^.,]*$") & ~two_way
        repeated = text.str.contains(rf"{mark}\d{{3}}{mark}")
        for clue, found in ((sure, one_way), (doubtful, two_way), (other, repeated)):
            if found.any():
                clues.places.setdefault(clue, place(found.arg_true()[0]))
