"""Know the name of a sum over units, which would carry each one's data into a second "unit"."""

import re

import polars as pl

_SUMMARY = re.compile(
    r"\w*(total|totaal|gesamt|durchschnitt|mittelwert|gemiddeld)\w*|\w*summen?|summen\w+|sums?"
    r"|suma|somme|averages?|avg|mean|median|moyenne|promedio|aggregated?|maximum|minimum"
)
HINT_OF_A_TOTAL = "(?i)" + re.sub(r"\\w[*+]", "", _SUMMARY.pattern)  # quick, and never misses one
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Within a random code, a short word turns up by chance.
_WORDS = re.compile(r"(?:[^\W\d_a-z]*|[^\W\d_A-Z]*|(?:kWh|[A-Z][^\W\d_A-Z]{2,})+)\d*")
_ONLY_A_TOTAL = (
    r"(?i)^\W*(?:(?:grand|sub|overall)[ _-]?)?"
    r"(?:totals?|totale|totaal|(?:gesamt|zwischen)?summe|(?:ins)?gesamt|sum|average|avg|mean)\W*$"
)


def is_summary(name: str) -> bool:
    """Whether a word of the name is one for a total or an average, as in `TotalFeeder1`."""
    words = re.findall(r"[^\W\d_]+", _CAMEL_HUMP.sub(" ", name))
    return any(_SUMMARY.fullmatch(word.lower()) for word in words)


def are_totals(ids: pl.Series) -> pl.Series:
    """True of `Total`, `Feeder 1 total` and `1001 Average`, and of no address or random code."""

    def is_total(id: str) -> bool:
        return any(_WORDS.fullmatch(part) and is_summary(part) for part in re.split(r"[\W_]+", id))

    suspects = ids.filter(ids.str.contains(HINT_OF_A_TOTAL) & ~ids.str.contains("@"))
    return ids.is_in([*filter(is_total, suspects.unique())])


def are_only_totals(ids: pl.Series) -> pl.Series:
    """Those with no other word, which could make them somebody's name."""
    return ids.str.contains(_ONLY_A_TOTAL)
