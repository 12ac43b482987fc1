"""Tell a code book, which publishers pack beside their data, from a file of data."""

import copy
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from dplib.data.io.files import Source
from dplib.data.io.table import SEPARATORS, ColumnSpec, Table
from dplib.errors import InputError
from dplib.params.fields import fold

_MAX_BYTES = 2_000_000
_DOCUMENT = re.compile(r"\.(names|info|docx?|rtf)$")
_NAME = re.compile(
    r"code.?(book|buch|list)|diction|diccion|data.?dict|mapping|look.?up|meta.?data|schema|glossar"
    r"|variable|attribute|descri[pc]|beschreibung|documentation|legend|citation|change.?log|manifest"
    rf"|datapackage|^(index|about|info|codes|columns|fields)(\.txt|\.csv)?$|{_DOCUMENT.pattern}"
)
# Two columns, of which the second explains the first.
_HEADER = re.compile(
    rf'(?i)[^{SEPARATORS}\n]*(id|code|key|value|variable|column|field|name)"?[{SEPARATORS}]'
    r' ?"?(description|meaning|definition|explanation)"?\s*\n'
)
_JSON_KEY = re.compile(r'"([^"\n]+)"\s*:\s*(?![\s{])')  # whose value is no description
_FIRST_CELL = re.compile(rf'(?m)^"?([^{SEPARATORS}:"\n]+)')


def seems_code_book(source: Source, spec: ColumnSpec) -> bool:
    """By its name, by its header, or because its lines begin with the names of the columns."""
    listed = {*map(fold, _FIRST_CELL.findall(source.head))}.intersection(map(fold, spec.names))
    lists_columns = len(listed) > max(len(spec.names) / 2, 1)
    is_like = _NAME.search(source.base_name) or _HEADER.match(source.head) or lists_columns
    return bool(is_like) and source.size <= _MAX_BYTES


def without_code_books(
    sources: Iterator[Source],
    spec: ColumnSpec,
    open_source: Callable[[Source], Iterator[Table]],
    counts: Counter[str],
) -> Iterator[Source]:
    """Skip, count and name each file that seems a code book and lacks the columns.

    Any other file is passed on, so that data with other columns is refused and never lost.
    """
    skipped: list[str] = []
    first: Source | None = None
    has_data = False
    for source in sources:
        if seems_code_book(source, spec):
            trial, source = _two_copies(source)
            if not _has_columns(trial, spec, open_source):
                skipped.append(source.name)
                first = first or source
                continue
        has_data = True
        yield source
    if first and not has_data:  # then the keys are wrong, and reading it says which
        yield first
    counts["skipped_files"] += len(skipped)
    for name in skipped:
        _note_skipped(name)


def _two_copies(source: Source) -> tuple[Source, Source]:
    content = source.read()
    first, second = (io.BufferedReader(io.BytesIO(content), len(content) + 1) for _ in range(2))
    trial = replace(source, stream=first, allowance=copy.deepcopy(source.allowance))
    return trial, replace(source, stream=second)


def _has_columns(
    source: Source, spec: ColumnSpec, open_source: Callable[[Source], Iterator[Table]]
) -> bool:
    """Whether it has most of them. In a file that cannot be read, its first lines decide."""
    line = source.head.lstrip().partition("\n")[0]
    words = re.split(f'[{SEPARATORS}"]', line) + _JSON_KEY.findall(source.head)
    width = 1 + max(map(line.count, SEPARATORS))
    has_cells = any(len(names) < 2 * width > 2 for names in spec.headerless)
    try:
        for table in open_source(source):
            if 2 * len(spec.absent_from(table.names)) < len(spec.columns):
                if not table.has_header:  # only its rows can show that it has the columns
                    next(table.rows(), None)
                return True
    except InputError:
        is_record = has_cells and not _DOCUMENT.search(source.base_name)
        return is_record or 2 * len(spec.absent_from(words)) < len(spec.columns)
    return False


@cache  # a command may read its files several times
def _note_skipped(name: str) -> None:
    print(f"note: {name} is skipped as a code book: it lacks the data's columns", file=sys.stderr)
