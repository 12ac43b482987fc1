"""The data and the trainings as the next `dvc repro` will find them. Nothing here changes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.files import json_bytes, read_json
from dplib.params.loading import Params, load_params
from dplib.stages.dependencies import in_order, training_digest, training_settings, with_replaced
from dplib.stages.plan import reading_settings
from dplib.stages.trained import RUN, repeat_folder
from dplib.stages.unreadable import file_marks_of, why_unreadable
from dplib.workspace.dvc import DvcStore, dvc_hash
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp

if TYPE_CHECKING:
    import polars as pl


@dataclass
class _Read:
    """What `ingest` and `validate` make of a data set."""

    folder: Path  # of its sides
    marks: list[str] = field(default_factory=list)
    public_marks: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None


@dataclass
class Stored:
    """Data that DVC has not seen as it is now is read into `scratch`."""

    params: Params
    scratch: Path
    retrain: dict[str, list[str]]
    _read: dict[str, _Read] = field(default_factory=dict)
    _dvc: DvcStore = field(default_factory=DvcStore)

    def marks(self, dataset: str) -> list[str]:
        """Those by which the ledger knows a data set, as far as it can be read."""
        return self._data(dataset).marks

    def unreadable(self) -> dict[str, str]:
        """The data sets that would be refused, each with the cause."""
        return {name: why for name in self.params.datasets if (why := self._data(name).refusal)}

    def digest(self, name: str) -> str:
        """The digest of the data that an experiment will be trained on."""
        digests = self._data(self.params.experiments[name].dataset).digests
        return training_digest(self.params, name, digests)

    def sources(self, name: str) -> frozenset[str]:
        """What an experiment will read unpaid."""
        from dplib.stages.public import unpaid_sources

        experiment = self.params.experiments[name]
        return unpaid_sources(self.params, experiment, self._data(experiment.dataset).public_marks)

    def training_side(self, dataset: str) -> Callable[[], "pl.DataFrame"]:
        """A way to open the records of a data set that would be trained on."""

        def open_it() -> "pl.DataFrame":
            from dplib.stages.sides import open_side

            if (read := self._data(dataset)).refusal:
                raise InputError(read.refusal)
            file = read.folder / "train.parquet"
            return open_side(file, self.params.datasets[dataset], self.scratch)

        return open_it

    def runs(self, name: str) -> list[dict[str, Any]]:
        """The run.json of each repeat of a training that DVC will keep, or take from its cache."""
        data = with_replaced(self.digest(name), self.retrain.get(name))
        wanted = [dvc_hash(json_bytes(x)) for x in (training_settings(self.params, name), data)]
        for each in self._dvc.trainings(name):
            if [each.settings, each.data] == wanted and (files := self._dvc.folder(each.output)):
                repeats = range(self.params.experiments[name].repeats)
                return [read_json(files[(repeat_folder(n) / RUN).as_posix()]) for n in repeats]
        return []

    def _data(self, name: str) -> _Read:
        if name not in self._read:
            self._read[name] = self._load(name) if name in self._current else self._read_anew(name)
        return self._read[name]

    def _load(self, name: str) -> _Read:
        ingested, validated = out("ingest", name), out("validate", name)
        public = ingested / "public-marks.json"
        return _Read(
            validated,
            read_json(ingested / "marks.json"),
            read_json(public) if public.is_file() else [],
            read_json(validated / "digests.json"),
        )

    def _read_anew(self, name: str) -> _Read:
        from dplib.data.kinds import reader_of

        read, dataset = _Read(self.scratch / name), self.params.datasets[name]
        read.folder.mkdir()
        reader, table = reader_of(dataset), read.folder / "records.parquet"
        try:
            ingested = reader.store(dataset, table)
            read.marks, read.public_marks = ingested.marks, [*ingested.public_marks]
            read.digests = reader.store_sides(dataset, table, read.folder)
        except InputError as error:
            read.marks, read.refusal = read.marks or file_marks_of(self.params, name), str(error)
        return read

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
def open_stored() -> Iterator[Stored]:
    """The workspace that a command is run in."""
    retrain = read_stamp().retrain
    with TemporaryDirectory(prefix="dplib-") as scratch:
        yield Stored(load_params(), Path(scratch), retrain)
