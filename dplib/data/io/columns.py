"""The columns that the settings name, and where a header has them."""

import difflib
import re
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Self

from dplib.errors import InputError
from dplib.params.fields import fold

MAX_COLUMNS = 50_000
SEPARATORS = ",;\t|"
# Up to three words and a digit: what a column is called, and a text or an id rarely is.
_NAME = re.compile(r"[^\W\d]{1,30}([ .-][^\W\d]{1,30}){0,2} ?\d?[^\W\d]{0,30}")


def headerless_columns(
    columns: tuple[str, ...] | None, *spare: str | None
) -> tuple[tuple[str, ...], ...]:
    """The columns that a file without a header may have: all, or all but the `spare` ones."""
    fewer = tuple(name for name in columns or () if name not in spare)
    return tuple(dict.fromkeys(names for names in (columns, fewer) if names))


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read, each with the key that names it. The inputs come first."""

    columns: tuple[tuple[str, str], ...] = ()
    headerless: tuple[tuple[str, ...], ...] = ()  # the columns of a file without a header, if any
    whole: bool = False  # whether all of a record's cells are to follow the named ones
    other_classes: str = "refuse"  # or "skip", for the records whose label is not declared

    def plus(self, key: str, columns: Iterable[str]) -> Self:
        """With further columns that one key names."""
        return replace(self, columns=(*self.columns, *((key, column) for column in columns)))

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.columns]

    @property
    def names(self) -> list[str]:
        return [name for _, name in self.columns]

    def absent_from(self, names: list[str]) -> list[tuple[str, str]]:
        """The (key, column) pairs that a candidate header lacks."""
        present = {fold(name) for name in names}
        return [(key, column) for key, column in self.columns if fold(column) not in present]

    def locate(self, names: list[str], file: str) -> list[int]:
        """Each column's position in a header, or an error that says which are missing."""
        if self.absent_from(names):
            raise InputError(f"{file}: {self._explain_absence(names)}")
        return [find_column(column, names, file) for _, column in self.columns]

    def _explain_absence(self, names: list[str]) -> str:
        absent = self.absent_from(names)
        problem = "no column " + " or ".join(f"{column!r} (`{key}`)" for key, column in absent)
        # With no column found, the separator is unknown, and the row may well be a record.
        is_header = len(absent) < len(self.columns)
        parts = (part.strip(' "') for name in names for part in re.split(f"[{SEPARATORS}]", name))
        words = {fold(part): part for part in parts if _NAME.fullmatch(part)}
        taken = {*map(fold, self.names)}
        spare = {folded: word for folded, word in words.items() if folded not in taken}
        cutoff = 0.6 if is_header else 0.8
        if near := difflib.get_close_matches(fold(absent[0][1]), spare, n=1, cutoff=cutoff):
            return f"{problem}. Did you mean {spare[near[0]]!r}?"
        if is_header and spare and all(_NAME.fullmatch(name.strip() or "_") for name in names):
            return f"{problem}. Choose from {', '.join([*spare.values()][:30])}."
        return f"{problem}. Set the key to a name in the file's header, or add a header row."


def find_column(column: str, names: list[str], file: str) -> int:
    """The position of a column that the header has: by its exact name, or else its folded one."""
    exact = [i for i, name in enumerate(names) if name.strip() == column.strip()]
    found = exact or [i for i, name in enumerate(names) if fold(name) == fold(column)]
    if len(found) > 1:
        raise InputError(f"{file}: {len(found)} columns are named {column!r}. Rename all but one.")
    return found[0]


def refuse_too_wide(names: Sized, file: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{file}: has over {MAX_COLUMNS:,} columns. Divide it into several files.")
