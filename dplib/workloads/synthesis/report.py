"""The report's section on synthetic households."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import ClassVar

from dplib.report.blocks import Block, Heading, Plot, Text
from dplib.report.findings import Finding, Kind
from dplib.report.results import ExperimentResult
from dplib.report.workload import WorkloadReport
from dplib.results.metrics import Metric
from dplib.workloads.synthesis.results import AUC, CORRELATIONS, ERRORS, METRICS, SynthesisScores

Households = ExperimentResult[SynthesisScores]

_CUT_OFF = Kind("Much of the data is cut off", "cap", "Only readings from 0 to `cap` are learnt.")
_BY_MACHINE = (
    AUC.variant(AUC.key, "Classifier AUC"),
    Metric("ridge_ratio", "Ridge RMSE ratio"),
    Metric("trees_ratio", "Trees RMSE ratio"),
)


class SynthesisReport(WorkloadReport[SynthesisScores]):
    """Synthetic households beside real ones, and beside two baselines."""

    METRICS, SCORES = METRICS, SynthesisScores
    BASELINES: ClassVar = {"untuned": "Untuned model", "gaussian": "Gaussian", "real": "Real homes"}
    YARDSTICKS = ("real",)
    FREE_BASELINES: ClassVar = {"last_week": "Real homes, a week earlier"}
    MONITORED = "profile_error"

    def summary(self, result: Households) -> str:
        keys = ("profile_error", "total_error", "peak_error", "auc", "untuned_auc")
        return (
            "Off by {} in the mean profile, {} in weekly totals and {} in daily peaks; told from "
            "real homes with AUC {} (before tuning {})"
        ).format(*(METRICS[key].format(result.metrics[key]) for key in keys))

    def findings(self, result: Households) -> Iterable[Finding]:
        return [Finding(_CUT_OFF, warning) for warning in result.scores.warnings]

    def membership_note(self, result: Households) -> None:
        return None

    def section(self, result: Households) -> Iterator[Block]:
        scores, units = result.scores, result.scores.units
        yield Heading("Synthetic households")
        yield Text(
            f"{units.made:,} homes of {units.weeks} weeks each are set beside {units.train:,} real "
            f"training homes and {units.test:,} held-out ones. The model before tuning has learnt "
            "from simulated homes alone, and has the same paid statistics. The Gaussian spends the "
            f"same budget on noised moments. The cap of {scores.cut.cap:g} cuts off "
            f"{scores.cut.total:.2%} of the real total."
        )
        yield from _plots(scores, result.run.config["data"]["values"][0])

        labels = {"untuned": "Before tuning", "real": "Real training homes"}
        labels |= {"gaussian": "Private Gaussian"} if result.is_private else {}
        made = {name: figures for name, figures in scores.methods.items() if name != "real"}
        yield Heading("Distance from the training homes", 4)
        yield self.methods_table(made, ERRORS, labels)
        yield Heading("Distance from the held-out homes", 4)
        held_out = [each.variant(f"held_out_{each.key}", each.label) for each in ERRORS]
        yield self.methods_table(scores.methods, held_out, labels)
        yield Text(
            "Each is a share of the real figure's mean: the mean absolute error of a profile, or "
            "the Wasserstein distance of totals and peaks. The real training homes are the floor: "
            "coming closer than they do is luck.",
            "reading",
        )
        yield Heading("What repeats", 4)
        yield self.methods_table(scores.methods, CORRELATIONS, labels)
        yield Text("Correlations. The nearer to those of the real homes, the better.", "reading")
        yield Heading("Telling them apart, and learning from them", 4)
        yield self.methods_table(scores.methods, _BY_MACHINE, labels)
        yield Text(
            "Boosted trees try to tell these weeks from held-out real ones: 0.5 is a coin, and 1 "
            "is always. Two forecasters learn from these weeks and are tested on held-out real "
            "ones; the ratio is to the same forecaster after learning from the real training "
            "homes.",
            "reading",
        )


def _plots(scores: SynthesisScores, channel: str) -> Iterator[Plot]:
    from dplib.workloads.synthesis import figures  # `dplib plan` does without matplotlib

    yield Plot(
        partial(figures.homes_figure, scores.examples, channel),
        "Two weeks of three synthetic households",
        "A small, a middling and a large synthetic home, which should each have a daily rhythm of "
        "its own; the report draws no real one.",
    )
    yield Plot(
        partial(figures.profiles_figure, scores.curves, channel),
        "Daily profiles of real and synthetic households",
        "The blue line should lie as near the black one as the dotted line of other real homes "
        "does. Each is over all readings at that time of day, and a set of under five homes is "
        "not drawn.",
    )
    yield Plot(
        partial(figures.spreads_figure, scores.curves, channel),
        "Weekly totals, daily peaks and autocorrelation",
        "Where the blue line leaves the black one, synthetic homes are too alike, too varied or "
        "too regular; the autocorrelation is the mean of each week's own.",
    )
