"""Read a column of numbers, in any usual notation, and recognise one that numbers the rows."""

import re
from collections.abc import Callable

import polars as pl

from dplib.data.io.evidence import Evidence, FormatEvidence
from dplib.data.io.parse_cache import ParseCache, trimmed
from dplib.errors import InputError
from dplib.params.fields import fold

MISSING = ["null", "na", "n/a", "#n/a", "nan", "none", "?", "-", "--", "\\n"]
# What loggers write for a missing number. As an id or a category, each may be a real value.
NO_READING = ["unavailable", "unknown", "missing", "offline", "no data"]
FORMULA_ERROR = r"^#[a-z/0]+[!?]$"  # such as #DIV/0!, which a workbook gives as an empty cell
_POINT_CELL = re.compile(r"; *-?0\.\d+ *[;\n]")
_SPACES = "[ '\u00a0\u2019\u202f]"


def _pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:{thousands}|{_SPACES})\d{{3}})+)"
    return rf"^[+-]?{whole}(?:{decimal}\d*)?(?:[eE][+-]?\d+)?$"


def _evidence_tests(
    mark: str, sure: Evidence, doubtful: Evidence, other: Evidence
) -> list[tuple[Evidence, pl.Expr]]:
    shows = pl.col("text").str.contains
    two_way = shows(rf"^[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}$")
    # A decimal mark is the last mark in a number, and occurs once.
    one_way = shows(rf"^[^{mark}]*{mark}[^.,]*$") & ~two_way
    return [(sure, one_way), (doubtful, two_way), (other, shows(rf"{mark}\d{{3}}{mark}"))]


# A plain number can show only the first two.
_EVIDENCE_TESTS = [
    *_evidence_tests(r"\.", "point", "point or thousands", "comma"),
    *_evidence_tests(",", "comma", "comma or thousands", "point"),
]


def parse_numbers(
    text: pl.Series, place: Callable[[int], str], decimal: str | None, evidence: FormatEvidence
) -> pl.Series:
    """Return Float64, null where the cell says that it is missing. `place` points at a row."""
    if text.dtype.is_numeric():
        return text.cast(pl.Float64)
    text = text.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    is_odd = numbers.is_null() & text.is_not_null()
    if decimal == "comma":
        is_odd |= text.str.contains(".", literal=True).fill_null(False)
    if decimal is None and not {"point", "point or thousands"} <= evidence.places.keys():
        plain = numbers.is_not_null().arg_true()
        _note_evidence(
            text.gather(plain), lambda at: place(plain[at]), evidence, _EVIDENCE_TESTS[:2]
        )
    if not is_odd.any():
        return numbers
    rows = is_odd.arg_true()
    odd = _read_odd(text.gather(rows), lambda at: place(rows[at]), decimal, evidence)
    return numbers.scatter(rows, odd)


def numbers_or_nulls(text: pl.Series, decimal: str | None) -> pl.Series:
    """Read trimmed cells, with no complaint about those that are no numbers."""
    plain = pl.col("text").cast(pl.Float64, strict=False)
    if decimal == "comma":
        plain = pl.when(~pl.col("text").str.contains(".", literal=True)).then(plain)
    cells = text.str.replace("\u2212", "-", literal=True).to_frame("text")
    return cells.select(pl.coalesce(plain, _parse_grouped(decimal))).to_series()


def note_separator(separator: str, rows: str, file: str, evidence: FormatEvidence) -> None:
    """Semicolons put a point in doubt, unless the `rows`, unused columns included, settle it."""
    if separator == ";":
        evidence.places.setdefault("semicolons", file)
        is_settled = evidence.places.keys() & {"point", "comma", "point in any column"}
        if not is_settled and _POINT_CELL.search(rows):
            evidence.places["point in any column"] = file


def _read_odd(
    cells: pl.Series, place: Callable[[int], str], decimal: str | None, evidence: FormatEvidence
) -> pl.Series:
    """Padded numbers, those with other marks, and words for a missing one."""
    texts = ParseCache(lambda text: trimmed(text).to_frame("text"))
    rows = texts.rows_of(cells)
    text = texts.parsed["text"]

    def first_place(distinct: int) -> str:
        return place((rows == distinct).arg_true()[0])

    if decimal is None:
        _note_evidence(text, first_place, evidence, _EVIDENCE_TESTS)
    numbers = numbers_or_nulls(text, decimal)
    word = text.str.to_lowercase()
    is_missing = word.is_in([*MISSING, *NO_READING]) | word.str.contains(FORMULA_ERROR)
    wrong = numbers.is_null() & ~is_missing.fill_null(True)
    if wrong.any():
        rule = f"with a decimal {decimal} (`decimal`)" if decimal else "without a unit or a note"
        raise InputError(
            f"{place(wrong.gather(rows).arg_true()[0])}: is not a number. "
            f"Write it {rule}, or leave the cell empty."
        )
    return numbers.gather(rows)


def _parse_grouped(decimal: str | None) -> pl.Expr:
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
    # A lone point is a decimal point here too, as it is for numbers that parse as they are.
    has_comma = text.str.contains(",", literal=True)
    either = pl.coalesce(pl.when(has_comma).then(ways["comma"]), ways["point"], ways["comma"])
    return either.cast(pl.Float64, strict=False)


def _note_evidence(
    text: pl.Series,
    place: Callable[[int], str],
    evidence: FormatEvidence,
    tests: list[tuple[Evidence, pl.Expr]],
) -> None:
    for kind, test in tests:
        if kind not in evidence.places:
            found = text.to_frame("text").select(test).to_series()
            if found.any():
                evidence.places[kind] = place(found.arg_true()[0])


_ROW_NUMBER = r"(?i)^(?:row ?)?([0-9]{1,18})(?:[.,]0+)?$"
# Names, once folded, that no lasting key has.
_SURE_NAME = re.compile(r"|unnamed:0(\.\d+)?|(index)?level0|index|idx|row(id|no|nr|num|number)?")
_FEWEST_ROWS = 10
_LATEST_START = 2  # a spreadsheet's first row below its header


def is_named_for_rows(name: str) -> bool:
    """Whether the name says that a column numbers the rows, and not the people."""
    return bool(_SURE_NAME.fullmatch(fold(name)))


def numbers_rows(cells: pl.Series) -> bool:
    """Whether the cells are 1 to n, or start at 0 or 2, in any order."""
    if len(cells) < _FEWEST_ROWS or not re.match(_ROW_NUMBER, cells[0]):
        return False
    numbers = cells.str.extract(_ROW_NUMBER).cast(pl.Int64).sort()
    if numbers.has_nulls() or numbers[0] > _LATEST_START:
        return False
    return bool((numbers.diff().drop_nulls() == 1).all())
