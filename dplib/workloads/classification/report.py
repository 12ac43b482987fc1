"""A classifier's part of the report."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from dplib.report.blocks import (
    Block,
    Box,
    Cell,
    Heading,
    Plot,
    Table,
    Text,
    estimate_cell,
    example,
    sentences,
    truncation_table,
    with_code,
)
from dplib.report.findings import Finding
from dplib.report.results import Arms
from dplib.report.scores import Comparison, ranking_score, score_of, standing
from dplib.report.workload import WorkloadReport
from dplib.results.metrics import Metric
from dplib.workloads.classification.results import (
    ACCURACY,
    ATTACKED,
    AUROC,
    AVERAGE_PRECISION,
    BALANCED,
    BASELINES,
    BRIER,
    MACRO_F1,
    METRICS,
    NLL,
    OF_EACH_CLASS,
    OF_LABELS,
    PRECISION,
    RECALL,
    YARDSTICKS,
    ClassificationScores,
    PrecisionRecall,
)
from dplib.workloads.classification.verdicts import (
    FAR_SHORT,
    Labels,
    label_findings,
    listed,
    mean_risk,
    ranks_well,
    shortfall,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dplib.report.sections.sweeps import SweepPlot

_MOST_CLASSES = 12  # that each get a column of the confusion matrix
_MOST_BESIDE_TOTALS = 8  # such columns, that leave room for the sums of the rows
_MOST_OPEN = 5  # classes, whose table of rankings is not folded away
_RECALLS = (0.25, 0.5, 0.75, 0.9)
_IN_THE_TABLE = (ACCURACY, BALANCED, MACRO_F1, AUROC, AVERAGE_PRECISION, NLL, BRIER)
_RADIUS_UNITS = {"images": "pixel ranges", "table": "shares of each number's range"}


class ClassificationReport(WorkloadReport[ClassificationScores]):
    """Predicted labels beside the baselines, and the confusion matrix."""

    METRICS, SCORES = METRICS, ClassificationScores
    BASELINES: ClassVar = {
        "majority": "Majority class",
        "zero_shot": "Zero-shot",
        "public_only": "Public rows only",
        "logistic": "Logistic, not private",
        "trees": "Boosted trees, not private",
    }
    YARDSTICKS = YARDSTICKS
    FREE_BASELINES: ClassVar = {"majority": BASELINES["majority"]}
    STUDY_BASELINES = tuple(BASELINES)
    GROUP_CURVES = (NLL, ATTACKED)

    def summary(self, result: Labels) -> str:
        scores, best = result.scores, self.best_baseline(result)
        verdict, why = best and best.standing, shortfall(result, self.METRICS.ranking)
        auroc = AUROC.format(own.value if (own := score_of(result, AUROC)) else None)
        return sentences(
            self.describe_standings(result, BASELINES, is_win=verdict != "far short"),
            verdict == "far short" and f"That is no win: {why}.",
            verdict == "ranks better" and f"Yet its probabilities rank well, with AUROC {auroc}.",
            _describe_labels(scores, "The first repeat's" if result.run.repeats > 1 else "Its"),
            _describe_missed(scores),
        )

    def best_baseline(self, result: Labels) -> Comparison | None:
        best = super().best_baseline(result)
        if best and best.standing == "better":
            is_short = shortfall(result, self.METRICS.ranking)
            return best._replace(standing="far short") if is_short else best
        if best and best.name == self.BASELINES["majority"] and ranks_well(result):
            return best._replace(standing="ranks better")
        return best

    def best_yardstick(self, result: Labels) -> Comparison | None:
        metric, scores = self.METRICS.ranking, self.baselines(result)
        if not (names := [name for name in scores if name in YARDSTICKS]):
            return None
        best = max(names, key=lambda name: scores[name].value)
        found = standing(metric, ranking_score(result), scores[best])
        return Comparison(self.BASELINES[best], metric.format(scores[best].value), found)

    def findings(self, result: Labels) -> Iterator[Finding]:
        if (best := self.best_baseline(result)) and best.standing == "far short":
            yield Finding(FAR_SHORT, shortfall(result, self.METRICS.ranking) or "")
        yield from label_findings(result.scores)

    def section(self, result: Labels) -> Iterator[Block]:
        scores = result.scores
        yield Heading("Predicted labels")
        yield Text(self.summary(result))
        shown = dict.fromkeys([self.METRICS.headline, *_IN_THE_TABLE])
        measured = [metric for metric in shown if metric.key in scores.methods["model"]]
        yield self.methods_table(scores.methods, measured)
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
            scores.rarest and f"The class {scores.rarest} is rare, so plain accuracy says little.",
            scores.by_class and _describe_ranking(scores),
            scores.methods.keys() & {*YARDSTICKS}
            and "What is not private reads the training records as they are: it is a yardstick, "
            "and could not be released.",
            public,
        )
        yield Text(reading, "reading")
        yield from _confusion(scores)
        yield from self._rankings(scores)
        yield from _strengths(scores)
        yield from self._risks(scores)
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

    def _rankings(self, scores: ClassificationScores) -> Iterator[Block]:
        """How well each of more than two classes is told from the others."""
        if len(scores.by_class) > 2:
            methods = ["model", *(name for name in scores.methods if name in YARDSTICKS)]
            pairs = [(metric, method) for metric in OF_EACH_CLASS for method in methods]
            headings = [Cell(m.label, [self.method_cell(method).text]) for m, method in pairs]
            rows = [
                [Cell(name), *(estimate_cell(own[method][m.key], m) for m, method in pairs)]
                for name, own in scores.by_class.items()
            ]
            table = Table(["Class", *headings], rows)
            yield Box([table], "Each class against all others", is_open=len(rows) <= _MOST_OPEN)

    def _risks(self, scores: ClassificationScores) -> Iterator[Block]:
        """How far the probabilities can be taken as they are, and what thresholds on them give."""
        if "model" not in scores.calibration:
            return
        yield Heading("Probabilities")
        means, points = mean_risk(scores), scores.precision_recall.get("model")
        caption = sentences(
            "Probabilities that are true risks lie on the diagonal; bars are 95% intervals.",
            means
            and f"The mean probability of {scores.positive} is {means[0]:.1%}, and "
            f"{means[1]:.1%} of the records have that class.",
            points
            and "On the right, each threshold gives a precision and a recall, and the dotted line "
            "is that of guessing.",
        )
        labels = {method: self.method_cell(method).text for method in scores.calibration}
        title = "Calibration, and precision against recall" if points else "Calibration"
        yield Plot(partial(_draw_risks, scores, labels), title, caption)
        if points:
            yield from _thresholds(scores, points)

    def radius_unit(self, result: Labels) -> str:
        return _RADIUS_UNITS.get(result.settings["data.kind"]) or super().radius_unit(result)

    def sweeps(self, arms: Arms) -> Iterator["SweepPlot"]:
        from dplib.workloads.classification.sweeps import classifier_sweeps  # loads matplotlib

        return classifier_sweeps(arms)


def _confusion(scores: ClassificationScores) -> Iterator[Block]:
    columns, rows = scores.classes if len(scores.classes) <= _MOST_CLASSES else [], []
    has_room = len(columns) <= _MOST_BESIDE_TOTALS
    for true, (name, counts) in enumerate(zip(scores.classes, scores.confusion, strict=True)):
        hits, records, flagged = scores.tally(name)
        shares = (RECALL.format(hits / of if of else None) for of in (records, flagged))
        cells = [
            Cell(f"{count:,}", style="right" if said == true else None)
            for said, count in enumerate(counts[: len(columns)])
        ]
        rows.append([Cell(name), *[Cell(f"{records:,}")] * has_room, *map(Cell, shares), *cells])
    yield Table(
        ["True label", *["Records"] * has_room, RECALL.label, PRECISION.label, *columns], rows
    )
    reading = sentences(
        "Recall is the share of a class that gets its label, and precision is the share of those "
        "with a label that have that class.",
        columns
        and "Under each label is how often the model predicted it; the shaded counts are right.",
    )
    yield Text(reading, "reading")


def _draw_risks(scores: ClassificationScores, labels: Mapping[str, str]) -> "Figure":
    from dplib.workloads.classification.figures import risks_figure  # loads matplotlib

    return risks_figure(scores, labels)


def _describe_labels(scores: ClassificationScores, whose: str) -> str | None:
    """What the labels do for a rare class, with and without logit adjustment."""
    if not (scores.rarest or scores.adjusted):
        return None

    def figure(metric: Metric, strength: str) -> str:
        return metric.format(scores.strengths[strength][metric.key].value)

    def both(metric: Metric) -> str:
        return figure(metric, used) + f" (unadjusted {figure(metric, '0')})" * bool(scores.adjusted)

    used, labels = scores.adjustment or "0", "adjusted labels" if scores.adjusted else "labels"
    if not scores.rarest:
        return f"{whose} {labels} have accuracy {both(ACCURACY)}."
    return (
        f"{whose} {labels} find {both(RECALL)} of the class {scores.rarest}, at precision "
        f"{figure(PRECISION, used)} and accuracy {both(ACCURACY)}."
    )


def _describe_missed(scores: ClassificationScores) -> str | None:
    if not (missed := scores.never_right):
        return None
    return (
        f"Classes that are never right: {len(missed)} of {len(scores.present)} ({listed(missed)}); "
        f"never predicted: {len(scores.never_predicted)}."
    )


def _describe_ranking(scores: ClassificationScores) -> str:
    of = f"those of {scores.positive}" if len(scores.classes) == 2 else "means over the classes"
    return f"AUROC and average precision are {of}, and do not depend on the labels."


def _strengths(scores: ClassificationScores) -> Iterator[Block]:
    """The model's labels without logit adjustment, and with it."""
    if scores.adjustment is None:
        return
    of_rarest = {m: f"{m.label} of {scores.rarest}" for m in (RECALL, PRECISION) if scores.rarest}
    headings = {metric: metric.label for metric in OF_LABELS} | of_rarest
    rows = []
    for strength, figures in scores.strengths.items():
        is_used = strength == scores.adjustment
        name = "0, unadjusted" if strength == "0" else strength
        first = Cell(name, ["in use" if is_used else None], style="model" if is_used else None)
        rows.append([first, *(estimate_cell(figures[m.key], m) for m in headings)])
    yield Table(["Logit adjustment", *headings.values()], rows)
    reading = sentences(
        "`logit_adjustment` shifts the labels towards rare classes, by the class counts that the "
        "training paid for. Changing it trains nothing, and leaves the probabilities as they are.",
        scores.adjusted
        and f"It now favours {listed(scores.adjusted)}. The baselines that were fitted to records "
        "are adjusted too, by at most 1.",
        "No epsilon covers a choice that is made from these exact figures.",
    )
    yield Text(with_code(reading), "reading")


def _thresholds(scores: ClassificationScores, points: list[PrecisionRecall]) -> Iterator[Block]:
    """The highest threshold that reaches each of a few recalls."""
    _, prevalence = mean_risk(scores) or (0, 0)
    chosen = (next(each for each in points if each.recall >= recall) for recall in _RECALLS)
    rows = []
    for threshold, at in {each.threshold: each for each in chosen}.items():
        shares = (at.recall, at.precision, prevalence * at.recall / at.precision)
        # Three digits would round a high threshold to 1, which no probability exceeds.
        shown = f"{threshold:.3g}" if threshold < 0.99 else f"{min(threshold, 0.999999):.6f}"
        rows.append([shown, *map(RECALL.format, shares)])
    yield Table([f"Threshold for {scores.positive}", "Recall", "Precision", "Flagged"], rows)
    reading = "`dplib predict --threshold P --positive CLASS` labels the records in this way."
    yield Text(with_code(reading), "reading")
