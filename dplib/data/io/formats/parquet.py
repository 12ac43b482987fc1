"""Read a Parquet file, or a frame, whose columns are typed alike."""

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile

import polars as pl
import polars.selectors as cs

from dplib.data.ids import ROUNDED_ID, are_rounded_floats
from dplib.data.io.allowance import Allowance
from dplib.data.io.files import Source
from dplib.data.io.frames import FRAME
from dplib.data.io.table import Batch, ColumnSpec, DescribeColumn, Dialect, Row, Table, batch_rows
from dplib.errors import InputError

_BATCH_SPEED = 10  # how many times sooner rows are read in batches than one by one


def open_parquet(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    if source.path:
        yield _scanned(source, source.path, spec, dialect)
        return
    with NamedTemporaryFile() as unpacked:  # Parquet is read from its end
        shutil.copyfileobj(source.stream, unpacked)
        unpacked.flush()
        yield _scanned(source, Path(unpacked.name), spec, dialect)


def open_frame(frame: pl.DataFrame, spec: ColumnSpec, dialect: Dialect) -> Table:
    """It is in memory already, so it needs no allowance."""
    # polars cannot stream Python's objects. Like lists, they are refused only where they are used.
    objects = [name for name, kind in frame.schema.items() if kind == pl.Object]
    scan = frame.with_columns(pl.lit([], pl.List(pl.Null)).alias(name) for name in objects).lazy()
    return TypedTable(FRAME, scan, spec, dialect, None)


def _scanned(source: Source, path: Path, spec: ColumnSpec, dialect: Dialect) -> Table:
    return TypedTable(
        source.name, pl.scan_parquet(path, glob=False), spec, dialect, source.allowance
    )


class TypedTable(Table):
    """A table whose cells keep their stored types."""

    counted_in = "row"

    def __init__(
        self,
        name: str,
        scan: pl.LazyFrame,
        spec: ColumnSpec,
        dialect: Dialect,
        allowance: Allowance | None,
    ) -> None:
        self._scan, self._schema, self._allowance = scan, scan.collect_schema(), allowance
        super().__init__(name, self._schema.names(), spec, dialect)
        self._height = scan.select(pl.len()).collect().item()

    def _batches(self, positions: list[int], describe: DescribeColumn) -> Iterator[Batch]:
        if self._allowance:
            self._allowance.add_rows(self._height // _BATCH_SPEED, len(positions))
        dtypes = self._schema.dtypes()
        for position in positions:
            if dtypes[position].is_nested() or dtypes[position] == pl.Duration:
                raise InputError(
                    f"{self.file}, {describe(position)}: holds lists, records or durations. "
                    "Write a number, a time or a text in each cell."
                )
        table = self._scan.select(pl.nth(position).alias(str(position)) for position in positions)
        table = table.with_columns((cs.categorical() | cs.enum() | cs.binary()).cast(pl.String))
        table = table.with_row_index("line", offset=1)
        yield from map(Batch, table.collect_batches(chunk_size=batch_rows(len(positions))))

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        table = self._scan.select(pl.nth(at).alias(str(i)) for i, at in enumerate(positions))
        named = cs.by_index(range(len(self.spec.columns)))
        table, first = table.with_columns((cs.binary() & named).cast(pl.String)), 1
        for cells in table.collect_batches(chunk_size=batch_rows(len(positions))):
            for (key, name), ids in zip(self.spec.columns, cells, strict=False):
                is_float_id = key == "unit" and ids.dtype.is_float()
                if is_float_id and (lost := are_rounded_floats(ids)).any():
                    row = first + lost.arg_true()[0]
                    raise InputError(f"{self.file}, row {row}, column {name!r}: {ROUNDED_ID}")
            if self._allowance:
                self._allowance.add_rows(cells.height, cells.width)
                if (texts := cells.select(cs.string().str.len_bytes().cast(pl.Int64).sum())).width:
                    self._allowance.add(sum(texts.row(0)), "bytes")
            yield from enumerate(map(list, cells.iter_rows()), first)
            first += cells.height
