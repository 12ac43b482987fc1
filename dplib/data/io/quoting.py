"""Tell whether the quotes in tab-separated text wrap its cells, or belong to them.

Spreadsheets and pandas wrap cells; GLUE does not. Evidence from any row counts for the file, but
only when none contradicts it. So one more record can turn a reading into an error, or an error
into a reading, and never one reading into another.
"""

import re

from dplib.errors import InputError

_WRAPPED_CELL_OR_QUOTE = re.compile(r'(?<![^\t\n])"(?P<cell>(?:[^"]++|"")*+)"(?![^\t\n])|"')
_REMEDY = (
    "Set `quoted: true` if quotes wrap cells, as spreadsheets and pandas write them, or "
    "`quoted: false` if they are part of the text, as in GLUE."
)


def is_quoted(table: str, width: int, file: str, header_line: int) -> bool:
    """Settle it for a table's text, which starts at its header, or ask for the `quoted` key."""
    first: dict[str, int] = {}
    for match in _WRAPPED_CELL_OR_QUOTE.finditer(table):
        first.setdefault(_evidence(match, table, width), match.start())
    line = {kind: header_line + table.count("\n", 0, start) for kind, start in first.items()}
    if "wraps" in line and "literal" in line:
        raise InputError(
            f"{file}, line {line['literal']}: has a quote that is neither closed nor doubled, but "
            f"quotes wrap a cell in line {line['wraps']}. {_REMEDY}",
            {"quoted": ["true", "false"]},
        )
    if line.keys() == {"either"}:
        raise InputError(
            f"{file}, line {line['either']}: the quotes around a cell are ambiguous. {_REMEDY}",
            {"quoted": ["true", "false"]},
        )
    return "wraps" in line


def _evidence(match: re.Match[str], table: str, width: int) -> str:
    cell = match["cell"]
    if cell is None:
        return "literal"  # a program that quotes would have doubled it
    if "\t" in cell or "\n" in cell:
        # Two stray quotes look like one long cell, but leave whole rows when taken literally.
        start, end = table.rfind("\n", 0, match.start()) + 1, table.find("\n", match.end())
        lines = table[start : end if end >= 0 else None].split("\n")
        whole_rows = all(line.count("\t") == width - 1 for line in lines if line.strip())
        return "either" if whole_rows else "wraps"
    in_header = table.rfind("\n", 0, match.start()) < 0
    return "wraps" if in_header or not cell or '""' in cell else "either"
