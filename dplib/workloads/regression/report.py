"""The metrics of a regression, and its part of the report."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from dplib.report.blocks import Block, Heading, Plot, Text
from dplib.report.findings import Finding, Kind
from dplib.report.results import ExperimentResult
from dplib.report.scores import Comparison, as_score, ranking_score, standing
from dplib.report.workload import WorkloadReport
from dplib.results.evaluation import Estimate, Scores
from dplib.results.metrics import Metric, Metrics, attack_metrics, group_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

R2, RMSE = Metric("r2", "R²", higher_is_better=True, decimals=3), Metric("rmse", "RMSE")
MAE, PINBALL = RMSE.variant("mae", "MAE"), RMSE.variant("pinball", "Pinball loss")
COVERAGE = Metric("coverage", "90% interval covers", higher_is_better=None, is_share=True)
BIAS = Metric("bias", "Mean error", higher_is_better=None)
SCORED = (R2, RMSE, MAE, BIAS, PINBALL, COVERAGE)
METRICS = Metrics((R2, RMSE, MAE), (*SCORED, *group_metrics(RMSE), *attack_metrics(RMSE)))

_LEAST_COVERAGE = 0.87
_LARGEST_BIAS = 0.1  # of the RMSE
NARROW = Kind(
    "The intervals hold too few labels",
    "numbers",
    "No prediction leaves the label's range, so check that under `numbers`. Held-out data of "
    "another kind or time can cause this too, and so can a low `training.clip_norm`.",
)
BIASED = Kind(
    "The predictions are off on average",
    "training.clip_norm",
    "Sums of predictions will be off too. A few very large labels cause this, since clipping and "
    "the label's range under `numbers` both limit their pull. Raise whichever cuts them off.",
)


class Part(BaseModel):
    """Held-out records of like predictions: the means of those, and where their labels fell."""

    predicted: float
    q05: float
    q95: float
    label: Estimate
    below: Estimate  # the share of the labels under their own q05
    above: Estimate


class RegressionScores(Scores):
    """A regression beside its baselines. Few held-out units give no `parts`."""

    parts: tuple[Part, ...] = ()


Result = ExperimentResult[RegressionScores]


class RegressionReport(WorkloadReport[RegressionScores]):
    """Predicted amounts beside what costs no privacy, and beside models without privacy."""

    METRICS, SCORES = METRICS, RegressionScores
    BASELINES: ClassVar = {
        "mean": "Training mean",
        "public_only": "Public records alone",
        "trees": "Trees, not private",
        "ridge": "Ridge, not private",
    }
    YARDSTICKS = ("trees", "ridge")
    FREE_BASELINES: ClassVar = {"mean": "Mean label"}
    STUDY_BASELINES = tuple(BASELINES)
    GROUP_NOTE = "A group whose labels vary more has a larger error under any model."

    def summary(self, result: Result) -> str:
        names = {
            "mean": "the training mean",
            "public_only": "a model of the public records alone",
            "trees": "boosted trees without privacy",
            "ridge": "a ridge regression without privacy",
        }
        return self.describe_standings(result, names)

    def best_yardstick(self, result: Result) -> Comparison | None:
        scores = self.baselines(result)
        if not (names := scores.keys() & self.YARDSTICKS):
            return None
        best = max(sorted(names), key=lambda name: scores[name].value)
        found = standing(R2, ranking_score(result), scores[best])
        return Comparison(self.BASELINES[best], R2.format(scores[best].value), found)

    def findings(self, result: Result) -> Iterator[Finding]:
        """Each is raised only if the whole 95% interval of its figure is off."""
        own = result.scores.methods["model"]
        if (most := own[COVERAGE.key].high) is not None and most < _LEAST_COVERAGE:
            share = COVERAGE.format(own[COVERAGE.key].value)
            yield Finding(NARROW, f"the 90% interval holds {share} of the labels")
        bias, limit = own.get(BIAS.key), _LARGEST_BIAS * (own[RMSE.key].value or 0)
        if bias and bias.value and max(bias.low or 0, -(bias.high or 0)) > limit:
            way = "high" if bias.value > 0 else "low"
            yield Finding(BIASED, f"they are {BIAS.format(abs(bias.value))} too {way}")

    def section(self, result: Result) -> Iterator[Block]:
        yield Heading("Predicted amounts")
        yield Text(self.summary(result))
        yield self.methods_table(result.scores.methods, SCORED)
        yield Text(
            f"Over {result.scores.records:,} held-out records. R² is the share of the label's "
            f"variance that a method explains. The errors are in the unit of {result.scores.unit}, "
            "and a mean error above zero means that predictions are too high. The pinball loss "
            "scores the two ends of the interval. A method that is not private reads the training "
            "records as they are: it is a yardstick, and could not be released.",
            "reading",
        )
        if parts := result.scores.parts:
            yield Plot(
                partial(parts_figure, result.scores),
                "Labels against predictions, and the shares of them outside the interval",
                f"The held-out records in {len(parts)} even parts, from the lowest predictions to "
                "the highest. On the left, each part's mean label should lie on the dashed line. "
                "On the right, 5% of its labels should fall on each side of their interval. Bars "
                "are 95% intervals.",
            )

    def radius_unit(self, result: Result) -> str:
        return "shares of each number's range"


def parts_figure(scores: RegressionScores) -> "Figure":
    """Whether the means and both ends of the interval are right, at each level of prediction."""
    from matplotlib.ticker import PercentFormatter

    from dplib.report.plotting import BLUE, GREY, LOOKS, new_panels, shortened, with_bars

    figure, (left, right) = new_panels(1, 2, 2.8)
    parts, name = scores.parts, shortened(scores.unit or "label")
    x = [part.predicted for part in parts]

    def bars(key: str) -> Any:
        figures: list[Estimate] = [getattr(part, key) for part in parts]
        return with_bars([as_score(each) or (math.nan,) * 3 for each in figures])

    ends = [part.q05 for part in parts], [part.q95 for part in parts]
    left.fill_between(x, *ends, color=BLUE, alpha=0.15, linewidth=0, label="Mean 90% interval")
    left.plot(x, x, "--", color=GREY, linewidth=0.8)
    left.errorbar(x, *bars("label"), label="Mean label", linestyle="none", **LOOKS[0])
    left.set(xlabel=f"predicted {name}", ylabel=name)
    right.axhline(0.05, linestyle="--", color=GREY, linewidth=0.8)
    right.errorbar(x, *bars("above"), label="Above the interval", **LOOKS[1])
    right.errorbar(x, *bars("below"), label="Below the interval", **LOOKS[2])
    right.set(xlabel=f"predicted {name}", ylabel="share of the labels")
    right.set_ylim(0, max(right.get_ylim()[1], 0.1))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=4)
    return figure
