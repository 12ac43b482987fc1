"""Look up the data and the trainings that the next `dvc repro` will find, without running it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dplib.data.kinds import reader_of
from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.params.loading import Params, load_params
from dplib.results.run import RunRecord
from dplib.stages.dependencies import in_order, training_digest, training_settings, with_replaced
from dplib.stages.ingest import read_into
from dplib.stages.plan import reading_settings
from dplib.stages.trained import RUN, parse_run, repeat_folder
from dplib.stages.unreadable import file_hashes_of, why_unreadable
from dplib.workspace.accounts import identifiers_in
from dplib.workspace.dvc import DvcStore
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp


@dataclass
class _Read:
    """The outputs of the `ingest` and `validate` stages for one data set."""

    ingested: Path
    validated: Path
    digests: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None


@dataclass
class DvcLookup:
    """A read-only view of a workspace. Data that changed since DVC ran is read into `scratch`."""

    params: Params
    scratch: Path
    retrain: dict[str, list[str]]
    _read: dict[str, _Read] = field(default_factory=dict)
    _dvc: DvcStore = field(default_factory=DvcStore)

    def marks(self, dataset: str) -> list[str]:
        """Return the hashes by which the ledger recognises a data set."""
        return identifiers_in(self.ingested(dataset))

    def ingested(self, dataset: str) -> Path:
        """Return a folder with what the `ingest` stage would write."""
        return self._data(dataset).ingested

    def unreadable(self) -> dict[str, str]:
        """Return the data sets that would be refused, each with the cause."""
        return {name: why for name in self.params.datasets if (why := self._data(name).refusal)}

    def digest(self, name: str) -> str:
        """Return the digest of the data that an experiment will be trained on."""
        digests = self._data(self.params.experiments[name].dataset).digests
        return training_digest(self.params, name, digests)

    def training_split(self, dataset: str) -> Callable[[], Any]:
        """Return a function that opens a data set's training split."""

        def open_it() -> Any:
            if (read := self._data(dataset)).refusal:
                raise InputError(read.refusal)
            file = read.validated / "train.parquet"
            return reader_of(self.params.datasets[dataset]).open(file, self.scratch)

        return open_it

    def runs(self, name: str) -> list[RunRecord]:
        """Return each repeat's run.json, if DVC will keep the training or restore it."""
        data = with_replaced(self.digest(name), self.retrain.get(name))
        files = self._dvc.find_training(name, training_settings(self.params, name), data)
        folders = map(repeat_folder, range(self.params.experiments[name].repeats))
        runs = (files[(each / RUN).as_posix()] for each in folders) if files else ()
        return [parse_run(name, file.read_bytes()) for file in runs]

    def _data(self, name: str) -> _Read:
        if name not in self._read:
            self._read[name] = self._load(name) if name in self._current else self._read_again(name)
        return self._read[name]

    def _load(self, name: str) -> _Read:
        ingested, validated = out("ingest", name), out("validate", name)
        return _Read(ingested, validated, read_json(validated / "digests.json"))

    def _read_again(self, name: str) -> _Read:
        folder, dataset = self.scratch / name, self.params.datasets[name]
        folder.mkdir()
        try:
            read_into(folder, dataset)
            digests = reader_of(dataset).split(dataset, folder / "records.parquet", folder)
        except InputError as error:
            write_json(
                folder / "marks.json", identifiers_in(folder) or file_hashes_of(self.params, name)
            )
            return _Read(folder, folder, refusal=str(error))
        return _Read(folder, folder, digests)

    @cached_property
    def _current(self) -> set[str]:
        """The data sets whose files and settings are still those of out/validate."""

        def is_planned(name: str) -> bool:
            return not why_unreadable(out("validate", name)) and all(
                (file := out("plan", stage) / f"{name}.json").is_file()
                and read_json(file) == in_order(settings)
                for stage, settings in reading_settings(self.params, name).items()
            )

        names = [*filter(is_planned, self.params.datasets)]
        if not names or (changed := self._dvc.changed()) is None:
            return set()
        return {name for name in names if not changed & {f"ingest@{name}", f"validate@{name}"}}


@contextmanager
def open_stored() -> Iterator[DvcLookup]:
    """Open the workspace in the current folder, with a scratch folder that lasts the block."""
    retrain = read_stamp().retrain
    with TemporaryDirectory(prefix="dplib-") as scratch:
        yield DvcLookup(load_params(), Path(scratch), retrain)
