"""Copy a text file without some of its rows or columns. All that stays keeps its bytes."""

import codecs
import csv
import io
import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import IO

from dplib.data.erased import ErasedUnits

_BOM = "\ufeff"
_NOMINAL = re.compile(r"(?i)(\s*@attribute\s[^{]*\{)(.*)(\}\s*)", re.DOTALL)
_NOMINAL_VALUE = re.compile(r"""(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^,])+""")
_JSON_GAP = re.compile(r"[\s,]*")


def is_cut(number: int, edges: Sequence[int]) -> bool:
    """`edges` are the numbers of the rows at which cutting starts and stops in turn."""
    return bisect_right(edges, number) % 2 == 1


class TextCopy:
    """Reads the lines of one stream and writes to another, in the first one's encoding."""

    def __init__(self, source: IO[bytes], target: IO[bytes], encoding: str | None) -> None:
        stream = io.BufferedReader(source)  # type: ignore[type-var]
        start = stream.peek(4)[:4]
        encoding = (encoding or json.detect_encoding(start)).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):  # which would write this machine's byte order
            is_big = start.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            encoding += "-be" if is_big else "-le"
        self._source = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        self._target = io.TextIOWrapper(target, encoding, "surrogateescape", newline="")

    def __enter__(self) -> "TextCopy":
        return self

    def __exit__(self, *_: object) -> None:
        self._target.detach()  # which flushes, and leaves the stream to its owner

    def _lines(self) -> Iterator[str]:
        if (first := self._source.readline()).startswith(_BOM):  # it stays if its line goes
            self._target.write(_BOM)
        yield first.removeprefix(_BOM)
        yield from self._source

    def without_lines(self, edges: Sequence[int]) -> None:
        numbered = enumerate(self._lines(), 1)
        self._target.writelines(line for number, line in numbered if not is_cut(number, edges))

    def without_columns(self, positions: Collection[int], separator: str, titles: int) -> None:
        """A line of the title loses its cells too, if it has one for that column."""
        cell = re.compile(rf'[{separator}]( *"(?:[^"]++|"")*+"|)([^{separator}]*)')
        record = ""
        for number, line in enumerate(self._lines(), 1):
            record += line
            text = record.rstrip("\r\n")
            if '"' in text:
                parts = cell.findall(f"{separator}{text}")
                cells = [quoted + rest for quoted, rest in parts]
                is_open = any(not quoted and rest.lstrip()[:1] == '"' for quoted, rest in parts)
                if is_open and number > titles:
                    continue
            else:
                cells = text.split(separator)
            if number > titles or len(cells) > 1:
                cells = [each for at, each in enumerate(cells) if at not in positions]
            self._target.write(separator.join(cells) + record[len(text) :])
            record = ""
        self._target.write(record)

    def without_json_records(self, edges: Sequence[int]) -> None:
        """For an array of objects."""
        text = "".join(self._lines())
        spans = [*_json_objects(text)]
        kept = [at for at in range(len(spans)) if not is_cut(at + 1, edges)]
        self._target.write(text[: spans[0][0]])
        for at in kept:  # each with the comma after it, but for the last
            end = spans[at][1] if at == kept[-1] else spans[at + 1][0]
            self._target.write(text[spans[at][0] : end])
        self._target.write(text[spans[-1][1] :])

    def without_json_keys(self, keys: Collection[str]) -> None:
        """For objects with a key for each unit, in an array or on lines of their own."""
        text, done = "".join(self._lines()), 0
        for start, end in _json_objects(text):
            kept = [text[a:b] for key, a, b in _json_members(text, start) if key not in keys]
            self._target.write(f"{text[done:start]}{{{', '.join(kept)}}}")
            done = end
        self._target.write(text[done:])

    def without_nem12_meters(self, erased: ErasedUnits) -> None:
        """A 200 record names a meter, and all records up to the next one are that meter's."""
        is_erased = False
        for line in self._lines():
            kind = line.partition(",")[0].strip().strip('"')
            if kind in ("100", "200", "900"):
                is_erased = kind == "200" and erased.has(next(csv.reader([line]))[1])
            if not is_erased:
                self._target.write(line)

    def without_arff_rows(self, edges: Sequence[int], erased: ErasedUnits, column: int) -> None:
        """The header may list every id, as the values of a nominal attribute."""
        attributes = 0
        for number, line in enumerate(self._lines(), 1):
            attributes += line.lstrip().lower().startswith("@attribute")
            if attributes == column + 1 and (nominal := _NOMINAL.fullmatch(line)):
                values = _NOMINAL_VALUE.findall(nominal[2])
                kept = [each for each in values if not erased.has(each.strip().strip("'\""))]
                self._target.write(f"{nominal[1]}{','.join(kept)}{nominal[3]}")
            elif not is_cut(number, edges):
                self._target.write(line)


def _json_objects(text: str) -> Iterator[tuple[int, int]]:
    """Where each object at the top of the text, or of its array, starts and ends."""
    decoder, end = json.JSONDecoder(), 0
    while (start := text.find("{", end)) >= 0:
        end = decoder.raw_decode(text, start)[1]
        yield start, end


def _json_members(text: str, start: int) -> Iterator[tuple[str, int, int]]:
    """Each key of the object at `start`, and where it starts and its value ends."""
    decoder, end = json.JSONDecoder(), start + 1

    def after_gap(position: int) -> int:
        return gap.end() if (gap := _JSON_GAP.match(text, position)) else position

    while text[start := after_gap(end)] != "}":
        key, end = decoder.raw_decode(text, start)
        end = decoder.raw_decode(text, after_gap(text.index(":", end) + 1))[1]
        yield key, start, end
