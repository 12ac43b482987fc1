"""Hand a file to the reader of its format."""

import io
from collections import Counter

import polars as pl
import polars.selectors as cs

from dplib.data.cells import POLARS_ERRORS
from dplib.data.files import JSON_SUFFIXES, PARQUET_SUFFIXES, READ_ERRORS, Source, unreadable
from dplib.data.rows.columns import Rows, Wanted
from dplib.data.rows.dart import read_dart_xml
from dplib.data.rows.delimited import read_delimited, read_pairs
from dplib.data.rows.objects import read_json
from dplib.errors import InputError


def read_rows(source: Source, wanted: Wanted, quoted: bool | None, counts: Counter[str]) -> Rows:
    """The wanted cells of each record, as the file has them."""
    try:
        if source.suffix in PARQUET_SUFFIXES:
            return _read_parquet(source, wanted)
        if source.suffix == ".xml":
            return read_dart_xml(source.stream.read(), source.name, wanted)
        with io.TextIOWrapper(source.stream, encoding="utf-8-sig") as stream:
            text = stream.read()
        if source.suffix in JSON_SUFFIXES:
            return read_json(text, source.name, wanted)
        if source.suffix == ".txt" and "||" in text.lstrip().partition("\n")[0]:
            return read_pairs(text, source.name, wanted, counts)
        return read_delimited(text, source.name, source.suffix, wanted, quoted, counts)
    except UnicodeDecodeError:
        problem = InputError(f"{source.name}: is not UTF-8 text. Save it in UTF-8.")
    except (*READ_ERRORS, *POLARS_ERRORS) as error:
        problem = unreadable(source.name, error)
    raise problem


def _read_parquet(source: Source, wanted: Wanted) -> Rows:
    table = pl.scan_parquet(source.stream.read())
    names = table.collect_schema().names()
    positions = wanted.locate(names, source.name)
    used = cs.by_index(range(len(positions)))
    positions += wanted.rest(names)
    table = table.select(pl.nth(position).alias(str(i)) for i, position in enumerate(positions))
    cells = table.with_columns((cs.binary() & used).cast(pl.String)).collect()
    return Rows("row", enumerate(map(list, cells.iter_rows()), 1), names=names)
