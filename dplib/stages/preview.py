"""Work out what the next `dvc repro` would find, train and be charged, and change nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from dplib.data.kinds import reader_of
from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.loading import Params, load_params
from dplib.privacy.statement import exact_sum
from dplib.results.run import RunFacts, RunRecord
from dplib.stages.decision import Decision
from dplib.stages.dependencies import in_order, training_digest, training_settings, with_replaced
from dplib.stages.ingest import read_into
from dplib.stages.plan import reading_settings
from dplib.stages.planning import Training
from dplib.stages.trained import RUN, check_code, parse_run, repeat_folder
from dplib.stages.unreadable import file_hashes_of, held_back, why_unreadable
from dplib.workspace.accounts import account_of, identifiers_in
from dplib.workspace.dvc import DvcStore
from dplib.workspace.ledgers import open_ledger, paid_schema
from dplib.workspace.paths import RELEASES, out
from dplib.workspace.sources import check_links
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


@dataclass
class Preview:
    """What the next run would do for one experiment. A refusal may leave fields empty."""

    name: str
    state: Literal["new", "unfinished", "shared", "trained", "refused"] = "new"
    run: RunFacts | None = None
    models: list[str] = field(default_factory=list)  # the ids of the finished models it would get
    metrics_epsilon: float | None = None  # of its published metrics, paid already or not
    charges: list[Cost] = field(default_factory=list)
    left: dict[str, Any] | None = None  # epsilon, delta and runs; public data has no budget
    refusal: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def epsilon(self) -> float | None:
        """The epsilon that the experiment's statement would give."""
        training = self.run.epsilon if self.run else None
        return None if training is None else exact_sum([training, self.metrics_epsilon or 0])


def preview(stored: DvcLookup) -> list[Preview]:
    """Preview each experiment in the order of params.yaml, as if the earlier ones had run."""
    params, previews = stored.params, []
    check_links(params)
    scratch = open_ledger(params, stored.marks).dry_run()
    held = held_back(params, stored.unreadable(), stored.marks)
    real = {charge.id for charge in scratch.charges()}
    for name, experiment in params.experiments.items():
        account, found = account_of(params, experiment.dataset, stored.marks), Preview(name)
        training = Training(params, name, stored.training_split(experiment.dataset))
        before = scratch.balance(account).charges
        try:
            if name not in held and (schema := paid_schema(scratch, training.dataset, account)):
                training.schema = schema.cost.mechanisms
            if name in held:
                with suppress(InputError):
                    found.run = training.run
                raise InputError(held[name])
            released = _train(found, stored, training, scratch, account, real)
            _publish(found, training, scratch, account, released)
        except InputError as error:
            found.state, found.refusal = "refused", str(error)
        balance = scratch.balance(account)
        new = (charge.cost for charge in balance.charges[len(before) :])
        found.charges = [cost for cost in new if cost.mechanisms]
        found.left = balance.left(_one_more(found, training, scratch))
        previews.append(found)
    return previews


def _train(
    found: Preview,
    stored: DvcLookup,
    training: Training,
    scratch: Ledger,
    account: Account,
    real: set[str],
) -> str:
    """Dry-run the `train` stage, and return the id of the training that would be released."""
    name, experiment = found.name, training.experiment
    if experiment.privacy and not experiment.paired:
        found.metrics_epsilon = experiment.release.metrics_epsilon
    if runs := stored.runs(name):
        scratch.declare(account)
        found.state, found.run, found.models = "trained", runs[0], [run.id for run in runs]
        check_code(name, runs[0])
        return found.models[0]
    own_releases = {RELEASES / other for other in training.params.experiments if other != name}
    start = Path(experiment.init_from or "")
    decision = Decision(
        training,
        account,
        stored.digest(name),
        frozenset(stored.retrain.get(name, ())),
        stored.ingested,
        has_start=start.exists() or start not in own_releases,
    )
    known = {charge.id for charge in scratch.charges()}
    try:
        outcomes = decision.dry_run(scratch)
    except InputError:
        with suppress(InputError):
            found.run, found.models = training.run, decision.closed(scratch)
        raise
    runs = [parse_run(name, each[RUN]) for each in outcomes if not isinstance(each, Charge)]
    leased = {each.id for each in outcomes if isinstance(each, Charge)}
    found.models = decision.closed(scratch)
    if not leased:
        found.state, found.run = "trained", runs[0]
    else:
        found.run, found.warnings = training.run, training.plan.warnings()
        if leased & real:
            found.state = "unfinished"
        elif leased <= known and experiment.privacy:
            found.state = "shared"
    return outcomes[0].id if isinstance(outcomes[0], Charge) else runs[0].id


def _publish(
    found: Preview, training: Training, scratch: Ledger, account: Account, id: str
) -> None:
    if not (found.run and found.run.mechanism) or training.experiment.paired:
        return
    if (charge := scratch.find(id)) is None:
        raise InputError(
            f"the ledger {scratch} has not charged for its model; name the ledger that it was "
            f"trained under in DPLIB_LEDGER, or pay for a new one with `dplib retrain {found.name}`"
        )
    if found.metrics_epsilon:  # metrics that are published already stay as they are
        published = scratch.publish(account, charge, found.metrics_epsilon, dict)
        found.metrics_epsilon = published.cost.epsilon


def _one_more(found: Preview, training: Training, scratch: Ledger) -> list[Cost]:
    """Return the costs of one more model like this one."""
    if not (found.run and found.run.delta) or training.experiment.paired:
        return []
    if found.models and (paid := scratch.find(found.models[0])):  # this avoids loading torch
        cost = paid.cost
    else:
        cost = Cost.of_training(training.plan.entries, found.run.delta)
    return [cost, Cost.of_metrics(found.metrics_epsilon)] if found.metrics_epsilon else [cost]
