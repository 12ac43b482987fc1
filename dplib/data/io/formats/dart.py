"""Present DART's entries, in JSON or XML, as the columns `tripleset`, `text` and `source`."""

from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from dplib.data.io.files import Source
from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

_Entry = tuple[list[str], list[tuple[Any, Any]]]  # triples as "s | p | o"; (text, source) pairs


def is_dart(record: dict[str, Any]) -> bool:
    return isinstance(record.get("tripleset"), list) and "text" not in record


def json_entry(entry: dict[str, Any], place: str) -> _Entry:
    triples, annotations = entry.get("tripleset") or [], entry.get("annotations") or []
    if not (
        _is_list_of(list, triples)
        and all(_is_list_of(str, triple) and len(triple) == 3 for triple in triples)
        and _is_list_of(dict, annotations)
    ):
        raise InputError(
            f"{place}: is not a DART entry. `tripleset` should list triples of three texts, and "
            "`annotations` objects with `text` and `source`."
        )
    references = [(each.get("text"), each.get("source")) for each in annotations]
    return [" | ".join(triple) for triple in triples], references


def _is_list_of(kind: type, given: Any) -> bool:
    return isinstance(given, list) and all(isinstance(each, kind) for each in given)


def xml_entry(entry: ElementTree.Element) -> _Entry:
    triples = [triple.text or "" for triple in entry.iter("mtriple")]
    return triples, [(lex.text, lex.get("comment")) for lex in entry.iter("lex")]


class DartTable(Table):
    """A row for each reference text of each entry."""

    is_keyed = True

    def __init__(
        self,
        source: Source,
        entries: Iterator[tuple[int, _Entry]],
        spec: ColumnSpec,
        dialect: Dialect,
    ) -> None:
        super().__init__(source.name, ["tripleset", "text", "source"], spec, dialect)
        self._entries, self._allowance = entries, source.allowance

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        most = 1 if set(self.spec.keys) == {"input"} else None  # `generate` answers an entry once
        for number, (triples, references) in self._entries:
            tripleset = " | ".join(
                " : ".join(part.strip() for part in triple.split(" | ", 2)) for triple in triples
            )
            self._allowance.add(len(tripleset) * len(references), "bytes")
            for reference in references[:most] or [(None, None)]:
                cells = (tripleset, *reference)
                yield number, [cells[position] for position in positions]
