"""The metrics of a regression, and its part of the report."""

from collections.abc import Iterator
from typing import ClassVar

from dplib.report.blocks import Block, Heading, Text
from dplib.report.results import ExperimentResult
from dplib.report.workload import WorkloadReport
from dplib.results.evaluation import Scores
from dplib.results.metrics import Metric, Metrics, attack_metrics, group_metrics

R2, RMSE = Metric("r2", "R²", higher_is_better=True, decimals=3), Metric("rmse", "RMSE")
MAE, PINBALL = RMSE.variant("mae", "MAE"), RMSE.variant("pinball", "Pinball loss")
COVERAGE = Metric("coverage", "90% interval covers", higher_is_better=None, is_share=True)
SCORED = (R2, RMSE, MAE, PINBALL, COVERAGE)
METRICS = Metrics((R2, RMSE, MAE), (*SCORED, *group_metrics(RMSE), *attack_metrics(RMSE)))


class RegressionReport(WorkloadReport[Scores]):
    """Predicted amounts beside the training mean, and beside boosted trees without privacy."""

    METRICS, SCORES = METRICS, Scores
    BASELINES: ClassVar = {
        "mean": "Training mean",
        "trees": "Trees, not private",
        "ridge": "Ridge, not private",
    }
    YARDSTICKS = ("trees", "ridge")
    FREE_BASELINES: ClassVar = {"mean": "Mean label"}
    STUDY_BASELINES = tuple(BASELINES)
    GROUP_NOTE = "A group whose labels vary more has a larger error under any model."

    def summary(self, result: ExperimentResult[Scores]) -> str:
        names = {"mean": "the training mean", "trees": "boosted trees without privacy"}
        names["ridge"] = "a ridge regression without privacy"
        return self.describe_standings(result, names)

    def section(self, result: ExperimentResult[Scores]) -> Iterator[Block]:
        yield Heading("Predicted amounts")
        yield Text(self.summary(result))
        yield self.methods_table(result.scores.methods, SCORED)
        yield Text(
            f"Over {result.scores.records:,} held-out records. R² is the share of the label's "
            f"variance that a method explains. The errors are in the unit of {result.scores.unit}, "
            "and the pinball loss scores the two ends of the interval. A method that is not "
            "private reads the training records as they are: it is a yardstick, and could not be "
            "released.",
            "reading",
        )

    def radius_unit(self, result: ExperimentResult[Scores]) -> str:
        return "shares of each number's range"
