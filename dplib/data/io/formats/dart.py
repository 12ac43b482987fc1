"""Present DART's entries, in JSON or XML, as the columns `tripleset`, `text` and `source`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from dplib.data.io.files import Source
from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

_Entry = tuple[list[str], list[tuple[Any, Any]]]  # triples as "s | p | o"; (text, source) pairs


def is_dart(record: dict[str, Any]) -> bool:
    return isinstance(record.get("tripleset"), list) and "text" not in record


def open_dart_xml(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    file = source.name
    elements = [*_parse_xml(source.stream.read(), file).iter("entry")]
    if not elements:
        raise InputError(
            f"{file}: has no <entry>. XML is read only in DART's layout: save other data as CSV "
            "or JSON."
        )
    yield DartTable(file, enumerate(map(_xml_entry, elements), 1), spec, dialect)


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


def _xml_entry(entry: ElementTree.Element) -> _Entry:
    triples = [triple.text or "" for triple in entry.iter("mtriple")]
    return triples, [(lex.text, lex.get("comment")) for lex in entry.iter("lex")]


class DartTable(Table):
    """A row for each reference text of each entry."""

    is_keyed = True

    def __init__(
        self, file: str, entries: Iterator[tuple[int, _Entry]], spec: ColumnSpec, dialect: Dialect
    ) -> None:
        super().__init__(file, ["tripleset", "text", "source"], spec, dialect)
        self._entries = entries

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        most = 1 if set(self.spec.keys) == {"input"} else None  # `generate` answers an entry once
        for number, (triples, references) in self._entries:
            tripleset = " | ".join(
                " : ".join(part.strip() for part in triple.split(" | ", 2)) for triple in triples
            )
            for reference in references[:most] or [(None, None)]:
                cells = (tripleset, *reference)
                yield number, [cells[position] for position in positions]


class _NoDoctype(ElementTree.TreeBuilder):
    """A DTD can define entities that grow without bound, and DART has none."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        raise InputError(f"{self.file}: XML with a DTD is not read. Remove its <!DOCTYPE>.")


def _parse_xml(content: bytes, file: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=_NoDoctype(file)))
    except ElementTree.ParseError as error:
        line = error.position[0]
    raise InputError(f"{file}, line {line}: is not well-formed XML. Copy or export it again.")
