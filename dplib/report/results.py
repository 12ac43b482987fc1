"""What the report is made from: the contents of the stages' files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dplib.privacy.statement import Statement
from dplib.registry import find_workload
from dplib.results.diagnostics import Diagnostics
from dplib.results.evaluation import Fairness, Membership, MetricValues, Robustness, Scores
from dplib.results.metrics import Metric
from dplib.results.run import BudgetSummary, GateResults, RunFacts, RunRecord

if TYPE_CHECKING:
    from dplib.report.workload import WorkloadReport

ScoresType = TypeVar("ScoresType", bound=Scores)


@dataclass(frozen=True)
class DatasetResult:
    """A data set's quality counts, and its account in the ledger."""

    name: str
    quality: dict[str, int]
    budget: BudgetSummary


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
    diagnostics: Diagnostics
    metrics: MetricValues
    scores: ScoresType
    membership: Membership | None
    fairness: list[Fairness]  # these two have an entry for each repeat, or none
    robustness: list[Robustness]

    @cached_property
    def report(self) -> "WorkloadReport[ScoresType]":
        """What its workload adds to the report."""
        return report_of(self.run)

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


def report_of(run: RunFacts) -> "WorkloadReport[Any]":
    """What a training's workload adds to the report."""
    return find_workload(run.workload).load_report()
