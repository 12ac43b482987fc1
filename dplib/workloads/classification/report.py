"""A classifier's part of the report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from dplib.report.blocks import (
    Block,
    Cell,
    Heading,
    Table,
    Text,
    example,
    sentences,
    truncation_table,
)
from dplib.report.results import Arms, ExperimentResult
from dplib.report.workload import WorkloadReport
from dplib.workloads.classification.results import (
    ACCURACY,
    ATTACKED,
    BASELINES,
    METRICS,
    NLL,
    ClassificationScores,
)

if TYPE_CHECKING:
    from dplib.report.sections.sweeps import SweepPlot

Labels = ExperimentResult[ClassificationScores]

_MOST_CLASSES = 12  # that each get a column of the confusion matrix
_RADIUS_UNITS = {"images": "pixel ranges", "table": "shares of each number's range"}


class ClassificationReport(WorkloadReport[ClassificationScores]):
    """Predicted labels beside the baselines, and the confusion matrix."""

    METRICS, SCORES = METRICS, ClassificationScores
    BASELINES: ClassVar = {
        "majority": "Majority class",
        "zero_shot": "Zero-shot",
        "public_only": "Public rows only",
        "logistic": "Logistic, not private",
    }
    YARDSTICKS = ("logistic",)
    FREE_BASELINES: ClassVar = {"majority": BASELINES["majority"]}
    STUDY_BASELINES = tuple(BASELINES)
    GROUP_CURVES = (NLL, ATTACKED)

    def summary(self, result: Labels) -> str:
        return self.describe_standings(result, BASELINES)

    def section(self, result: Labels) -> Iterator[Block]:
        scores = result.scores
        yield Heading("Predicted labels")
        yield Text(self.summary(result))
        yield self.methods_table(scores.methods, METRICS.main)
        public = "The data set has no public records, so there is no baseline of public rows only."
        if "public_only" in scores.methods:
            public = (
                f"Public rows only is a classifier fitted to the {scores.public_records:,} public "
                "records, at no cost in privacy: private training is worth only what it adds to "
                "that."
            )
        reading = sentences(
            f"Over {scores.records:,} of {scores.held_out:,} held-out records; NLL is in nats a "
            f"record{', and the model is the first repeat' * (result.run.repeats > 1)}. The "
            "majority class is the commonest label in training.",
            "logistic" in scores.methods
            and "The logistic regression reads the training records with no privacy: it is a "
            "yardstick, and could not be released.",
            public,
        )
        yield Text(reading, "reading")
        yield from _confusion(scores)
        if not scores.truncation:  # an image or a row, as numbers, would tell a reader nothing
            return
        limit = result.run.config["model"]["max_input_tokens"]
        yield truncation_table(scores.truncation, {"inputs": limit})
        for each in scores.examples:
            is_right = each.predicted == each.label
            verdict = "right" if is_right else f"wrong: the label is {each.label}"
            yield example({"Input": each.input, "Predicted": f"{each.predicted} ({verdict})"})
        if not scores.examples:
            yield Text("The report shows no private record.", "reading")

    def radius_unit(self, result: Labels) -> str:
        return _RADIUS_UNITS.get(result.settings["data.kind"]) or super().radius_unit(result)

    def sweeps(self, arms: Arms) -> Iterator["SweepPlot"]:
        from dplib.workloads.classification.sweeps import classifier_sweeps  # loads matplotlib

        return classifier_sweeps(arms)


def _confusion(scores: ClassificationScores) -> Iterator[Block]:
    columns, rows = scores.classes if len(scores.classes) <= _MOST_CLASSES else [], []
    for true, (name, counts) in enumerate(zip(scores.classes, scores.confusion, strict=True)):
        right = ACCURACY.format(counts[true] / sum(counts) if any(counts) else None)
        cells = [
            Cell(f"{count:,}", style="right" if said == true else None)
            for said, count in enumerate(counts[: len(columns)])
        ]
        rows.append([Cell(name), Cell(f"{sum(counts):,}"), Cell(right), *cells])
    yield Table(["True label", "Records", "Right", *columns], rows)
    if columns:
        yield Text(
            "Under each label is how often the model predicted it; the shaded counts are right.",
            "reading",
        )
