"""Know an id that went through a float. It has lost digits, so several units may share it."""

import re

import polars as pl

EXACT_FLOATS = 2**53  # every whole number below this is a float of its own
ROUNDED_ID = (
    "the unit's id was stored as a rounded number, as spreadsheets do with long ones, so several "
    "units may share it. Export the ids again from their source, as text."
)
_SHORT_POWER = 10  # R writes 100000 as 1e+05; spreadsheets round from 1E+11
_FLOAT = r"^-?(?:\d[.,](\d+)[eE]\+?(\d{1,3})|\d[eE]\+(\d{1,3})|\d{16,}[.,]0+)$"
# Writers that round keep six digits, or pad with zeros.
_SHORTEST = r"^-?[1-9][.,][0-9]{0,3}[1-9][eE]\+?([0-9]{1,3})$"


def is_rounded(id: str) -> bool:
    """True of 8.71680E+17, and not of a code like 12E3. `may_be_exact` can clear some."""
    if not (match := re.match(_FLOAT, id)):
        return False
    decimals, power, bare_power = match.groups()
    if bare_power:
        return int(bare_power) > _SHORT_POWER
    lacks_digits = bool(decimals) and len(decimals) < int(power)
    return lacks_digits or abs(float(id.replace(",", "."))) >= EXACT_FLOATS


def are_rounded(ids: pl.Series) -> pl.Series:
    suspects = ids.filter(ids.str.contains(_FLOAT)).unique()
    return ids.is_in([*filter(is_rounded, suspects)]).fill_null(False)


def may_be_exact(id: str, longest: int) -> bool:
    """True of 1.5e+07 in a file that writes ids of 8 digits in full, and so did not round it."""
    match = re.match(_SHORTEST, id)
    return match is not None and int(match[1]) <= min(_SHORT_POWER, longest - 1)


def digits_in_full(ids: pl.Series) -> pl.Series:
    """The digits of each whole number, or 0. Leading zeros show that one was kept as text."""
    return ids.str.extract(r"^-?([1-9][0-9]*)(?:[.,]0+)?$").str.len_bytes().fill_null(0)


def are_rounded_floats(ids: pl.Series) -> pl.Series:
    """For a column that is stored as floats, whose width says how many digits they keep."""
    return ids.fill_nan(None).abs() >= (2**24 if ids.dtype == pl.Float32 else EXACT_FLOATS)
