"""Read files that are each one unit's. Their names are ids, so errors know them by number."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import numpy as np
import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.files import DECOMPRESSORS, Source, open_sources
from dplib.data.io.table import Table
from dplib.data.series.config import SeriesFormat
from dplib.data.series.grid import Grid
from dplib.errors import InputError

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|ju[nl]|aug|sep|o[ck]t|nov|de[cz])"
_MONTH += r"(?:uary?|ruary?|ch|z|il|[eyi]|ust|t|t?ember|ober)?"
# What a browser, a file manager or a portal adds to the name of a second file for the same unit.
_EDITION = re.compile(
    r"(?i) ?\(\d+\)|(?<![^\W_])(?:(?:copy|kopie|copie|copia)(?: of| von| de| \d+)?|part ?\d+|v\d"
    rf"|q[1-4]|old|new|final|backup|to|{_MONTH}|(?:\d\d?[-.]){{0,2}}(?:19|20)\d\d(?:[-_.]?\d\d){{0,5}})"
    r"(?![^\W_])"
)
_ACCOUNT = re.compile(
    r"(?i)\W*((?:account|meter|customer|service|premise|mprn|mpan|nmi|ean|kunden|zähler)[\w ]*?"
    r"(?:number|nummer|no|nr|id)?)\W+([\w-]*\d{4}[\w-]*)\W*"
)
_JOIN = "Put each unit's files in a folder of its own, and set `layout: folder-per-unit`."
_STEPS_COMPARED, _FEWEST_VALUES = 24, 12


class UnitFiles:
    """Finds whose each file is, and refuses two files that seem to be one unit's under two ids."""

    def __init__(self, files: list[Path], format: SeriesFormat, roster: Roster) -> None:
        self._numbers = {file: number for number, file in enumerate(files, 1)}
        self._format, self._roster = format, roster
        self._id = ""
        self._first: dict[object, str] = {}  # the first unit with each mark
        self._file_of: dict[str, str] = {}
        self._in_one_folder = len({file.parent for file in files}) == 1
        self._folders: set[Path] = set()  # of units
        self._above: set[Path] = set()  # the folders that hold those

    def unpack(self, file: Path, encoding: str | None) -> Iterator[Source]:
        name = f"file {self._numbers[file]} (in alphabetical order)"
        try:
            for number, source in enumerate(open_sources(file, encoding), 1):
                self._id = self._id_of(Path(source.name).absolute(), file.absolute(), name)
                source.allowance.file = Path(name)
                member = "" if source.name == str(file) else f", member {number}"
                yield replace(source, name=name + member)
            return
        except InputError as error:
            problem = re.sub(rf"{re.escape(str(file))}[^:]*", name, str(error))
        raise InputError(problem)  # outside the handler, so that the name is not attached

    def unit_of(self, table: Table) -> str | None:
        """The unit of a table from the file that is open, or None if it is nobody's."""
        file, rule = table.file, self._format.similar_ids
        bare = without_edition(self._id)
        if any(map(self._roster.is_erased, names_of_owner(self._id, self._format))):
            return None
        ids, line = pl.Series([bare or self._id if rule == "same" else self._id]), pl.Series([0])
        self._roster.refuse_nobodies(ids, line, lambda _: file)
        self._roster.add(ids, line, lambda _: file, file)
        if (unit := self._roster.units(ids)[0]) is None:
            return None
        self._file_of.setdefault(unit, file)
        if rule == "different":
            return unit
        if other := self._other_with(("name", bare.casefold()), unit):
            raise InputError(
                f"{file}: its name differs from that of {other} only in a date, a copy's mark or "
                "punctuation. If such files are one unit's, set `similar_ids: same`. If they are "
                "different units', set `similar_ids: different`.",
                {"similar_ids": ["different"] if rule else ["same", "different"]},
            )
        for account in filter(None, map(_ACCOUNT.fullmatch, table.title)):
            if other := self._other_with(("title", *account.groups()), unit):
                raise InputError(
                    f"{file}: names the same account or meter above its header as {other}. {_JOIN} "
                    "If they are different units', set `similar_ids: different`."
                )
        return unit

    def refuse_copies(self, unit: str, grid: Grid) -> None:
        """Refuse a unit that has, at the same times, a varied stretch of another's readings."""
        values = grid.values[0, -grid.first_step % _STEPS_COMPARED :]
        stretches = values[: len(values) - len(values) % _STEPS_COMPARED].reshape(
            -1, _STEPS_COMPARED
        )
        is_varied = (np.diff(np.sort(stretches)) > 0).sum(1) >= _FEWEST_VALUES
        first = -(-grid.first_step // _STEPS_COMPARED)
        for number in np.flatnonzero(is_varied).tolist():
            mark = blake2b(stretches[number].tobytes(), digest_size=8).digest()
            if other := self._other_with((first + number, mark), unit):
                raise InputError(
                    f"{self._file_of[unit]}: has some of the readings of {other}, so one unit "
                    f"would count as two. Remove the copy. {_JOIN.replace('Put', 'Or put')}"
                )

    def _other_with(self, mark: object, unit: str) -> str | None:
        """The file of another unit that has shown this mark."""
        first = self._first.setdefault(mark, unit)
        return None if first == unit else self._file_of[first]

    def _id_of(self, path: Path, file: Path, label: str) -> str:
        """The id of a file, or of the member at `path` in it."""
        if self._format.layout == "folder-per-unit":
            folder = _folder_of(path, file)
            if folder != file.parent and not self._in_one_folder:
                raise InputError(
                    f"{label}: is an archive with folders in it, so either they or its own folder "
                    "may be the unit. Unpack it, and give each unit one folder of files."
                )
            if folder in self._above or self._folders.intersection(folder.parents):
                raise InputError(
                    f"{label}: one unit's folder lies within another's, so one unit might count as "
                    "two. Move each unit's files to the top of its own folder."
                )
            self._folders.add(folder)
            self._above.update(folder.parents)
        return id_of_file(path, file, self._format)


def id_of_file(path: Path, file: Path, format: SeriesFormat) -> str:
    """The id in the name of a file, or of the member at `path` in it."""
    plain = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    name = _folder_of(path, file).name if format.layout == "folder-per-unit" else plain.stem
    return unicodedata.normalize("NFC", name.strip())


def without_edition(id: str) -> str:
    """The words of a file's name, without any date or mark of a copy."""
    return " ".join(re.findall(r"[^\W_]+", _EDITION.sub("", id)))


def names_of_owner(id: str, format: SeriesFormat) -> list[str]:
    """The ids under which the owner of a file may have been erased."""
    return [id] if format.similar_ids == "different" else [id, without_edition(id) or id]


def _folder_of(path: Path, file: Path) -> Path:
    return file.parent if path.parent == file else path.parent  # an archive is no folder
