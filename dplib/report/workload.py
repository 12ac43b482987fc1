"""What a workload adds to the report. Its folder has a subclass, which loads no model."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, Self

from dplib.report.blocks import Block, Cell, Table, estimate_cell
from dplib.report.results import Arms, ExperimentResult, ScoresType
from dplib.report.scores import (
    Comparison,
    Score,
    as_score,
    format_deviation,
    ranking_score,
    standing,
)
from dplib.results.evaluation import Methods, Scores
from dplib.results.metrics import Metric, Metrics
from dplib.results.run import RunFacts

if TYPE_CHECKING:
    from dplib.report.findings import Finding
    from dplib.report.sections.sweeps import SweepPlot

_STANDINGS = {
    "better": "beats {}",
    "no clear gap": "does not beat {} by more than the spread",
    "worse": "is worse than {}",
}
_BESIDE = _STANDINGS | {"no clear gap": "is within the spread of {}"}  # a yardstick


class Protected(NamedTuple):
    """The unit that a statement names, and what a reader might wrongly assume of it."""

    unit: str
    caveat: str | None = None
    sensitivity: int = 1  # by how many clip norms one unit can move a step's sum


class WorkloadReport(ABC, Generic[ScoresType]):
    """A workload's own section, and its answers to what the shared sections ask."""

    METRICS: Metrics
    SCORES: ClassVar[type[Scores]]
    BASELINES: ClassVar[Mapping[str, str]]  # the label of each other method in its scores
    YARDSTICKS: ClassVar[Sequence[str]] = ()  # baselines that could not be released in its place
    # The labels of those that need no training data, beside which a release in service is scored.
    FREE_BASELINES: ClassVar[Mapping[str, str]] = {}
    MONITORED: ClassVar[str | None] = None  # the metric that is followed, if not the headline
    STUDY_BASELINES: ClassVar[Sequence[str]] = ()  # those that get a column in a study's table
    RECORDS: ClassVar[str] = "records"  # what is scored and attacked
    GROUP_NOTE: ClassVar[str | None] = None  # on how to compare its groups
    GROUP_CURVES: ClassVar[Sequence[Metric]] = ()  # further ones to draw against the noise

    def led_by(self, headline: str | None) -> Self:
        """The same report for scores that name their own headline."""
        report = copy(self)
        report.METRICS = self.METRICS.led_by(headline)
        return report

    @abstractmethod
    def summary(self, result: ExperimentResult[ScoresType]) -> str:
        """How well the model does, in one line."""

    @abstractmethod
    def section(self, result: ExperimentResult[ScoresType]) -> Iterable[Block]:
        """The model beside its baselines, within the experiment's part of the page."""

    def findings(self, result: ExperimentResult[ScoresType]) -> Iterable["Finding"]:
        """What is wrong with the experiment, beyond what is checked for every workload."""
        return ()

    def protected(self, run: RunFacts) -> Protected:
        """Who a private training protects."""
        if run.unit_column:
            return Protected(run.unit_column)
        return Protected("record", "not a whole person")

    def baselines(self, result: ExperimentResult[ScoresType]) -> dict[str, Score]:
        """Each baseline's figure in the metric by which models are ranked."""
        key, methods = self.METRICS.ranking.key, result.scores.methods
        scores = {name: as_score(methods[name][key]) for name in methods if name != "model"}
        return {name: score for name, score in scores.items() if score}

    def best_baseline(self, result: ExperimentResult[ScoresType]) -> Comparison | None:
        """The best of the simple methods that could be used in the model's place."""
        metric, scores = self.METRICS.ranking, self.baselines(result)
        if not (usable := [name for name in scores if name not in self.YARDSTICKS]):
            return None
        best = max(usable, key=lambda name: metric.sign * scores[name].value)
        found = standing(metric, ranking_score(result), scores[best])
        return Comparison(self.BASELINES[best], metric.format(scores[best].value), found)

    def beats_baselines(self, result: ExperimentResult[ScoresType], metric: Metric) -> bool:
        """Whether the model clearly beats every simple method, in the task that `metric` scores."""
        best = self.best_baseline(result)
        return best is not None and best.standing == "better"

    def best_yardstick(self, result: ExperimentResult[ScoresType]) -> Comparison | None:
        """A good model without privacy, which shows what privacy cost where there is no twin."""
        return None

    def radius_unit(self, result: ExperimentResult[ScoresType]) -> str:
        """What the radius of an adversarial attack is measured in."""
        return "the input's units"

    def membership_note(self, result: ExperimentResult[ScoresType]) -> str | None:
        """What else than memorising can move the curve of the membership attack."""
        return "A test file that differs in kind from the training file can move this curve too."

    def task(self, result: ExperimentResult[ScoresType]) -> Hashable:
        """Experiments with no `study` are set side by side only if this is the same."""
        return None

    def variant(self, result: ExperimentResult[ScoresType]) -> str | None:
        """A word for the form of the model, where arms are often made to differ in that."""
        return None

    def sweeps(self, arms: Arms) -> Iterable["SweepPlot"]:
        """Its own plots of a study whose arms vary one setting."""
        return ()

    def study_section(self, arms: Arms) -> Iterable[Block]:
        """Its own comparisons between a study's arms."""
        return ()

    def describe_standings(
        self, result: ExperimentResult[ScoresType], names: Mapping[str, str], is_win: bool = True
    ) -> str:
        """The model's figure, and where it stands against each baseline, which `names` words."""
        metric, own = self.METRICS.ranking, ranking_score(result)
        figure = metric.format(own.value if own else None)
        if deviation := format_deviation(result, metric):
            figure += f" {deviation} repeats"
        verbs = _STANDINGS if is_win else _STANDINGS | {"better": "is above {}"}
        clauses = (
            (_BESIDE if name in self.YARDSTICKS else verbs)[standing(metric, own, score)].format(
                f"{names[name]} ({metric.format(score.value)})"
            )
            for name, score in self.baselines(result).items()
        )
        compared = ", and ".join(clauses)
        return f"{metric.label} {figure}." + (f" It {compared}." if compared else "")

    def method_cell(self, method: str, labels: Mapping[str, str] | None = None) -> Cell:
        """The heading of a method's row. `labels` replace those of `BASELINES`."""
        if method == "model":
            return Cell("This model", style="model")
        return Cell({**self.BASELINES, **(labels or {})}[method])

    def methods_table(
        self, methods: Methods, metrics: Sequence[Metric], labels: Mapping[str, str] | None = None
    ) -> Table:
        """A row for each method, and a column for each metric."""
        rows = [
            [self.method_cell(name, labels), *(estimate_cell(own.get(m.key), m) for m in metrics)]
            for name, own in methods.items()
        ]
        return Table(["Method", *(metric.label for metric in metrics)], rows)
