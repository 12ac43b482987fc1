"""Open each table of some files, and hand it to the reader of its format."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import polars as pl
import polars.selectors as cs

from dplib.data.ids import ROUNDED_ID, are_rounded_floats
from dplib.data.io.cells import POLARS_ERRORS, refuse_too_wide
from dplib.data.io.columns import Rows, Wanted
from dplib.data.io.dart import read_dart_xml
from dplib.data.io.delimited import read_delimited, read_pairs
from dplib.data.io.files import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    READ_ERRORS,
    Source,
    open_sources,
    undecodable,
    unreadable,
)
from dplib.data.io.objects import read_json
from dplib.errors import InputError

MAX_CHARACTERS = 2_000_000_000  # of one file, which is held in memory
MAX_LINE = 10_000_000  # characters; one of twice as many is always noticed


class Dialect(NamedTuple):
    """The keys that say how a file is written."""

    encoding: str | None = None
    quoted: bool | None = None
    decimal: str | None = None


def each_table(
    files: list[Path], wanted: Wanted, spelling: Dialect, counts: Counter[str]
) -> Iterator[tuple[str, Rows]]:
    """The name and the rows of each file, member of an archive, or sheet of a workbook."""
    for file in files:
        for source in open_sources(
            file,
            spelling.encoding,
            absent_from=wanted.absent_from,
            decimal=spelling.decimal,
            counts=counts,
        ):
            counts["files"] += 1
            yield source.name, read_rows(source, wanted, spelling.quoted, counts)


def read_rows(source: Source, wanted: Wanted, quoted: bool | None, counts: Counter[str]) -> Rows:
    """The wanted cells of each record, as the file has them."""
    with wording_errors(source):
        if source.suffix in PARQUET_SUFFIXES:
            return _read_parquet(source, wanted)
        if source.suffix == ".xml":
            return read_dart_xml(source.stream.read(), source.name, wanted)
        text = _read_text(source)
    if source.suffix in JSON_SUFFIXES:
        return read_json(text, source.name, wanted)
    if is_pairs(text, source.suffix):
        return read_pairs(text, source.name, wanted, counts)
    quoted = source.is_sheet or quoted
    return read_delimited(text, source.name, source.suffix, wanted, quoted, counts)


def is_pairs(text: str, suffix: str) -> bool:
    """Whether its lines are `input||target`."""
    return suffix == ".txt" and "||" in text[:100_000].lstrip().partition("\n")[0]


@contextmanager
def wording_errors(source: Source) -> Iterator[None]:
    """A library's own error may quote the content."""
    try:
        yield
    except UnicodeError:
        raise undecodable(source.name) from None
    except (*READ_ERRORS, *POLARS_ERRORS) as error:
        raise unreadable(source.name, error) from None


def _read_text(source: Source) -> str:
    blocks: list[str] = []
    with source.text() as stream:
        while block := stream.read(MAX_LINE):
            if "\n" not in block and len(block) == MAX_LINE and source.suffix not in JSON_SUFFIXES:
                raise InputError(
                    f"{source.name}: a line has over {MAX_LINE:,} characters. Check that it is CSV."
                )
            if len(blocks) * MAX_LINE > MAX_CHARACTERS:
                raise InputError(
                    f"{source.name}: has over {MAX_CHARACTERS:,} characters. Divide it into "
                    "several files."
                )
            blocks.append(block)
    return "".join(blocks)


def _read_parquet(source: Source, wanted: Wanted) -> Rows:
    table = pl.scan_parquet(source.stream.read())
    names = table.collect_schema().names()
    refuse_too_wide(names, source.name)
    positions = wanted.locate(names, source.name)
    used = cs.by_index(range(len(positions)))
    positions += wanted.rest(names)
    table = table.select(pl.nth(position).alias(str(i)) for i, position in enumerate(positions))
    cells = table.with_columns((cs.binary() & used).cast(pl.String)).collect()
    for (key, name), column in zip(wanted.columns, cells, strict=False):
        if key == "unit" and column.dtype.is_float() and (lost := are_rounded_floats(column)).any():
            row = lost.arg_true()[0] + 1
            raise InputError(f"{source.name}, row {row}, column {name!r}: {ROUNDED_ID}")
    return Rows("row", enumerate(map(list, cells.iter_rows()), 1), names=names)
