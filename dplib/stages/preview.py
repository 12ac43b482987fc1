"""Work out what the next `dvc repro` would find, train and be charged, and change nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from dplib.data.kinds import reader_of
from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost, plain_total
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.loading import Params, load_params
from dplib.privacy.statement import exact_sum
from dplib.report.descriptions import (
    count,
    describe_rates,
    describe_room,
    meaning,
    unit_of,
    who_is_protected,
)
from dplib.report.findings import Finding, preflight_findings
from dplib.results.run import Remainder, RunFacts, RunRecord
from dplib.results.service import Lifetime, Schedule
from dplib.stages.decision import Decision
from dplib.stages.dependencies import in_order, training_digest, training_settings
from dplib.stages.ingest import read_into
from dplib.stages.lifetime import lifetime, wanted_epsilon
from dplib.stages.plan import reading_settings
from dplib.stages.planning import Training
from dplib.stages.schedule import Lineage, Occasion
from dplib.stages.trained import RUN, check_code, parse_run, repeat_folder
from dplib.stages.unreadable import file_hashes_of, held_back, why_unreadable
from dplib.workspace.accounts import account_of, identifiers_in
from dplib.workspace.dvc import DvcStore
from dplib.workspace.erasures import erased_units
from dplib.workspace.ledgers import open_ledger, paid_schema
from dplib.workspace.paths import RELEASES, out
from dplib.workspace.sources import check_links, check_side_files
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

    def digests(self, name: str) -> dict[str, str]:
        """Return the digest of each split of an experiment's data."""
        return self._data(self.params.experiments[name].dataset).digests

    def training_split(self, dataset: str) -> Any:
        """Open a data set's training split."""
        if (read := self._data(dataset)).refusal:
            raise InputError(read.refusal)
        file = read.validated / "train.parquet"
        return reader_of(self.params.datasets[dataset]).open(file, self.scratch)

    def runs(self, name: str, data: str) -> list[RunRecord]:
        """Return each repeat's run.json, if DVC will keep the training or restore it."""
        files = self._dvc.find_training(name, training_settings(self.params, name), data)
        folders = map(repeat_folder, range(self.params.experiments[name].repeats))
        runs = (files[(each / RUN).as_posix()] for each in folders) if files else ()
        return [parse_run(name, file.read_bytes()) for file in runs]

    def _data(self, name: str) -> _Read:
        if name not in self._read:
            self._read[name] = self._find(name)
        return self._read[name]

    def _find(self, name: str) -> _Read:
        if name in self._current:
            validated = out("validate", name)
            return _Read(out("ingest", name), validated, read_json(validated / "digests.json"))
        folder, dataset = self.scratch / name, self.params.datasets[name]
        erased = erased_units(self.params, name)
        folder.mkdir()
        try:
            read_into(folder, dataset, erased)
            digests = reader_of(dataset).split(dataset, folder / "records.parquet", folder)
        except InputError as error:
            known = identifiers_in(folder) or file_hashes_of(self.params, name)
            write_json(folder / "marks.json", known)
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

    training: Training
    account: Account
    state: Literal["new", "unfinished", "shared", "trained", "refused"] = "new"
    run: RunFacts | None = None
    models: list[str] = field(default_factory=list)  # the ids of the finished models it would get
    metrics_epsilon: float | None = None  # of its published metrics, paid already or not
    charges: list[Cost] = field(default_factory=list)
    left: Remainder | None = None  # public data has no budget
    refusal: str | None = None
    warnings: list[str] = field(default_factory=list)
    schedule: Schedule | None = None
    lifetime: Lifetime | None = None
    time: str | None = None

    def measure_time(self) -> None:
        """Time a few units, if there is a training to come and its model can be built here."""
        if self.state != "new":
            return
        from dplib.stages.timing import describe_seconds, expected_seconds  # which loads torch

        with suppress(InputError):  # such as a GPU that only the worker has
            if (seconds := expected_seconds(self.training)) is not None:
                self.time = f"{describe_seconds(seconds)} of training on this machine"

    @property
    def epsilon(self) -> float | None:
        """The epsilon that the experiment's statement would give."""
        training = self.run.epsilon if self.run else None
        return None if training is None else exact_sum([training, self.metrics_epsilon or 0])

    def figures(self) -> dict[str, Any]:
        """Return what `dplib plan --json` says of the experiment."""
        experiment, run, total = self.training.experiment, self.run, plain_total(self.charges)
        mechanism = run.mechanism if run else None
        return {
            "dataset": experiment.dataset,
            "state": self.state,
            "refusal": self.refusal,
            "unit": unit_of(run) if run and mechanism else None,
            "protected": self._protected(),
            "epsilon": self.epsilon,
            "delta": run.delta if run else None,
            "meaning": self._meaning(),
            "noise_multiplier": mechanism and mechanism.noise_multiplier,
            "last_noise_multiplier": mechanism and mechanism.last_noise_multiplier,
            "sample_rate": mechanism and mechanism.sample_rate,
            "steps": mechanism.steps if mechanism else (run or experiment).training.steps,
            "repeats": experiment.repeats,
            "search": run.search.model_dump() if run and run.search else None,
            "metrics_epsilon": self.metrics_epsilon,
            "charges": [
                {"kind": cost.kind, "epsilon": cost.epsilon, "delta": cost.delta}
                for cost in self.charges
            ],
            "cost": {"epsilon": total.epsilon, "delta": total.delta},
            "left": self.left and self.left.model_dump(),
            "schedule": self.schedule and self.schedule.model_dump(mode="json"),
            "lifetime": self.lifetime and self.lifetime.model_dump(mode="json"),
            "findings": [f.kind._asdict() | {"evidence": f.evidence} for f in self._findings()],
        }

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield the same for a reader, each text with its label."""
        if protected := self._protected():
            yield "Protects", protected
        if self.run and (mechanism := self.run.mechanism):
            yield "Epsilon", f"{self.epsilon:g} at delta {self.run.delta:g}, {self._meaning()}"
            noise = f"multiplier {mechanism.noise_multiplier:g}"
            if last := mechanism.last_noise_multiplier:
                noise += f", falling to {last:g},"
            steps, rate = count(mechanism.steps, "step"), mechanism.sample_rate
            yield "Noise", f"{noise} over {steps}, at a sampling rate of {rate:.4g}"
        if self.run and (search := self.run.search):
            optimizer = self.run.training.optimizer  # to which the listed rates have to be suited
            said = f"{len(search.candidates)} trials with {optimizer}, each as long as a training"
            if noise_multiplier := search.trial_noise_multiplier:
                said += f", at multiplier {noise_multiplier:g} and within the epsilon"
            yield "Search", f"{said}. {rates}" if (rates := describe_rates(search)) else said
        if self.time:
            yield "Time", self.time
        yield "Cost", self.describe_cost()
        if not self.left:
            yield "Left", "no limit, since the data is declared public"
        elif self.left.runs is None:
            yield "Left", f"epsilon {self.left.epsilon:g}"
        else:
            yield "Left", describe_room(self.left.runs)
        if self.schedule:
            yield "Schedule", self.schedule.describe()
        if self.lifetime:
            yield "Lasts", self.lifetime.describe()
        if self.refusal:
            yield "Refusal", self.refusal
        for each in self._findings():
            yield "Finding", f"{each.kind.title}: {each.evidence}. {each.kind.remedy}"

    def describe_cost(self) -> str:
        """What the run would be charged, and for what."""
        total = plain_total(self.charges)
        paid_for = [count(total.runs, "training")] if total.runs else []
        if any(each.kind == "metrics" for each in self.charges):
            paid_for.append("the published metrics")
        amount = f"epsilon {total.epsilon:g} and delta {total.delta:g}"
        return f"{amount}, for {' and '.join(paid_for)}" if self.charges else "nothing"

    def _protected(self) -> str | None:
        return "; ".join(filter(None, who_is_protected(self.run))) if self.run else None

    def _meaning(self) -> str | None:
        if self.epsilon is None or not (self.run and self.run.delta):
            return None
        return ": ".join(filter(None, meaning(self.epsilon, self.run.delta))) or None

    def _findings(self) -> list[Finding]:
        settings = self.training.dataset, self.training.experiment
        run = self.run
        return preflight_findings(*settings, run, self.epsilon, self.warnings) if run else []


def preview(stored: DvcLookup, wanted: timedelta | None = None) -> list[Preview]:
    """Preview each experiment in the order of params.yaml, as if the earlier ones had run.

    With `wanted`, also find the epsilon at which each budget would last that long.
    """
    params, previews = stored.params, []
    check_links(params)
    check_side_files(params)
    scratch = open_ledger(params, stored.marks).dry_run()
    held = held_back(params, stored.unreadable(), stored.marks)
    real = {charge.id for charge in scratch.charges()}
    for name, experiment in params.experiments.items():
        account = account_of(params, experiment.dataset, stored.marks)
        training = Training(params, name, partial(stored.training_split, experiment.dataset))
        found, before = Preview(training, account), scratch.balance(account)
        try:
            if name in held:
                with suppress(InputError):
                    found.run = training.run
                raise InputError(held[name])
            if schema := paid_schema(scratch, training.dataset, account):
                training.schema = schema.cost.mechanisms
            _publish(found, scratch, _train(found, stored, scratch, real))
        except InputError as error:
            found.state, found.refusal = "refused", str(error)
        balance = scratch.balance(account)
        new = (charge.cost for charge in balance.charges[len(before.charges) :])
        found.charges = [cost for cost in new if cost.mechanisms and cost.kind != "check"]
        found.left = balance.left(run := _one_more(found, scratch))
        if found.schedule and found.left and run:
            found.schedule.has_room = (found.left.runs or 0) >= experiment.repeats
            found.lifetime = lifetime(training, found.schedule, found.left)
            if found.lifetime and wanted:
                found.lifetime.wanted = wanted_epsilon(training, before, run, wanted)
        previews.append(found)
    return previews


def _train(found: Preview, stored: DvcLookup, scratch: Ledger, real: set[str]) -> str:
    """Dry-run the `train` stage, and return the id of the training that would be released."""
    training, account = found.training, found.account
    name, experiment = training.name, training.experiment
    if experiment.privacy and not experiment.paired:
        found.metrics_epsilon = experiment.release.metrics_epsilon
    digests, asked = stored.digests(name), stored.retrain.get(name, [])
    occasion = Occasion(digest := training_digest(training.params, name, digests), asked)
    if not training.dataset.public:
        lineage = Lineage(training.params, name, scratch, account, digests)
        lineage.adopt()
        occasion = lineage.occasion(asked)
    found.schedule = occasion.schedule
    if runs := stored.runs(name, occasion.dependency):
        scratch.declare(account)
        found.state, found.run, found.models = "trained", runs[0], [run.id for run in runs]
        check_code(name, runs[0])
        return found.models[0]
    own_releases = {RELEASES / other for other in training.params.experiments if other != name}
    start = Path(experiment.init_from or "")
    decision = Decision(
        training,
        account,
        digest,
        frozenset(occasion.replaced),
        stored.ingested,
        digests["test"],
        has_start=start.exists() or start not in own_releases,
    ).as_begun(scratch)
    found.training = training = decision.training
    training.start_warm(scratch, occasion.parent)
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


def _publish(found: Preview, scratch: Ledger, id: str) -> None:
    if not (found.run and found.run.mechanism) or found.training.experiment.paired:
        return
    if (charge := scratch.find(id)) is None:
        raise InputError(
            f"the ledger {scratch} has not charged for its model; name the ledger that it was "
            "trained under in DPLIB_LEDGER, or pay for a new one with "
            f"`dplib retrain {found.training.name}`"
        )
    if found.metrics_epsilon:  # metrics that are published already stay as they are
        published = scratch.publish(found.account, charge, found.metrics_epsilon, dict)
        found.metrics_epsilon = published.cost.epsilon


def _one_more(found: Preview, scratch: Ledger) -> list[Cost]:
    """Return the costs of one more model like this one."""
    if not (found.run and found.run.delta) or found.training.experiment.paired:
        return []
    if found.models and (paid := scratch.find(found.models[0])):  # this avoids loading torch
        cost = paid.cost
    else:
        cost, _ = found.training.charged()
    return [cost, Cost.of_metrics(found.metrics_epsilon)] if found.metrics_epsilon else [cost]
