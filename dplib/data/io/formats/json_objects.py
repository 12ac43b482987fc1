"""Read rows from JSON: an array of objects, or one object a line."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from dplib.data.io.files import Source, join_blocks
from dplib.data.io.formats.chat import flatten_chat, wants_chats
from dplib.data.io.formats.dart import DartTable, is_dart, json_entry
from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

_LAYOUT = "Write an array of objects, or one object a line, with one object for each record."


def open_json(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """The content decides between the two layouts, since JSON Lines is often named `.json`."""
    file = source.name
    with source.text() as stream:
        text = join_blocks(iter(partial(stream.read, 10**7), ""), file)
    source.allowance.add(max(map(text.count, "\n{[")), "rows")
    source.allowance.add(text.count(","), "cells")
    if text.lstrip().startswith("["):
        counted_in, objects = "record", [*enumerate(_parse(text, file, 1), 1)]
    elif text.lstrip().partition("\n")[0].strip() == "{":  # one indented object
        counted_in, objects = "record", [(1, _parse(text, file, 1))]
    else:
        lines = (each for each in enumerate(text.split("\n"), 1) if each[1].strip())
        counted_in, objects = "line", [(at, _parse(line, file, at)) for at, line in lines]
    for number, record in objects:
        if not isinstance(record, dict):
            raise InputError(f"{file}, {counted_in} {number}: is not an object. {_LAYOUT}")
    table: Table
    if objects and is_dart(objects[0][1]):
        entries = ((at, json_entry(each, f"{file}, {counted_in} {at}")) for at, each in objects)
        table = DartTable(source, entries, spec, dialect)
    else:
        if wants_chats(spec):
            place = f"{file}, {counted_in}"
            objects = [(at, flatten_chat(each, f"{place} {at}", spec)) for at, each in objects]
        table = JsonTable(file, objects, spec, dialect)
        read = len(spec.columns) + spec.whole * len(table.names)
        source.allowance.check(len(objects) * read, "cells")  # each object may bring new keys
        none_found = len(spec.absent_from(table.names)) == len(spec.columns)
        if none_found and len(objects) == 1 and _wraps_records(objects[0][1]):
            raise InputError(f"{file}: is one object around all the records. {_LAYOUT}")
    table.counted_in = counted_in
    yield table


class JsonTable(Table):
    """A table with a column for each key that any of its numbered objects has."""

    is_keyed = True

    def __init__(
        self, file: str, objects: list[tuple[int, Any]], spec: ColumnSpec, dialect: Dialect
    ) -> None:
        # An empty file lacks records, which says more than that it lacks columns.
        keys = (key for _, each in objects for key in each) if objects else spec.names
        super().__init__(file, [*dict.fromkeys(keys)], spec, dialect)
        self._objects = objects

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        keys = [self.names[position] for position in positions]
        return ((at, [each.get(key) for key in keys]) for at, each in self._objects)


def _wraps_records(record: dict[str, Any]) -> bool:
    return any(isinstance(value, list | dict) for value in record.values())


def _parse(text: str, file: str, first_line: int) -> Any:
    # The parser's exception carries the whole text, so it must not become the cause of ours.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
    raise InputError(f"{file}, line {line}: is not valid JSON. {_LAYOUT}")
