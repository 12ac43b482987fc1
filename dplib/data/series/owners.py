"""Find whose each reading is, in any layout."""

from collections import Counter
from dataclasses import replace
from functools import partial

import polars as pl

from dplib.data.ids import (
    ROUNDED_ID,
    Roster,
    are_rounded,
    are_rounded_floats,
    digits_in_full,
    unquoted,
)
from dplib.data.io.parse_cache import ParseCache, trimmed
from dplib.data.series.header import Chunk, Layout
from dplib.errors import InputError


class Owners:
    """Each id is read once, however many rows and files have it."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._unseen: list[pl.Series] = []
        self._ids = ParseCache(self._read)
        self._header: Layout | None = None
        self._columns: dict[int, str] = {}

    def assign(
        self, chunk: Chunk, times: pl.DataFrame, counts: Counter[str]
    ) -> tuple[Chunk, pl.DataFrame]:
        """The chunk without what is nobody's, and its times with each row's `unit`."""
        if chunk.layout.ids:
            return self._with_unit_columns(chunk, counts), times
        if (position := chunk.layout.unit) is None:
            return chunk, times.with_columns(unit=pl.lit("", pl.Categorical))
        keys = times.with_columns(unit=self._of_rows(chunk, position))
        if not keys["unit"].has_nulls():
            return chunk, keys
        counts["unowned_rows"] += keys["unit"].null_count()
        is_owned = keys["unit"].is_not_null()
        return replace(chunk, cells=chunk.cells.filter(is_owned)), keys.filter(is_owned)

    def _read(self, text: pl.Series) -> pl.DataFrame:
        self._unseen.append(text)
        names = as_names(text)
        units = self._roster.units(names).cast(pl.Categorical)
        facts = {"is_named": names.is_not_null(), "is_rounded": are_rounded(unquoted(names))}
        return pl.DataFrame({"unit": units, "digits": digits_in_full(names), **facts})

    def _of_rows(self, chunk: Chunk, position: int) -> pl.Series:
        cells, self._unseen = chunk.column(position), []
        text = _as_text(cells)
        rows = self._ids.rows_of(text)
        parsed = self._ids.parsed
        if not (is_named := parsed["is_named"].gather(rows).fill_null(False)).all():
            raise InputError(
                f"{chunk.place((~is_named).arg_true()[0], position)}: the unit's id is empty. "
                "Every row must say whose it is: fill it in, or remove the row."
            )
        if cells.dtype.is_float() and (is_rounded := are_rounded_floats(cells)).any():
            raise InputError(f"{chunk.place(is_rounded.arg_true()[0], position)}: {ROUNDED_ID}")
        # Whether an id like 1.5e+07 is exact is decided for each file that has it.
        self._roster.note_digits(parsed["digits"].gather(rows), chunk.file)
        if self._unseen or parsed["is_rounded"].any():
            firsts = rows.arg_unique()
            is_new = text.gather(firsts).is_in(pl.concat([text.clear(), *self._unseen]).implode())
            firsts = firsts.filter(is_new | parsed["is_rounded"].gather(rows.gather(firsts)))
            ids, lines = as_names(text.gather(firsts)), chunk.cells["line"].gather(firsts)
            # The roster outlives the chunk, and must not keep its cells in memory.
            empty = replace(chunk, cells=pl.DataFrame(), text="")
            place = partial(empty.place_of_line, position=position)
            self._roster.refuse_nobodies(ids, lines, place)
            self._roster.add(ids, lines, place, chunk.file)
        return parsed["unit"].gather(rows)

    def _with_unit_columns(self, chunk: Chunk, counts: Counter[str]) -> Chunk:
        layout, file = chunk.layout, chunk.file
        if layout is not self._header:
            self._header = layout
            ids, positions = pl.Series(layout.ids), pl.Series(layout.values)

            def place(position: int) -> str:
                return f"{file}, column {position + 1}"

            self._roster.refuse_nobodies(ids, positions, place)
            self._roster.add(ids, positions, place, file)
            units = zip(layout.values, self._roster.units(ids), strict=True)
            self._columns = {position: unit for position, unit in units if unit is not None}
            counts["other_columns"] += len(ids) - len(self._columns)
            if not self._columns:
                raise InputError(f"{file}: no column is left for a unit. Check its header.")
        owned = replace(layout, values=[*self._columns], ids=[*self._columns.values()])
        return replace(chunk, layout=owned)


def as_names(cells: pl.Series) -> pl.Series:
    """Ids or groups as trimmed text, null where they are empty."""
    names = trimmed(_as_text(cells))
    # An accent may be typed as one character or as two.
    return names.str.normalize("NFC") if names.str.contains("[^[:ascii:]]").any() else names


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        # pandas turns whole-number ids into floats; the household stays the same one.
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String)
