"""Pass a large table along in parts: make the next part early, and write each to Parquet."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

PART_ROWS = 1_000_000
_Part = TypeVar("_Part")


def prefetch(parts: Iterable[_Part]) -> Iterator[_Part]:
    """The same parts in the same order, each made in a thread while the one before is used."""
    source = iter(parts)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, source, None)
        while (part := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield part


def in_parts(table: pl.DataFrame | pl.LazyFrame) -> Iterable[pl.DataFrame]:
    """A table that is in memory is its own single part."""
    if isinstance(table, pl.DataFrame):
        return [table]
    return table.collect_batches(chunk_size=PART_ROWS)


def is_among(units: pl.Series, chosen: Callable[[str], bool]) -> pl.Series:
    """Which rows are of chosen units, asking once for each stretch of one unit's rows."""
    lengths, names = units.rle().struct.unnest()
    return pl.Series(np.repeat(np.fromiter(map(chosen, names), bool), lengths.to_numpy()))


@contextmanager
def parquet_writer(
    path: Path, metadata: Mapping[str, str] | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Append parts of a table of series to a file, which appears only if all goes well.

    The `metadata` is written last, so the caller may fill it meanwhile.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    writer: Any = None

    def as_arrow(column: pl.Series) -> Any:
        if column.dtype != pl.String:
            return column.to_arrow()
        # Ids and groups come in long stretches, which need not be repeated for each row.
        lengths, texts = column.rle().struct.unnest()
        distinct = pa.array(texts.to_list(), pa.string()).dictionary_encode()
        return distinct.take(np.repeat(np.arange(len(texts)), lengths.to_numpy()))

    def write(part: pl.DataFrame) -> None:
        nonlocal writer
        table = pa.table({column.name: as_arrow(column) for column in part})
        writer = writer or stack.enter_context(
            pq.ParquetWriter(
                partial,
                table.schema,
                compression="lz4",
                use_dictionary=[column.name for column in part if column.dtype == pl.String],
                column_encoding={"time": "DELTA_BINARY_PACKED"},
                write_statistics=False,
                store_schema=False,
            )
        )
        if part.height:
            writer.write_table(table)

    partial = path.with_suffix(".partial")
    try:
        with ExitStack() as stack:
            yield write
            if metadata:
                writer.add_key_value_metadata(metadata)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
