"""Match the files of one version of the data with the data sets that read them, and change them."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from dplib.data.erased import ErasedUnits
from dplib.data.images.entries import locate
from dplib.data.images.formats import is_image
from dplib.data.io.files import find_files, is_data, unreadable
from dplib.data.io.table import ColumnSpec, Dialect, headerless_columns
from dplib.data.series.config import SeriesDataset
from dplib.data.series.header import SeriesSpec
from dplib.data.table.config import TableDataset
from dplib.erasure.edits import DataFile, Edit, Finder, find_edit
from dplib.erasure.finders import CopyFinder, ImageFinder, NameFinder, TableFinder
from dplib.errors import InputError
from dplib.params.datasets import BaseDataset
from dplib.params.loading import Params
from dplib.workspace.paths import DATA, out

UNFAITHFUL = "dplib cannot write it again without changing other units' data"
_PARTIAL = ".erase.????????.partial"
_TABLE = re.compile(r"(?i)\.(csv|tsv|parquet|jsonl|xlsx|zip)(\.(gz|xz|bz2))?$")
# How dplib writes forecasts and predictions.
_ANSWERS, _WRITTEN = ColumnSpec((("unit", "unit"),)), Dialect(quoted=True)
_ARCHIVES = {".zip", ".npz", ".tar", ".tgz"}


@dataclass
class Change:
    """What will become of a file that holds an erased unit, or that could not be searched."""

    file: DataFile
    edits: list[Edit] = field(default_factory=list)
    obstacle: str | None = None  # why it stays as it is

    @property
    def deletes(self) -> bool:
        return any(edit.deletes for edit in self.edits)

    @property
    def is_table(self) -> bool:
        return all(isinstance(edit.finder, TableFinder) for edit in self.edits)

    def write(self, folder: Path) -> Path | None:
        """Write and check the new content in a hidden file of `folder`. None leaves no file."""
        if self.deletes:
            return None
        current, written = self.file, []
        try:
            for number, planned in enumerate(self.edits):
                if edit := find_edit(current, planned.finder) if number else planned:
                    if edit.deletes:
                        return None
                    written.append(partial_file(folder))
                    if not edit.write(current, written[-1]):
                        raise InputError(UNFAITHFUL)
                    current = DataFile(current.name, written[-1])
            with current.path.open("rb") as finished:
                os.fsync(finished.fileno())
            return written.pop()
        finally:
            for each in written:
                each.unlink(missing_ok=True)


@dataclass(frozen=True)
class Target:
    """A data set from which units were erased."""

    name: str
    dataset: BaseDataset
    erased: ErasedUnits
    everywhere: ErasedUnits  # those that are erased from any file with a column of that name


class _Images(NamedTuple):
    """The places of a data set of images."""

    own: list[str]
    given: list[str]  # to be predicted
    labels: str
    table: TableFinder


class Search:
    """Finds the erased units in any version of the data, and reads equal files only once."""

    def __init__(self, params: Params, targets: list[Target]) -> None:
        self._targets = targets
        self._claims: list[tuple[str, Finder]] = []  # a path of params.yaml, and how it is read
        self._images: list[_Images] = []
        self._others: list[Finder] = []  # for files that params.yaml does not name
        self._taken = [path for each in params.datasets.values() for path in each.paths]
        named = {target.name for target in targets}
        self._public = [each.public_path for each in params.datasets.values() if each.public_path]
        self._public += [path for each in params.datasets.values() for path in each.side_paths]
        self._public += [
            each.path
            for name, each in params.datasets.items()
            if each.public and each.path and name not in named
        ]
        self._linked = {file.resolve() for path in self._public for file in _files_at(path)}
        self._found: dict[tuple[Path, str, Finder], Edit | None] = {}
        self.digest = cache(md5_of)
        for target in targets:
            self._add(params, target)

    def _add(self, params: Params, target: Target) -> None:
        dataset, erased, unit = target.dataset, target.erased, str(target.dataset.unit)
        dialect = Dialect(*(getattr(dataset, key, None) for key in Dialect._fields))
        own = [path for path in (dataset.path, getattr(dataset, "test_path", None)) if path]
        ids = ColumnSpec((("unit", unit),), headerless_columns(getattr(dataset, "columns", None)))
        experiments = {n: e for n, e in params.experiments.items() if e.dataset == target.name}
        given = [each.path for experiment in experiments.values() for each in experiment.predict]
        finder: Finder
        if labels := getattr(dataset, "labels", None):
            finder = TableFinder(ids.plus("labels", ["file"]), dialect, erased)
            self._images.append(_Images(own, given, labels, finder))
            self._claims.append((labels, finder))
        elif isinstance(dataset, SeriesDataset) and dataset.is_by_file:
            finder = NameFinder(dataset.format, erased)
            self._claims += [(path, finder) for path in (*own, *given)]
        else:
            spec, inputs, whole = _specs(dataset, ids)
            finder = TableFinder(spec, dialect, erased, header=whole)
            lenient = TableFinder(spec, dialect, erased, is_strict=False, header=inputs)
            self._claims += [(path, finder) for path in own] + [(path, lenient) for path in given]
            if isinstance(dataset, SeriesDataset):
                # With a column for each unit, any table that has times would pass for an export.
                listed = target.everywhere if dataset.format.is_wide else erased
                self._others.append(TableFinder(spec, dialect, listed, is_strict=False))
            else:
                typical = ColumnSpec(whole.columns)
                self._others.append(TableFinder(typical, dialect, erased, is_strict=False))
        plain = ColumnSpec(ids.columns)
        if dataset.group_path:
            groups = TableFinder(plain, Dialect(dialect.encoding), erased)
            self._claims.append((dataset.group_path, groups))
        if target.everywhere:
            unknown = dialect._replace(quoted=None)  # which is then judged from the file
            self._others.append(TableFinder(plain, unknown, target.everywhere, is_strict=False))
            self._others.append(TableFinder(_ANSWERS, _WRITTEN, target.everywhere, is_strict=False))
        answers = TableFinder(_ANSWERS, _WRITTEN, erased, is_strict=False)
        self._claims += [(str(out("predict", name)), answers) for name in experiments]

    def present_files(self, others: Iterable[Path]) -> list[DataFile]:
        """The files in data/, those that the data sets name, and the tables among `others`."""
        paths = [str(DATA), *(path for path, _ in self._claims)]
        paths += [path for images in self._images for path in (*images.own, *images.given)]
        files = {relative(file) for path in paths for file in _files_at(path)}
        files.update(file for file in others if _TABLE.search(file.name))
        wanted = (file for file in files if file.is_file() and not file.match(_PARTIAL))
        return [DataFile(file, file) for file in sorted(wanted)]

    def reads(self, name: Path) -> bool:
        """Whether one of the data sets would read a file of this name."""
        paths = (path for target in self._targets for path in target.dataset.paths)
        return any(is_under(name, path) for path in paths)

    def is_public(self, name: Path) -> bool:
        """Whether a file holds public records, which are strangers' whatever their ids."""
        return _is_under_any(name, self._public)

    def is_unnamed(self, name: Path) -> bool:
        """Whether no data set of params.yaml names this file."""
        return not _is_under_any(name, self._taken)

    def is_named_for_erased(self, name: Path) -> bool:
        """Whether a file of this name would be an erased unit's own."""
        return any(finder.owns(name) for path, finder in self._claims if is_under(name, path))

    def changes(self, files: list[DataFile]) -> list[Change]:
        """What has to change in one version of the data, in the order in which to do it."""
        claims, changes, blocked = [*self._claims], [], set()
        for own, given, labels, table in self._images:
            with suppress(InputError):  # the table is then named as one that cannot be searched
                tables = [f for f in files if is_under(f.name, labels) and f.path.is_file()]
                images = ImageFinder([f for f in tables if _is_read(f.name, labels)], table)
                claims += [(path, images) for path in own]
                if given:
                    labelled = (f for f in files if _is_under_any(f.name, own) and f.path.is_file())
                    copies = CopyFinder(labelled, images)
                    claims += [(path, copies) for path in given]
        for file in files:
            if change := self._change(file, claims):
                changes.append(change)
        for own, given, labels, _ in self._images:
            if any(c.obstacle and _is_under_any(c.file.name, own + given) for c in changes):
                blocked.add(labels)
        for change in changes:
            if not change.obstacle and _is_under_any(change.file.name, blocked):
                change.obstacle = "its rows label images that cannot be removed"
        # Tables go last, since a second run needs the labels to find the images.
        return sorted(changes, key=lambda change: change.is_table)

    def _change(self, file: DataFile, claims: list[tuple[str, Finder]]) -> Change | None:
        name, change = file.name, Change(file)
        finders = [
            finder
            for path, finder in claims
            if is_under(name, path)
            and (_is_read(name, path) or not isinstance(finder, TableFinder))
        ]
        is_other = not finders and self.is_unnamed(name) and not is_image(name)
        if self.is_public(name) or (is_other and name.resolve() in self._linked):
            return None
        for finder in dict.fromkeys(self._others if is_other and is_data(name) else finders):
            found = self._find(file, finder)
            if isinstance(found, InputError) and not is_other:
                change.obstacle = f"it could not be searched ({str(found).rstrip('.')})"
            elif isinstance(found, Edit):
                change.edits.append(found)
        if change.deletes:
            change.obstacle = None
        elif not all(edit.is_possible for edit in change.edits):
            change.obstacle = UNFAITHFUL
        return change if change.edits or change.obstacle else None

    def _find(self, file: DataFile, finder: Finder) -> Edit | InputError | None:
        if not file.path.is_file():  # DVC's cache may hold only a part of a version
            return find_edit(file, finder) if finder.owns(file.name) else None
        try:
            if not isinstance(finder, TableFinder):
                return find_edit(file, finder)
            if (key := (file.name, self.digest(file.path), finder)) not in self._found:
                self._found[key] = find_edit(file, finder)
            return self._found[key]
        except OSError as error:
            return unreadable(str(file.name), error)
        except InputError as error:
            return error


def put_in_place(change: Change, written: Path | None, is_wanted: Collection[Path]) -> None:
    """Replace or delete a present file in one step. A folder that this empties goes too."""
    path = change.file.path
    if written:
        shutil.copymode(path, written)
        written.replace(path)
        return
    path.unlink()
    change.file.name.unlink(missing_ok=True)  # any link to it
    for folder in change.file.name.parents:
        if folder in is_wanted or folder.is_symlink() or any(folder.iterdir()):
            break
        folder.rmdir()


def partial_file(folder: Path) -> Path:
    """A new hidden name, which DVC and the readers ignore."""
    return folder / _PARTIAL.replace("?" * 8, uuid4().hex[:8])


def remove_partial_files(folders: Collection[Path]) -> None:
    """What a killed run was writing holds other units' records."""
    for folder in folders:
        for file in folder.glob(_PARTIAL):
            file.unlink()


def named_folders(datasets: Mapping[str, BaseDataset]) -> Iterator[Path]:
    """The folders that params.yaml leads to or through."""
    for path in (str(DATA), *(path for each in datasets.values() for path in each.paths)):
        yield from (place := relative(path), *place.parents)


def _specs(dataset: BaseDataset, ids: ColumnSpec) -> tuple[ColumnSpec, ColumnSpec, ColumnSpec]:
    """The columns by which to find the ids; those and the inputs; and all that `ingest` reads."""
    if isinstance(dataset, SeriesDataset):  # the rows that `where` skips are the unit's too
        spec = SeriesSpec(dataset.format.model_copy(update={"where": {}}))
        return spec, spec, spec
    if isinstance(dataset, TableDataset):
        inputs = ids.plus("numbers", dataset.without_label.numbers)
        inputs = inputs.plus("categories", dataset.categories)
    else:
        inputs = ids.plus("input", getattr(dataset, "input", ()))
    answer = getattr(dataset, "label", None) or getattr(dataset, "target", "")
    return ids, inputs, inputs.plus("label", [answer])


def _files_at(path: str) -> Iterator[Path]:
    """Hidden files included, and the archive of a path that goes on inside one."""
    with suppress(InputError):
        yield from find_files(path, is_data=lambda _: True)
        return
    with suppress(InputError):
        yield from locate(path, "`path`")[0]


def relative(path: str | Path) -> Path:
    """From the workspace if it lies within, with any links kept."""
    return _relative_to(os.getcwd(), path)  # noqa: PTH109


@lru_cache  # each path of params.yaml is asked about for each file
def _relative_to(top: str, path: str | Path) -> Path:
    whole = Path(os.path.normpath(top / Path(path).expanduser()))
    return whole.relative_to(top) if whole.is_relative_to(top) else whole


def is_under(name: Path, path: str) -> bool:
    """By names alone, since an earlier version's files are not on disk."""
    return _matched(name, relative(path).parts) is not None


def _is_under_any(name: Path, paths: Collection[str]) -> bool:
    return any(is_under(name, path) for path in paths)


def _is_read(name: Path, path: str) -> bool:
    """Hidden files and documents are skipped, unless the path names that very file."""
    depth = _matched(name, relative(path).parts) or 0
    return name == relative(path) or is_data(Path(*name.parts[min(depth, len(name.parts) - 1) :]))


def _matched(name: Path, pattern: tuple[str, ...], depth: int = 0) -> int | None:
    """How many parts of the name a path or a glob takes up, if it leads to it or into it."""
    if not pattern:
        return depth
    if depth == len(name.parts):  # a path of images may go on inside an archive
        return depth if _ARCHIVES.intersection(name.suffixes) else None
    if pattern[0] == "**":
        found = (_matched(name, pattern[1:], at) for at in range(depth, len(name.parts)))
        return next((each for each in found if each is not None), None)
    fits = name.parts[depth] == pattern[0] or fnmatchcase(name.parts[depth], pattern[0])
    return _matched(name, pattern[1:], depth + 1) if fits else None


def md5_of(path: Path) -> str:
    """The hash by which DVC knows a file."""
    with path.open("rb") as content:
        return file_digest(content, "md5").hexdigest()
