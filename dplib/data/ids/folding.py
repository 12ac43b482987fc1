"""Reduce an id to what no export changes. The result depends on that id alone."""

import re
from collections.abc import Callable
from decimal import Decimal

import polars as pl

_GROUPED = r"^[+-]?[1-9][0-9]{0,2}(?:(?:[, '][0-9]{3})+|(?:\.[0-9]{3}){2,})$"
_NUMBER = r"^[+-]?[0-9]{1,40}(?:[.,][0-9]{0,40})?(?:E[+-]?0?[0-9]{1,2})?$"


def with_plain_spaces(ids: pl.Series) -> pl.Series:
    return ids.str.replace_all(r"\s+", " ")


def unquoted(ids: pl.Series) -> pl.Series:
    """Without what tells a spreadsheet that a cell is text: '1001, ="1001" or "1001"."""
    bare = ids.str.replace(r"""^(?:'?=?"+(.*?)"+|'(.*)'|['\x{2019}](.*))$""", "${1}${2}${3}")
    return bare.str.strip_chars()


def _in_capitals(ids: pl.Series) -> pl.Series:
    """Most ids have capitals or no letters, and so keep their side of the split."""
    return ids.str.normalize("NFKC").str.to_lowercase().str.to_uppercase().str.strip_chars()


def _without_zeros(ids: pl.Series) -> pl.Series:
    return ids.str.replace(r"^([+-]?)0+([0-9])", "${1}${2}")


def _as_numbers(ids: pl.Series) -> pl.Series:
    is_number = ids.str.contains(f"{_GROUPED}|{_NUMBER}") & ~ids.str.contains("^[0-9]+$")
    spelt = ids.filter(is_number).unique()
    return ids.replace(spelt, pl.Series(map(_in_full, spelt), dtype=pl.String))


def _in_full(number: str) -> str:
    if re.match(_GROUPED, number):
        number = re.sub("[,. ']", "", number)
    whole, _, fraction = f"{Decimal(number.replace(',', '.')):f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").removesuffix(".")


_STEPS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "the kind or number of its spaces": with_plain_spaces,
    "a spreadsheet's quoting": unquoted,
    "letter case or width": _in_capitals,
    "leading zeros": _without_zeros,
    "how its number is written (a point, an exponent, a sign or thousands)": _as_numbers,
}


def folded_ids(ids: pl.Series) -> pl.Series:
    """One spelling for all the ways to write each id."""
    for step in _STEPS.values():
        ids = step(ids)
    return ids


def other_readings(ids: pl.Series) -> pl.Series:
    """1.010 folds as a fraction and 7,000 as thousands. This is the other way, or else null."""
    parts = unquoted(ids).str.extract_groups(r"^([1-9][0-9]{0,2})([.,])([0-9]{3})$").struct.unnest()
    whole, mark, rest = parts
    return _as_numbers(whole + mark.replace({".": ",", ",": "."}) + rest)


def difference(one: str, other: str) -> str:
    """In words, what sets apart two ids that fold to the same."""
    pair = pl.Series([one, other])
    return next(name for name, step in _STEPS.items() if (pair := step(pair)).n_unique() == 1)
