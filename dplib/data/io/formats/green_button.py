"""Present Green Button XML (NAESB ESPI) as a row for each interval reading.

The file is an Atom feed. Links lead from a block of readings to its MeterReading, and from there
to the UsagePoint, which is the meter, and to the ReadingType, which says what is measured.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from xml.etree.ElementTree import Element

from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

_DIRECTIONS = {"1": "import", "19": "export", "4": "net", "20": "total"}
_UNITS = {"72": "Wh", "38": "W", "73": "VArh", "63": "VAr", "71": "VAh", "61": "VA", "29": "V"}
_UNITS |= {"5": "A", "31": "J", "42": "m3", "119": "ft3", "128": "gal", "134": "L", "169": "therm"}
_HOUR = 3600


def is_green_button(root: Element) -> bool:
    return root.find(".//{*}IntervalBlock/{*}IntervalReading") is not None


class GreenButtonTable(Table):
    """`start_time` is in Unix seconds, and `value` has the power of ten applied."""

    counted_in = "reading"

    def __init__(self, file: str, root: Element, spec: ColumnSpec, dialect: Dialect) -> None:
        super().__init__(file, ["meter", "register", "start_time", "value", "uom"], spec, dialect)
        self._entries = root.findall(".//{*}entry") or [root]
        self._kinds: dict[str, list[Element]] = {}
        self._linked: dict[tuple[str, str], list[Element]] = defaultdict(list)
        for kind in ("UsagePoint", "MeterReading", "ReadingType"):
            self._kinds[kind] = [e for e in self._entries if e.find(f".//{{*}}{kind}") is not None]
            for entry in self._kinds[kind]:
                for link in _links(entry, "self" if kind == "ReadingType" else "self related"):
                    self._linked[kind, link].append(entry)

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        number = 0
        for entry in self._entries:
            if not (readings := entry.findall(".//{*}IntervalReading")):
                continue
            place = f"{self.file}, reading {number + 1}"
            series = self._follow("MeterReading", _parents(entry), place)
            point = self._follow("UsagePoint", [*_parents(series), *_parents(entry)], place)
            about = self._follow("ReadingType", _links(series, "related"), place)
            meter = next(iter(_links(point, "self")), _text(point, "id") or "meter")
            unit = _UNITS.get(code := _text(about, "uom") or "72", f"unit {code}")
            register = _DIRECTIONS.get(code := _text(about, "flowDirection") or "1", f"flow {code}")
            register = register.replace("flow 0", "import") + ("" if unit == "Wh" else f" {unit}")
            power = _text(about, "powerOfTenMultiplier") or "0"
            for reading in readings:
                number += 1
                cells = {each.tag.rpartition("}")[2]: each.text for each in reading.iter()}
                row = None
                with suppress(ArithmeticError, ValueError):
                    kind = register + _period(int(cells.get("duration") or 0))
                    value = (cells.get("value") or "").strip()
                    scaled = float(Decimal(value).scaleb(int(power))) if value else None
                    row = (meter, kind, cells.get("start"), scaled, unit)
                if not row:
                    raise InputError(
                        f"{self.file}, reading {number}: its value, duration or power of ten is "
                        "not a number. Export the file again."
                    )
                yield number, [row[position] for position in positions]

    def _follow(self, kind: str, links: list[str], place: str) -> Element:
        """The entry of that kind that a link leads to, or else the only one, or an empty one."""
        linked = (self._linked.get((kind, link)) for link in links)
        found = next(filter(None, linked), self._kinds[kind])
        # Some feeds repeat an entry before each block.
        if len(found) > 1 and len({(*_links(each, "self"),) or id(each) for each in found}) > 1:
            raise InputError(
                f"{place}: no link says which {kind} it belongs to. Export the file again, or "
                "export each meter to a file of its own."
            )
        return found[0] if found else Element("entry")


def _links(entry: Element, relations: str) -> list[str]:
    """Addresses without their server, which one feed may write in several ways."""
    links = (each for each in entry.findall("{*}link") if each.get("rel") in relations.split())
    paths = (re.sub(r"^.*/resource/|^\w+://[^/]*", "", each.get("href", "")) for each in links)
    return [path.strip("/") for path in paths]


def _parents(entry: Element) -> list[str]:
    """The addresses above an entry, the nearest first."""
    paths = [link.split("/") for link in _links(entry, "up self")]
    return ["/".join(path[:end]) for path in paths for end in range(min(len(path), 20), 0, -1)]


def _text(entry: Element, name: str) -> str:
    return entry.findtext(f".//{{*}}{name}", "").strip()


def _period(seconds: int) -> str:
    """A feed may give the same energy by the hour, by the day and by the bill."""
    return "" if seconds < 23 * _HOUR else " daily" if seconds <= 25 * _HOUR else " billing period"
