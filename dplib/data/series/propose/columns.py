"""What the names of a file of readings say, whatever its cells."""

import re

import polars as pl

from dplib.data.ids import are_only_totals
from dplib.data.io.column_profile import Column
from dplib.data.proposal.draft import Draft

WIDE = "column-per-unit"
HOUR_NAME = re.compile(r"hour( ending| beginning)?|hr|he|stunde|heure|hora|time")
_CLOCK_NAME = re.compile(
    rf"{HOUR_NAME.pattern}|(start|end|local|read|reading|interval) time|(uhr)?zeit|tijd"
)
AMOUNT = re.compile(r"\b[kmg]? ?wh\b|energ|consum|consom|usage|verbr(au|ui)[ck]|volume|\bm[3³]\b")
LEVEL = re.compile(r"\b[km]? ?w\b|power|leistung|demand|temp|volt|current|humid|price|pressure")
ABOUT = re.compile(  # what describes a reading, and is none
    r".*\b(status|quality|flag|valid|estimated|type|tariff|units?|uom|group|grouped|zone|season"
    r"|weekday|holiday|comment|note)\b.*|year|month|day|week|hour|minute|day of week"
)
_READING = re.compile(r"(meter )?(value|reading|load|wert|valeur|valor|waarde)s?")
ENDING = re.compile(r"\b(end|ending|he)\b")
_COMMON = r"(?i)^(temp|temperature?|weekday|notes?|comments?|status|quality)$"
NO_METER = re.compile(r"temp\b|temperatur|\bprices?\b")


def trust_the_header(draft: Draft, columns: list[Column], time: list[Column], by_day: bool) -> None:
    """The first rows may all be one unit's, so a guess stands only if the names alone give it."""
    first = next((each for each in columns if each.has_name_of_times), columns[0])
    is_stamp = bool(re.search("time|stamp|tstp|zeit", first.words))
    clocks = [c for c in columns if _CLOCK_NAME.fullmatch(c.words) and not (c is first or is_stamp)]
    rest = [c for c in columns if not (c in time or ABOUT.fullmatch(c.words) or c.has_name_of_ids)]
    named = [each for each in rest if AMOUNT.search(each.words)]
    named = named or [each for each in rest if _READING.fullmatch(each.words)]
    levels = [each for each in rest if LEVEL.search(each.words)]
    named = named or (levels if len(levels) == 1 else [])
    unnamed = [each.name for each in rest]  # all of which may be channels
    # There, the column of times is no unit's, and every other name may be a unit's id.
    is_wide, is_by_name = draft.get("layout") == WIDE, {}
    others = pl.Series(draft.get("other_columns") or (), dtype=pl.String)
    is_by_name["other_columns"] = (are_only_totals(others) | others.str.contains(_COMMON)).all()
    is_by_name["time_marks"] = is_wide or any(ENDING.search(each.words) for each in time)
    is_by_name["time"] = is_wide or time == [first, *clocks[: 0 if by_day else 1]]
    if not (is_wide or by_day):
        is_by_name["values"] = draft.get("values") == ([each.name for each in named] or unnamed)
    has_label = any(each.has_name_of_labels for each in rest)
    is_by_name["kind"] = "time" in draft.given or not has_label
    for key, stands in is_by_name.items():
        draft.facts = [each for each in draft.facts if each != key]
        if key in draft.dataset and not stands:
            draft.doubt(key)
