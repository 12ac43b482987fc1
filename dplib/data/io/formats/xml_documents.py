"""Parse a file that holds XML, whatever its name, and pass it to the reader of its layout."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from dplib.data.io.files import Source
from dplib.data.io.formats.dart import DartTable, xml_entry
from dplib.data.io.formats.green_button import GreenButtonTable, is_green_button
from dplib.data.io.table import ColumnSpec, Dialect, Table
from dplib.errors import InputError

# A header such as <DATE>,<TIME> is no XML.
_START = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|[\w:.-]+(\s[^<>]*)?>\s*<)")


def open_xml(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    if not _START.match(source.head):
        return
    file, content = source.name, source.stream.read()
    source.allowance.add_rows(content.count(b"<") // 2)
    root = _parse(content, file)
    if is_green_button(root):
        yield GreenButtonTable(file, root, spec, dialect)
    elif entries := [*root.iter("entry")]:
        yield DartTable(source, enumerate(map(xml_entry, entries), 1), spec, dialect)
    else:
        raise InputError(
            f"{file}: is XML, which is read only as Green Button data with interval readings, or "
            "in DART's layout. Export other data as CSV or JSON."
        )


class _NoDoctype(ElementTree.TreeBuilder):
    """A DTD can define entities that grow without bound, and neither layout has one."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def doctype(self, name: str, public_id: str | None, system_id: str | None) -> None:
        raise InputError(f"{self.file}: XML with a DTD is not read. Remove its <!DOCTYPE>.")


def _parse(content: bytes, file: str) -> ElementTree.Element:
    parser = ElementTree.XMLParser(target=_NoDoctype(file))
    try:
        return ElementTree.fromstring(content.lstrip(), parser)
    except ElementTree.ParseError as error:
        line = error.position[0]
    except (LookupError, ValueError) as error:  # the declared encoding is not one that expat reads
        if isinstance(error, InputError):
            raise
        line = 1
    raise InputError(f"{file}, line {line}: is not well-formed XML. Copy or export it again.")
