"""The one way to open a table, whatever its format and whatever it is read for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dplib.data.io.columns import ColumnSpec
from dplib.data.io.files import Source, open_sources, without_library_errors
from dplib.data.io.formats.dart import open_dart_xml
from dplib.data.io.formats.delimited import open_delimited
from dplib.data.io.formats.json_objects import open_json
from dplib.data.io.formats.parquet import open_parquet
from dplib.data.io.formats.workbooks import WORKBOOK_SUFFIXES, open_workbook
from dplib.data.io.table import Dialect, Table

Opener = Callable[[Source, ColumnSpec, Dialect, Counter[str]], Iterator[Table]]

# Each format's endings and its opener, which yields the file's tables. Where formats share an
# ending, an opener may peek at the stream and yield none, which passes the file to the next one.
# A file that no opener takes is delimited text.
FORMATS: list[tuple[tuple[str, ...], Opener]] = [
    ((".parquet", ".pq"), open_parquet),
    ((".json", ".jsonl", ".ndjson"), open_json),
    ((".xml",), open_dart_xml),
    (WORKBOOK_SUFFIXES, open_workbook),
]


def open_tables(
    files: Iterable[Path], spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """Open in turn each file, each member of an archive, and each sheet of a workbook.

    Args:
        files: The files, which may be compressed.
        spec: The columns to read. They also tell the header from any title above it.
        dialect: What the settings say of how the files are written.
        counts: The quality counts, to which the tables and the skipped rows and sheets are added.

    Yields:
        Tables, each of which is closed when the next is asked for.
    """
    for file in files:
        for source in open_sources(file, dialect.encoding):
            for table in open_source(source, spec, dialect, counts):
                counts["files"] += 1
                yield table


def open_source(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """The table of one unpacked file, or the tables of a workbook."""
    openers = [opener for suffixes, opener in FORMATS if source.suffix in suffixes]
    for opener in (*openers, open_delimited):
        table = None
        for table in without_library_errors(opener(source, spec, dialect, counts), source.name):
            yield table
        if table:
            return
