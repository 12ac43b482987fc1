"""Work out the hashes by which the ledger may know the erased units' own records.

They have no key, so whoever reads the ledger could test guesses of a record against them.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory

from dplib.data.kinds import reader_of
from dplib.erasure.data_files import Change, Search, Target, is_under, relative
from dplib.erasure.edits import DataFile
from dplib.errors import InputError


class OwnHashes:
    """Reads the files that hold the units as `ingest` does, one version of the data at a time."""

    def __init__(self, search: Search, targets: Sequence[Target]) -> None:
        self.hashes: set[str] = set()
        self.has_unread_files = False  # of a data set's own
        self._search, self._targets = search, targets
        self._done: set[tuple[str, frozenset[tuple[Path, str]]]] = set()

    def add(self, files: Collection[DataFile], changes: Collection[Change]) -> None:
        """Add the hashes of one version, which has these `files`."""
        changes = [each for each in changes if each.edits and each.file.path.is_file()]
        for file in (change.file for change in changes if change.deletes):
            with file.path.open("rb") as content:
                self.hashes.add(f"content:{file_digest(content, 'sha256').hexdigest()}")
        held = [change.file for change in changes]
        for target in self._targets:
            dataset = target.dataset
            labels = getattr(dataset, "labels", None)
            tables = [f for f in files if labels and is_under(f.name, labels) and f.path.is_file()]
            for path in filter(None, (dataset.path, getattr(dataset, "test_path", None))):
                keys = {"path": path} | ({"labels": labels} if labels and tables else {})
                try:
                    if own := [f for f in held if is_under(f.name, path) and f not in tables]:
                        self._read(target, [*own, *tables], keys)
                except InputError:
                    self.has_unread_files = True
            for file in () if labels else held:
                if self._search.is_unnamed(file.name):  # it may have been the `path` once
                    with suppress(InputError):
                        self._read(target, [file], {"path": str(file.name)})

    def _read(self, target: Target, files: list[DataFile], paths: dict[str, str]) -> None:
        """Link the files under their own names, which an earlier version's have lost."""
        contents = frozenset((file.name, self._search.digest(file.path)) for file in files)
        if (key := (f"{target.name} {paths}", contents)) in self._done:
            return
        self._done.add(key)
        with TemporaryDirectory() as scratch:
            for file in files:
                (link := _within(scratch, file.name)).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.path.resolve())
            linked = {name: str(_within(scratch, path)) for name, path in paths.items()}
            dataset = target.dataset.model_copy(update=linked | {"group": None, "group_path": None})
            self.hashes |= reader_of(dataset).identity_of_units(dataset, target.erased.among)


def _within(folder: str, path: str | Path) -> Path:
    whole = relative(path).absolute()
    return folder / whole.relative_to(whole.anchor)
