"""A forecaster's part of the report. Plots are imported where they are used, for `dplib plan`."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import ClassVar

from dplib.privacy.statement import span_unit
from dplib.report.blocks import Block, Box, Heading, Plot, Table, Text
from dplib.report.results import Arms, ExperimentResult
from dplib.report.scores import Comparison, Score, as_score, format_deviation, score_of, standing
from dplib.report.workload import Protected, WorkloadReport
from dplib.results.evaluation import Estimate
from dplib.results.metrics import Metric, format_number
from dplib.results.run import RunFacts
from dplib.workloads.diffusion.results import (
    COVERAGE,
    CRPS,
    DISTANCES,
    MAE,
    METRICS,
    QUANTITY_LABELS,
    RMSE,
    VS_MEAN_PROFILE,
    BoundActivity,
    ForecastScores,
    TaskScores,
)

Forecasts = ExperimentResult[ForecastScores]

_COLUMNS = (RMSE.variant("rmse", "RMSE"), Metric("rmse_ratio", "RMSE ratio"), MAE, CRPS)
_LAST_READING = {"interpolation": "Last reading"}  # which is what it comes to in a forecast


class ForecastReport(WorkloadReport[ForecastScores]):
    """Forecasts and filled gaps beside the baselines, and what the bounds of AdaLN-Zero did."""

    METRICS, SCORES = METRICS, ForecastScores
    BASELINES: ClassVar = {
        "untrained": "Untrained model",
        "seasonal_naive": "Seasonal naive",
        "mean_profile": "Mean profile",
        "interpolation": "Linear interpolation",
        "ridge": "Ridge, not private",
    }
    YARDSTICKS = ("ridge",)
    FREE_BASELINES: ClassVar = {"seasonal_naive": "Seasonal naive", "mean_profile": "Mean profile"}
    RECORDS = "windows"
    GROUP_NOTE = "Larger readings have larger errors, so compare groups against seasonal naive too."

    def summary(self, result: Forecasts) -> str:
        keys = (RMSE.key, "rmse_vs_seasonal_naive", VS_MEAN_PROFILE.key)
        rmse, naive, profile = (format_number(result.metrics[key]) for key in keys)
        return (
            f"{result.scores.horizon} forecast RMSE {rmse} {result.scores.unit}: {naive} of "
            f"seasonal naive, {profile} of the mean profile"
        )

    def section(self, result: Forecasts) -> Iterator[Block]:
        from dplib.workloads.diffusion.figures import fan_figure

        scores = result.scores
        if fans := scores.examples:
            whose = "These are held-out series of public data."
            if fans.simulated:
                whose = "These homes are simulated: the report draws no private record."
            caption = f"The readings should leave the light band about one time in ten. {whose}"
            yield Heading("Forecasts")
            yield Plot(partial(fan_figure, fans), "Forecast fans beside the readings", caption)
        titles = {"forecast": f"Forecasts {scores.horizon} ahead", "gaps": f"Gaps of {scores.gap}"}
        if result.run.config["shape"].get("masks") == "paper":
            titles["forecast"] = f"Forecasts of the last {scores.horizon} or more"
            titles["gaps"] = "Regularly spaced gaps"
        titles["scattered"] = "Scattered missing steps"
        clusters = "units" if result.run.unit_column else "stretches of time"
        for name, task in scores.tasks.items():
            yield Heading(f"{titles[name]}: errors in {scores.unit}")
            yield from self._task(task, _LAST_READING if name == "forecast" else {}, clusters)
        if scores.bounds:
            yield from _bounds(scores.bounds)

    def _task(self, task: TaskScores, labels: Mapping[str, str], clusters: str) -> Iterator[Block]:
        has_interval = task.methods["model"][COVERAGE.key].value is not None
        yield self.methods_table(task.methods, [*_COLUMNS, *[COVERAGE] * has_interval], labels)
        where = f"over {task.windows:,} held-out windows in {task.clusters} {clusters}"
        over = f"RMSE is {where}, and the rest over {task.sampled_windows:,}"
        over = f"All are {where}" if task.windows == task.sampled_windows else over
        yield Text(f"The ratio is this model's RMSE over the method's. {over}.", "reading")
        distances = {
            method: {key: Estimate(value=value) for key, value in values.items()}
            for method, values in task.distances.items()
        }
        reading = Text(
            "Higher is better for R², and lower for the rest. From KL on they compare the spread "
            "of the predictions with that of the truth, so a guess that is wrong but as varied "
            "does well.",
            "reading",
        )
        yield Box([self.methods_table(distances, DISTANCES, labels), reading], "Further metrics")

    def protected(self, run: RunFacts) -> Protected:
        if tiles := run.config.get("tiles"):  # replacing a span moves a sum by two clip norms
            caveat = "against replacing its readings; not a person, nor a habit"
            return Protected(span_unit(tiles["span_hours"]), caveat, sensitivity=2)
        if run.unit_column:
            return Protected(run.unit_column)
        return Protected("window", "not a person, nor a reading")

    def baselines(self, result: Forecasts) -> dict[str, Score]:
        return {"mean_profile": Score(1.0, 1.0, 1.0)}

    def best_baseline(self, result: Forecasts) -> Comparison | None:
        methods = result.scores.methods
        errors = {
            name: error
            for name, figures in methods.items()
            if name not in {"model", *self.YARDSTICKS}
            and (error := figures[RMSE.key].value) is not None
        }
        if not errors:
            return None
        best = min(errors, key=errors.__getitem__)
        # Both are scored on the same windows, so how much the held-out units differ is left out.
        if format_deviation(result, RMSE) or not errors[best]:
            own, other = score_of(result, RMSE), errors[best]
        else:
            own, other = as_score(methods[best]["rmse_ratio"]), 1.0
        found = standing(RMSE, own, Score(other, other, other))
        return Comparison((self.BASELINES | _LAST_READING)[best], RMSE.format(errors[best]), found)

    def radius_unit(self, result: Forecasts) -> str:
        return "standard deviations of the window"

    def membership_note(self, result: Forecasts) -> str | None:
        later = "Held-out windows come from a later time, which alone can move this curve."
        return None if result.run.unit_column else later

    def task(self, result: Forecasts) -> Hashable:
        return str(result.run.config["shape"])

    def variant(self, result: Forecasts) -> str | None:
        return result.settings.get("model.adaln")

    def study_section(self, arms: Arms) -> Iterator[Block]:
        from dplib.workloads.diffusion.bounds_study import bounds_section

        return bounds_section(arms)


def _bounds(bounds: Mapping[str, BoundActivity]) -> Iterator[Block]:
    rows = [
        [QUANTITY_LABELS[name], format_number(each.p99)]
        + (["none", ""] if each.limit is None else [format_number(each.limit), f"{each.acts:.1%}"])
        for name, each in bounds.items()
    ]
    yield Heading("The bounds of AdaLN-Zero")
    yield Table(["Quantity", "p99 before its bound", "Limit", "Share beyond the limit"], rows)
    yield Text(
        "The trained model on a sample of training windows. A bound that nothing reaches does "
        "little, and one that nearly all exceed acts on ordinary windows, and not on outliers "
        "alone.",
        "reading",
    )
