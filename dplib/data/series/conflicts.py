"""Find what tells apart the rows that one unit has for one time, so that they are not averaged."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import Chunk
from dplib.data.series.meters import UNNAMED
from dplib.data.series.readings import as_names
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

MOST_KINDS = 20
_SAMPLED_TIMES, _ODD_HOURS, _TOTAL_FACTOR, _FEWEST_OTHERS = 2000, 2, 3, 6
_HOUR = 3_600_000_000
_YEAR = 366 * 24 * _HOUR
_AMOUNT_OR_TIME = r"^\W*\d*[.,]\d+\W*$|\d:\d\d|\d{4}[-/.]\d|\d[-/.]\d{4}"
_FILE = ""  # stands for the file among the columns that may tell rows apart
_KEYS = ["unit", "meter", "time"]  # of one reading


class MixedRowsError(InputError):
    """Rows of several kinds. Only `dplib init` shows `kinds`, which the message never quotes."""

    column = ""  # none if it is the files that tell the rows apart
    meter = ""  # a column that may name the meters of a unit
    kinds: tuple[list[str], ...] = ()  # each is values of `column` that could be read together


@dataclass(frozen=True)
class Conflicts:
    """Times at which one unit has differing readings, but for the hour that a clock repeats."""

    times: np.ndarray
    are_grave: bool  # too many to be slips, or one of the readings is the size of a total


def find_conflicts(times: np.ndarray, values: np.ndarray) -> Conflicts | None:
    """From one channel's usable readings, in order of time."""
    differs = (times[1:] == times[:-1]) & (values[1:] != values[:-1])
    found = np.unique(times[1:][differs])
    at = pl.Series(found).cast(pl.Datetime("us")).dt
    # Nearly all clocks go back early on a Sunday. Any others count among the odd hours.
    is_autumn = (at.weekday() == 7) & at.month().is_in([3, 4, 9, 10, 11])
    found = found[~(is_autumn & at.hour().is_between(1, 3)).to_numpy()]
    if not found.size:
        return None
    are_many = len(np.unique(found // _HOUR)) > _ODD_HOURS * (1 + np.ptp(times) // _YEAR)
    among = np.isin(times, found)
    own, others = np.abs(values[among]), np.abs(values[~among])
    has_total = len(others) >= _FEWEST_OTHERS and own.max() > _TOTAL_FACTOR * others.max()
    return Conflicts(found[:_SAMPLED_TIMES], bool(are_many or has_total))


def refuse_mixed_rows(
    rows: pl.DataFrame,
    values: dict[str, Counter[str]],
    are_grave: bool,
    is_one_series: bool,
    format: SeriesFormat,
) -> None:
    """Refuse the `rows_in_conflict` if they are grave, or if a column gives the kind of each."""
    if rows.is_empty():
        raise InputError("The files changed while they were read. Run the command again.")
    times = rows.n_unique(_KEYS)
    gains = {name: rows.n_unique([*_KEYS, f"cell:{name}"]) - times for name in values}
    in_other_files = gains.pop(_FILE)
    # Costs and times differ whenever the readings do, and no `where` could list them.
    columns = [c for c in gains if gains[c] and not _has_amounts(rows[f"cell:{c}"])]
    kinds = [c for c in columns if len(values[c]) <= min(MOST_KINDS, values[c].total() / 2)]
    if not (kinds or are_grave):
        return
    place = f"{rows['place'][0]}: there are several differing readings for one time"
    # A column of ids gains far more than a column of kinds that happens to differ too.
    best = max(columns, key=lambda c: (gains[c] * (4 if c in kinds else 1), c in kinds), default="")
    meter = _likely_meter(rows, {name: gains[name] for name in columns}, format)
    as_meter = (
        f" If {meter!r} names a unit's several meters, whose readings add up, set `meter: {meter}`."
        if meter
        else ""
    )
    if best in kinds:
        as_unit = " If it names people, this is not a single series: put it in `unit`."
        error = MixedRowsError(
            f"{place}, and the column {best!r} tells them apart. Choose the rows to read, like "
            f"`where: {{{best}: VALUE}}`.{as_meter if format.unit else as_unit}"
        )
        together = rows.group_by(_KEYS).agg(pl.col(f"cell:{best}").unique())[:, -1]
        error.column, error.kinds = best, group_kinds(values[best], together.unique().to_list())
        error.meter = meter
        raise error
    # Each home's file may have the same id, such as that of a sensor.
    are_homes = is_one_series and not format.layout and in_other_files >= max(gains.get(best, 0), 1)
    if are_homes:
        raise MixedRowsError(
            f"{place}, in different files. If each file is another unit's, set `layout: "
            "file-per-unit`. If each folder is, set `layout: folder-per-unit`. Then put a word "
            "for who is protected in `unit`."
        )
    problem = f"{place}, {_explain(best, [*filter(gains.get, gains)], in_other_files, format)}"
    if not meter:
        raise InputError(problem)
    error = MixedRowsError(problem + as_meter)
    error.column = error.meter = meter
    raise error


def _likely_meter(rows: pl.DataFrame, gains: dict[str, int], format: SeriesFormat) -> str:
    """The column that best tells the rows apart with values that recur, as a row's id does not."""
    if format.is_wide or not format.unit:
        return ""
    recurring = [c for c in gains if 2 * rows.n_unique(["unit", f"cell:{c}"]) <= rows.height]
    return max(recurring, key=gains.__getitem__, default="")


def _explain(best: str, differing: list[str], in_other_files: int, format: SeriesFormat) -> str:
    if format.is_wide or not format.unit:
        remedy = "Remove `layout`, and name" if format.is_wide else "Name"
        column = f"{best!r}, which" if best else "that"
        return (
            f"so this is not a single series. {remedy} the column {column} tells the series apart"
            f"{',' if best else ''} in `unit`, or remove the rows that are no readings."
        )
    if in_other_files:
        is_by_name = format.layout == "file-per-unit"
        return "in different files. Keep one export of each period" + (
            ". Files of one name are one unit's; if each folder is a unit, set `layout: "
            "folder-per-unit`."
            if is_by_name
            else ", and of one kind of reading."
        )
    if differing:
        return (
            f"which differ in the column {best or differing[0]!r}. Remove the rows that are totals "
            "or repeats, or choose rows with `where`."
        )
    return "and no column tells them apart. Remove the rows that are totals or another meter's."


def _has_amounts(cells: pl.Series) -> bool:
    return 2 * cells.str.contains(_AMOUNT_OR_TIME).sum() > len(cells)


def rows_in_conflict(
    scanned: Iterable[tuple[Chunk, pl.DataFrame]],
    found: dict[tuple[str, int], Conflicts],
    format: SeriesFormat,
) -> tuple[pl.DataFrame, dict[str, Counter[str]]]:
    """Those rows with their unused cells, and the first few values of each unused column.

    `found` has the conflicts by the unit's id and the meter's code.
    """
    wanted = pl.concat(
        pl.DataFrame({"unit": unit, "time": each.times}).with_columns(meter=pl.lit(code, pl.Int64))
        for (unit, code), each in found.items()
    ).cast({"unit": pl.Categorical, "time": pl.Datetime("us")})
    values: dict[str, Counter[str]] = defaultdict(Counter, {_FILE: Counter()})
    parts, others = [pl.DataFrame()], {*map(fold, format.other_columns)}
    for chunk, readings in scanned:
        layout = chunk.layout
        spare = {
            name: as_names(chunk.column(at)).fill_null("")
            for at, name in enumerate(layout.names)
            # With a column for each unit, any other name may be an id.
            if name and str(at) in chunk.cells and at not in layout.readings_from
            if not layout.ids or fold(name) in others
        }
        for name, cells in spare.items():
            if len(values[name]) <= MOST_KINDS:
                counted = cells.alias("cell").value_counts(sort=True).head(MOST_KINDS + 1)
                values[name].update(dict(counted.rows()))
        if not format.meter:
            readings = readings.with_columns(meter=pl.lit(UNNAMED, pl.Int64))
        rows = readings.join(wanted, on=_KEYS, how="semi").sort("row")
        if rows.height:
            own = {f"cell:{name}": cells.gather(rows["row"]) for name, cells in spare.items()}
            own[f"cell:{_FILE}"] = pl.repeat(chunk.file, rows.height, eager=True)
            place = pl.lit(chunk.place(rows["row"][0], layout.time[0]))
            parts.append(rows.select(*_KEYS, place=place, **own))
    rows = pl.concat(parts, how="diagonal")
    absent = {f"cell:{name}": pl.lit("") for name in values if f"cell:{name}" not in rows}
    return rows.with_columns(**absent).fill_null("") if rows.height else rows, values


def group_kinds(counts: Counter[str], together: list[list[str]]) -> tuple[list[str], ...]:
    """Sets of values that never share a time, such as the imports by day and by night."""
    spelt = {fold_label(value): value for value in sorted(counts)}
    clashes = [{*map(fold_label, each)} for each in together]
    by_word: dict[str, set[str]] = defaultdict(set)
    for value in spelt:
        for word in re.findall(r"[^\W_]+", value):
            by_word[word].add(value)

    def largest(sets: list[set[str]]) -> set[frozenset[str]]:
        fit = [each for each in sets if each and all(len(each & clash) < 2 for clash in clashes)]
        return {frozenset(each) for each in fit if not any(each < other for other in fit)}

    groups = largest([*by_word.values(), *({value} for value in spelt)])
    groups |= largest([{*spelt} - {value} for value in spelt])  # all but the totals
    kinds = sorted(sorted(spelt[value] for value in group) for group in groups)
    return tuple(sorted(kinds, key=lambda kind: -sum(counts[value] for value in kind)))
