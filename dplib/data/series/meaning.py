"""Propose what readings mean: which rows to read, power or energy, and starts or ends."""

import re
import unicodedata
from collections import Counter
from contextlib import closing
from io import StringIO
from typing import Any

import polars as pl
from ruamel.yaml import YAML

from dplib.data.io.files import find_files
from dplib.data.io.reader import open_tables
from dplib.data.io.table import ColumnSpec, Dialect, loose_text
from dplib.data.proposal.draft import Draft, Line
from dplib.data.proposal.preview import ROWS, Column
from dplib.data.proposal.units import belongs_to
from dplib.data.series.conflicts import MOST_KINDS, MixedRowsError
from dplib.errors import InputError
from dplib.params.fields import fold, parse_value

AMOUNT = re.compile(r"\b[kmg]? ?wh\b|energ|consum|consom|usage|verbr(au|ui)[ck]|volume|\bm[3³]\b")
LEVEL = re.compile(r"\b[km]? ?w\b|power|leistung|demand|temp|volt|current|humid|price|pressure")
ENDING = re.compile(r"\b(end|ending|he|until|to|bis|ende|tot|eind|till?|slut|fin|hasta)\b")
STARTING = re.compile(r"start|begin|\b(from|von|van|fra|från|d[ée]but|inicio|desde)\b")
_MEASURE = re.compile(
    r"\b(?:[kmg]? ?w|(?:kilo|mega)?watts?|[km](?:va|var))"
    r"(?P<hours> ?h(?:rs?|ours?)?)?(?P<per> h)?\b"
)
_GAS_OR_WATER = re.compile(r"(?i)therms?|m[3³]|ft[3³]|ccf|gal(lons?)?")
_HOLDS_MEASURES = re.compile(r"unit|uom|measure|mesure|einheit|eenheid|enhe[dt]|unidad")
_HOLDS_KINDS = re.compile(r"regist|channel|type|entity|stream|obis|direction|^unit$")
_SAYS_END = re.compile(r"\b(interval|period|hour) end(ing)?\b|\bend of (interval|period)")
_IMPORT = re.compile(r"import|consum|consom|afname|bezug|verbr|forbrug|delivered|forward")
_EXPORT = re.compile(r"export|inje[ck]t|einspeis|terugl|feed|generat|produ[ck]t|received|reverse")
_FUEL = re.compile(r"\b(gas|gaz|ele[ck]|électr|strom|stroom|water|wasser|eau|heat\b|wärme)")
_METER = re.compile(
    r"((meter|metering point|supply point|z(ä|ae|a)hler|z(ä|ae|a)hlpunkt|compteur|contador) ?"
    r"(id|key|ref|code|serial)?|serial|mpan|mprn|nmi|cups|pdl|prm|ean) ?(no|nr|num|number|nummer)?"
)
_NO_SUM = re.compile(r"temp|volt|humid|price|pressure")
BY_FILE = ["file-per-unit", "folder-per-unit"]


def chosen_columns(draft: Draft) -> list[Column]:
    """The first rows that `where` chooses, which may lie far into the files."""
    first = draft.first_rows
    if not draft.where:
        return Column.all_of(first.names, first.cells)
    names = [name for name in first.names if fold(name)]
    spec = ColumnSpec(where=draft.where).plus("columns", names[:MOST_KINDS])
    dialect = Dialect(draft.get("encoding"), decimal=draft.get("decimal"))
    with closing(open_tables(find_files(draft.path), spec, dialect, Counter())) as tables:
        for table in tables:
            for cells, _ in table.batches([*range(len(table.names))], lambda at: f"cell {at + 1}"):
                rows = cells.drop("line").head(ROWS)
                return Column.all_of(table.names, [[*map(loose_text, each)] for each in rows])
    raise InputError(f"{draft.path}: has a header but no rows. Export it again.")


def find_meter(
    draft: Draft, columns: list[Column], unit: Column | None, parting: str
) -> Column | None:
    """Set `meter` if a unit may have several, and return its column.

    Args:
        draft: The proposal so far.
        columns: The first rows, without the columns of times.
        unit: The unit's column, unless files are the units.
        parting: The name of a column of finer ids that tell apart a unit's rows for one time.
    """
    if "meter" in draft.given:
        return next((c for c in columns if fold(c.name) == fold(str(draft.get("meter")))), None)
    if not draft.get("unit"):
        return None
    adds_up = _add_up(draft, columns, [each for each in columns if each.is_measure])
    adds_by_name = _add_up(draft, columns, columns)
    taken = {*map(fold, draft.where), *_given_names(draft, "values"), *_given_names(draft, "group")}
    columns = [each for each in columns if each is not unit and fold(each.name) not in taken]
    is_by_meter = unit and _METER.fullmatch(unit.words)
    named = [each for each in columns if _METER.fullmatch(each.words) and not is_by_meter]
    found = [c for c in columns if parting and c.name == parting] or [*filter(_holds_ids, named)]
    meter = max(found, key=lambda each: each.distinct) if found and adds_up else None
    # A release shows the key, and only the header can give it without showing a unit's rows.
    by_header = [each.name for each in named if adds_by_name]
    if meter:
        is_by_header = by_header == [meter.name] and not draft.first_rows.is_keyed
        settle = draft.guess if is_by_header else draft.fact
        reason = "a unit's meters are added up; none may measure part of another"
        settle("meter", meter.name, reason)
    elif by_header:
        draft.fact("meter", "none", "a column is named for meters, but its cells are not their ids")
    return meter


def nests_in_unit(draft: Draft, columns: list[Column], name: str) -> bool:
    """Whether a column's values each belong to one unit, as meters do and kinds of row do not."""
    by_name = {each.name: each for each in columns}
    inner, unit = by_name.get(name), by_name.get(draft.get("unit"))
    return bool(name and inner and unit and belongs_to(draft, inner, unit))


def _given_names(draft: Draft, key: str) -> list[str]:
    given = draft.given.get(key) or []
    return [fold(str(name)) for name in (given if isinstance(given, list) else [given])]


def _add_up(draft: Draft, columns: list[Column], numbers: list[Column]) -> bool:
    """Whether the readings of several meters can be added, as temperatures cannot."""
    chosen = [each for each in columns if fold(each.name) in _given_names(draft, "values")]
    values = chosen or [each for each in numbers if AMOUNT.search(each.words)] or numbers
    return not any(_NO_SUM.search(each.words) for each in values)


def _holds_ids(column: Column) -> bool:
    """A column called `meter` may also hold the readings, or words such as import and export."""
    is_reading = column.is_number and 3 * column.distinct > len(column.cells)
    if is_reading and not column.has_name_of_ids:
        return False
    return column.mostly(r"\d") and not column.cells.str.contains(f"(?i){_EXPORT.pattern}").any()


def refuse_unlike_meters(
    draft: Draft, columns: list[Column], unit: Column | None, meter: Column
) -> None:
    """Find meters of gas, water or heat beside those of electricity, whose sum means nothing."""
    for column in columns:
        if not 1 < column.distinct <= MOST_KINDS or fold(column.name) in map(fold, draft.where):
            continue
        if _has_several_fuels(column, unit):
            values = column.filled.unique().sort().to_list()
            error = MixedRowsError(f"The column {column.name!r} has unlike meters. Set `where`.")
            error.column, error.kinds = column.name, (*([value] for value in values), values)
            raise error
    if _has_several_fuels(meter, unit):  # ids are never shown, so they cannot be offered as choices
        raise InputError(
            f"{draft.path}: the ids in the column {meter.name!r} name several fuels in one unit, "
            "which must not be added up. Export one fuel only, or add a column for the fuel and "
            "choose one with `where`."
        )


def _has_several_fuels(column: Column, unit: Column | None) -> bool:
    values = column.filled.unique()
    fuels = {value: match[0] for value in values if (match := _FUEL.search(_words(value)))}
    cells = column.cells.replace_strict(fuels, default=None, return_dtype=pl.String)
    pairs = pl.DataFrame({"fuel": cells, "unit": unit.cells if unit else ""}).drop_nulls()
    return pairs.n_unique() > pairs["unit"].n_unique()


def ask_which_rows(draft: Draft, error: MixedRowsError) -> None:
    """Set `where` or, if each file is another series, `layout`."""
    if not error.column:
        question = (
            "The files have different readings for the same times. Is each file another home or "
            "meter, or is each folder? If they are exports of one home, keep only one for each "
            "period."
        )
        draft.choose("layout", question, BY_FILE)
        return
    if not error.kinds:
        raise InputError(str(error))
    values = pl.Series([value for kind in error.kinds for value in kind])
    column = Column(error.column, values)
    is_named_for_ids = column.has_name_of_ids or column.has_name_of_people
    is_for_kinds = _HOLDS_KINDS.search(column.words)
    if (is_named_for_ids and not is_for_kinds) or column.mostly(r"\d{5}|@"):  # ids are never shown
        raise InputError(str(error))
    question = (
        f"The column {error.column!r} tells apart several kinds of row, which must not be mixed. "
        "Which are the readings to learn from? A release shows your choice."
    )
    earlier = {
        name: [*each] for name, each in draft.where.items() if fold(name) != fold(column.name)
    }
    kinds = (kind if kind[1:] else kind[0] for kind in error.kinds)
    draft.given.pop("where", None)
    answer = draft.choose("where", question, [_flow(earlier | {column.name: k}) for k in kinds])
    draft.given["where"] = parse_value(answer)
    draft.dataset["where"] = Line(draft.given["where"], "as you said")


def _flow(value: Any) -> str:
    yaml, text = YAML(typ="safe"), StringIO()
    yaml.default_flow_style, yaml.width = True, 10_000
    yaml.dump(value, text)
    return text.getvalue().strip()


def refuse_unlike_rows(draft: Draft, columns: list[Column]) -> None:
    """Find kinds of row that share no time: imports and exports, or kWh and Wh."""
    for column in columns:
        if not 1 < column.distinct <= MOST_KINDS or fold(column.name) in map(fold, draft.where):
            continue
        values = column.filled.unique().sort().to_list()
        measures = {value: _measure_in(column, value) for value in values}
        ways: dict[str, Any] = {value: match and match[0] for value, match in measures.items()}
        ways |= {value: value for value in values if _GAS_OR_WATER.fullmatch(value)}
        if len({*ways.values()} - {None}) < 2:
            ways = {value: bool(_EXPORT.search(value.lower())) for value in values}
            if not any(_IMPORT.search(value.lower()) for value in values if not ways[value]):
                continue
        kinds = {way: [value for value in values if ways[value] == way] for way in ways.values()}
        if len(kinds) > 1:
            error = MixedRowsError(f"The column {column.name!r} has unlike rows. Set `where`.")
            error.column, error.kinds = column.name, (*kinds.values(), values)
            raise error


def _words(text: str) -> str:
    return Column(unicodedata.normalize("NFKC", text), pl.Series()).words


def _measure_in(column: Column, cell: str) -> re.Match[str] | None:
    """A bare W may be west or winter, unless its column or its brackets make it a unit."""
    match = _MEASURE.search(_words(cell))
    is_bare = match and match[0].strip() == "w" and not re.search(r"[(\[]W[)\]]", cell)
    return None if is_bare and not _HOLDS_MEASURES.search(column.words) else match


def _is_power(measure: re.Match[str]) -> bool:
    return not measure["hours"] or bool(measure["per"])  # as in kWh/h


def is_level(column: Column) -> bool:
    """By its name, in which a unit of measure outweighs a word like `consumption`."""
    if measure := _MEASURE.search(column.words):
        return _is_power(measure)
    return bool(LEVEL.search(column.words)) and not AMOUNT.search(column.words)


def set_aggregate(draft: Draft, values: list[Column], others: list[Column]) -> bool:
    """Set `aggregate`, and return whether anything in the file says which is right."""
    is_named = any(is_level(each) or AMOUNT.search(each.words) for each in values)
    amounts = [each for each in values if AMOUNT.search(each.words) and not is_level(each)]
    if amounts and any(map(is_level, values)) and draft.get("layout") != "column-per-unit":
        by_name = {each.name: "sum" if each in amounts else "mean" for each in values}
        draft.guess("aggregate", by_name, "by each name: sum for an amount, and mean for a level")
    elif any(map(is_level, values)):
        draft.guess("aggregate", "mean", "a name is that of a level, like power; sum for energy")
    elif is_named:
        draft.guess("aggregate", "sum", "the name is that of an amount; mean for power")
    elif draft.get("unit"):
        draft.guess("aggregate", "sum", "meters mostly give energy; mean for power or temperature")
    else:
        draft.guess("aggregate", "mean", "no name is that of an amount; sum for energy")
    if any(_MEASURE.search(each.words) for each in values):
        return True
    for column in (each for each in others if 0 < each.distinct <= MOST_KINDS):
        found = [_measure_in(column, cell) for cell in column.filled.unique()]
        if all(found) and len(ways := {_is_power(each) for each in found if each}) == 1:
            way, what = ("mean", "power") if ways.pop() else ("sum", "energy")
            # The first rows may be one unit's, so only what the header gives needs no confirming.
            settle = draft.guess if way == draft.get("aggregate") else draft.fact
            settle("aggregate", way, f"{column.name!r} says that the readings are {what}")
            return True
    return is_named


def read_time_marks(draft: Draft, others: list[Column]) -> None:
    """Set `time_marks` if a constant column says what the times are."""
    for column in others:
        if column.distinct == 1 and _SAYS_END.search(_words(column.filled[0])):
            draft.fact("time_marks", "end", f"{column.name!r} says that times are ends")


def ask_what_is_meant(draft: Draft, time: list[Column], doubts_power: bool) -> None:
    """Ask about a file whose times begin one interval after midnight, as the ends of steps do."""
    power = "power such as kW (mean), or energy such as kWh (sum)"
    if not (draft.get("time_marks") or any(STARTING.search(each.words) for each in time)):
        question = (
            "The first time is one interval after midnight, like 00:15. Does each time mark the "
            "end of its interval, or the start?"
        )
        if doubts_power and not draft.can_ask:
            raise InputError(
                f"{question} And are the readings {power}?\nRun dplib init again, with:"
                + "".join(
                    f"\n  --set time_marks={mark} --set aggregate={way}"
                    for mark in ("end", "start")
                    for way in ("mean", "sum")
                )
            )
        draft.choose("time_marks", question, ["end", "start"])
    if doubts_power:
        question = f"The file names no unit of measure. Are the readings {power}?"
        draft.choose("aggregate", question, ["mean", "sum"])
