"""What the report is made from: the contents of the stages' files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from dplib.privacy.statement import Statement
from dplib.registry import find_workload, spec_of
from dplib.results.diagnostics import Diagnostics
from dplib.results.evaluation import (
    Estimate,
    Fairness,
    Membership,
    MetricValues,
    Robustness,
    Scores,
)
from dplib.results.history import History, Point, Version
from dplib.results.metrics import Metric
from dplib.results.run import BudgetSummary, GateResults, RunFacts, RunRecord
from dplib.results.service import Schedule

if TYPE_CHECKING:
    from dplib.report.workload import WorkloadReport

ScoresType = TypeVar("ScoresType", bound=Scores)


@dataclass(frozen=True)
class DatasetResult:
    """A data set's quality counts, and its account in the ledger."""

    name: str
    quality: dict[str, int]
    budget: BudgetSummary
    course: Sequence["Spent"] = ()  # after each charge, if the data has a budget


class Spent(NamedTuple):
    """The epsilon that each side of the split had paid at one time."""

    time: datetime
    training: float
    held_out: float | None  # None until it has paid for a check


@dataclass(frozen=True, kw_only=True)
class ExperimentResult(Generic[ScoresType]):
    """One finished experiment. Scores and the membership attack are those of its first repeat."""

    name: str
    dataset: str
    study: str | None
    run: RunRecord
    settings: dict[str, Any]  # see `flat_settings`
    gates: GateResults
    statement: Statement | None  # a run that is withheld, or without privacy, has none
    to_confirm: Sequence[str] = ()  # keys of its data set
    not_promoted: str | None = None  # why it did not replace the release in service
    diagnostics: Diagnostics
    metrics: MetricValues
    scores: ScoresType
    membership: Membership | None
    fairness: list[Fairness]  # these two have an entry for each repeat, or none
    robustness: list[Robustness]

    @cached_property
    def report(self) -> "WorkloadReport[ScoresType]":
        """What its workload adds to the report."""
        return report_of(self.run).led_by(self.scores.headline)

    @property
    def group_metric(self) -> Metric:
        """The metric by which its groups are compared, if it has any."""
        return self.report.METRICS[self.fairness[0].metric]

    @property
    def attack_metric(self) -> Metric:
        """The metric that was attacked, if one was."""
        return self.report.METRICS[self.robustness[0].metric]

    @property
    def is_private(self) -> bool:
        """Whether it was trained with noise, released or not."""
        return self.run.mechanism is not None

    @property
    def why_withheld(self) -> str | None:
        """Why a private model was not released, if it was not."""
        if self.gates.failed:
            return f"a gate failed: {'; '.join(self.gates.failed)}"
        if self.to_confirm and not self.statement:
            return f"not yet confirmed as public: {', '.join(self.to_confirm)}"
        return self.not_promoted

    @property
    def only_clips(self) -> bool:
        """Whether it was clipped and not noised."""
        return not self.is_private and self.run.training.keep_clipping

    @property
    def is_plain(self) -> bool:
        """Whether it was neither clipped nor noised."""
        return not (self.is_private or self.only_clips)

    @property
    def epsilon(self) -> float | None:
        """The release's epsilon, which counts any published metrics, or else the training's."""
        return self.statement.epsilon if self.statement else self.run.epsilon

    @property
    def threshold_warnings(self) -> list[str]:
        """What went wrong with the clipping threshold in any repeat."""
        histories = self.diagnostics.thresholds
        return [
            f"in repeat {repeat}, {warning}" if len(histories) > 1 else warning
            for repeat, history in enumerate(histories, 1)
            for warning in history.warnings
        ]

    @property
    def warnings(self) -> list[str]:
        return self.scores.warnings + self.threshold_warnings

    def axis_label(self, metric: Metric) -> str:
        """A metric with its unit, which may be the data's."""
        return metric.with_unit(self.scores.unit)


Result = ExperimentResult[Any]
Arms = list[Result]


@dataclass(frozen=True, kw_only=True)
class Service:
    """The release that an experiment has in service, which may be of an earlier training."""

    name: str
    dataset: str
    version: Version
    history: History
    schedule: Schedule | None
    is_public: bool = False
    is_public_arm: bool = False  # of a study, which nobody keeps in service

    @cached_property
    def _report(self) -> "WorkloadReport[Any]":
        return find_workload(self.version.workload).load_report()

    @property
    def metric(self) -> Metric:
        """The one that is followed over time."""
        metrics, key = self._report.METRICS, self._report.MONITORED or self.version.headline
        return metrics[key] if key else metrics.headline

    @property
    def baselines(self) -> Mapping[str, str]:
        """The label of each method beside which it is scored."""
        return self._report.FREE_BASELINES

    @cached_property
    def points(self) -> list[Point]:
        return self.history.points_of(self.version.workload)

    def figure(self, point: Point, method: str = "model", key: str | None = None) -> Estimate:
        """A method's figure at a point, by default in the metric that is followed."""
        return point.methods.get(method, {}).get(key or self.metric.key, Estimate(value=None))

    def version_of(self, point: Point) -> Version:
        return self.history.version(point.version) or self.version

    def has_seen(self, point: Point) -> bool | None:
        """Whether a point is a week in the training period of the version that it scores."""
        return point.is_week and self.version_of(point).has_seen(point.time)

    def describe(self) -> str:
        """Which version it is, in a phrase."""
        version = self.version
        period = " on the readings of {} to {}".format(*version.days) if version.days else ""
        return (
            f"v{version.number} since {version.in_service[-1]:%Y-%m-%d}, with epsilon "
            f"{version.epsilon:g}, trained {version.trained:%Y-%m-%d}{period}"
        )

    def describe_in_full(self) -> str:
        """Which version it is, how it last did, and when it is trained again."""
        said = (f"{self.describe()}.", self.describe_latest(), self.describe_schedule())
        return " ".join(filter(None, said))

    def describe_latest(self) -> str | None:
        """Its last score beside the baselines', or why it was not scored."""
        if self.history.problem or not self.points:
            return self.history.problem and f"Not scored: {self.history.problem}."
        point, metric = self.points[-1], self.metric
        others = ", ".join(
            f"{label.lower()} {metric.format(self.figure(point, method).value)}"
            for method, label in self.baselines.items()
        )
        part = f" ({point.days:.1f} days)" if point.is_partial else ""
        number = self.version_of(point).number
        by = "" if number == self.version.number else f", by v{number}"
        own = f"{metric.noun} {metric.format(self.figure(point).value)}"
        when = f"{'week' if point.is_week else 'data'} of {point.time:%Y-%m-%d}"
        return f"On the {when}{part}{by}: {own} ({others})."

    def describe_schedule(self) -> str:
        """When it is trained again, in a sentence."""
        if self.schedule:
            return self.schedule.describe()
        return "It is trained again when its data changes." if self.is_public else ""


def report_of(run: RunFacts) -> "WorkloadReport[Any]":
    """What a training's workload adds to the report."""
    return spec_of(run.config).load_report()
