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


def is_rounded(id: str) -> bool:
    """True of 8.71680E+17, and not of a code like 12E3."""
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


def are_rounded_floats(ids: pl.Series) -> pl.Series:
    """For a column that is stored as floats, whose width says how many digits they keep."""
    return ids.fill_nan(None).abs() >= (2**24 if ids.dtype == pl.Float32 else EXACT_FLOATS)
