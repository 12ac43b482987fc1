"""Read rows from JSON: an array of objects, or one object a line."""

import json
from typing import Any

from dplib.data.io.cells import refuse_too_wide
from dplib.data.io.columns import Rows, Wanted
from dplib.data.io.dart import is_dart, read_dart_json
from dplib.errors import InputError

_LAYOUT = "Write an array of objects, or one object a line, with one object for each record."


def read_json(text: str, file: str, wanted: Wanted) -> Rows:
    """The content decides between the two layouts, since JSON Lines is often named `.json`."""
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
    if not objects:
        return Rows(counted_in, [])
    if is_dart(objects[0][1]):
        return read_dart_json(
            Rows(counted_in, ((at, [each]) for at, each in objects)), file, wanted
        )
    names = [*dict.fromkeys(name for _, record in objects for name in record)]
    refuse_too_wide(names, file)
    none_found = len(wanted.absent_from(names)) == len(wanted.columns)
    if none_found and len(objects) == 1 and _wraps_records(objects[0][1]):
        raise InputError(f"{file}: is one object around all the records. {_LAYOUT}")
    used = [names[position] for position in (*wanted.locate(names, file), *wanted.rest(names))]
    records = ((at, [record.get(name) for name in used]) for at, record in objects)
    return Rows(counted_in, records, names=names)


def _wraps_records(record: dict[str, Any]) -> bool:
    return any(isinstance(value, list | dict) for value in record.values())


def _parse(text: str, file: str, first_line: int) -> Any:
    # The parser's exception carries the whole text, so it must not become the cause of ours.
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
    raise InputError(f"{file}, line {line}: is not valid JSON. {_LAYOUT}")
