"""Read Weka's ARFF, dense or sparse, through liac-arff."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import arff

from dplib.data.io.files import Source
from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

_START = re.compile(r"(?i)\s*+(%.*\s*+)*+@relation\s")
_KEYWORD = re.compile(r"^\s*(@\w+)\s+")
# The library knows no dates, and would round long ids, so these types are read as text.
_TYPED = re.compile(
    r"""(?i)(@attribute (?:'.*?'|".*?"|\S+))\s++(?:(?:numeric|real|integer)\b|date\b).*"""
)


def open_arff(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    if _START.match(source.head) or (source.suffix == ".arff" and source.head.startswith("%")):
        with source.text() as lines:
            yield ArffTable(source, lines, spec, dialect)


class ArffTable(Table):
    """A cell that a sparse row leaves out is 0, or the first value of a nominal attribute."""

    counted_in = "line"

    def __init__(
        self, source: Source, lines: io.TextIOBase, spec: ColumnSpec, dialect: Dialect
    ) -> None:
        self._line, self._allowance, content = 0, source.allowance, None
        with _without_library_text():
            content = arff.load(self._counted(lines), return_type=arff.DENSE_GEN)
        if content is None:
            raise InputError(
                f"{source.name}, line {self._line}: the ARFF header is not valid. It needs "
                "@relation, an @attribute of its own name for each column, and @data. Relational "
                "attributes are not read."
            )
        super().__init__(source.name, [name for name, _ in content["attributes"]], spec, dialect)
        self._data = content["data"]

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        with _without_library_text():
            for cells in self._data:
                self._allowance.add(len(cells), "cells")
                yield self._line, [cells[position] for position in positions]
            return
        raise InputError(
            f"{self.file}, line {self._line}: should have {len(self.names)} cells, each as its "
            "@attribute declares it. Put quotes around a value with spaces or commas, and write ? "
            "for a missing one."
        )

    def _counted(self, lines: io.TextIOBase) -> Iterator[str]:
        for line in lines:
            self._line += 1
            self._allowance.add(1, "rows")
            if line.lstrip().startswith("@"):
                line = _KEYWORD.sub(r"\1 ", line.rstrip())
                line = f"{typed[1]} string" if (typed := _TYPED.match(line)) else line
            yield line


@contextmanager
def _without_library_text() -> Iterator[None]:
    """Suppress the library's errors, which quote the content, and let the stream's pass."""
    try:
        yield
    except (InputError, UnicodeError):
        raise
    except (arff.ArffException, ValueError, IndexError, csv.Error):
        pass
