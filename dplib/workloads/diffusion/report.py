"""A forecaster's part of the report. Plots are imported where they are used, for `dplib plan`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

from dplib.privacy.statement import span_unit
from dplib.report.blocks import (
    Block,
    Box,
    Bullets,
    Heading,
    Plot,
    Table,
    Text,
    sentences,
    titled,
    with_code,
)
from dplib.report.descriptions import count
from dplib.report.findings import Finding
from dplib.report.results import Arms, ExperimentResult
from dplib.report.scores import Comparison, Score
from dplib.report.workload import Protected, WorkloadReport
from dplib.results.evaluation import Estimate, Methods
from dplib.results.metrics import Metric, format_number
from dplib.results.run import RunFacts
from dplib.workloads.diffusion import verdicts
from dplib.workloads.diffusion.results import (
    COVERAGE,
    CRPS,
    DISTANCES,
    MAE,
    METRICS,
    PINBALL,
    QUANTITY_LABELS,
    RMSE,
    SUM_BIAS,
    SUM_ERROR,
    SUM_RATIO,
    VS_MEAN_PROFILE,
    BoundActivity,
    ForecastScores,
    SumScores,
    TaskScores,
)

Forecasts = ExperimentResult[ForecastScores]

_RMSE_COLUMNS = (RMSE.variant("rmse", "RMSE"), Metric("rmse_ratio", "RMSE ratio"))
_PINBALL_COLUMNS = (PINBALL, Metric("pinball_ratio", "Pinball ratio", decimals=3))
_SUM_COLUMNS = (
    SUM_ERROR,
    SUM_RATIO.variant(SUM_RATIO.key, "RMSE over seasonal naive's"),
    SUM_BIAS.variant(SUM_BIAS.key, "Bias"),
    COVERAGE,
)
_LAST_READING = {"interpolation": "Last reading"}  # which is what it comes to in a forecast
_ON_PINBALL = (
    "Pinball loss scores a forecast's nine deciles, so it rewards both a good guess and an honest "
    "range. Seasonal naive repeats the day before, and the mean profile is a unit's average day; "
    "daily data has weeks in their place."
)


class ForecastReport(WorkloadReport[ForecastScores]):
    """Forecasts and filled gaps beside the baselines, and what the bounds of AdaLN-Zero did."""

    METRICS, SCORES = METRICS, ForecastScores
    BASELINES: ClassVar = {
        "unblended": "Without the blend",
        "start": "Its start, before training",
        "untrained": "Untrained model",
        "pretrained": "Pretrained, zero-shot",
        "seasonal_naive": "Seasonal naive",
        "mean_profile": "Mean profile",
        "interpolation": "Linear interpolation",
        "ridge": "Ridge, not private",
        "trees": "Boosted trees, not private",
    }
    YARDSTICKS = ("ridge", "trees")
    FREE_BASELINES: ClassVar = {"seasonal_naive": "Seasonal naive", "mean_profile": "Mean profile"}
    MONITORED = RMSE.key  # which needs no sampling, and which every version's weeks have
    RECORDS = "windows"
    GROUP_NOTE = "Larger readings have larger errors, so compare groups against seasonal naive too."

    def summary(self, result: Forecasts) -> str:
        scores = result.scores
        if self.METRICS.headline == PINBALL:
            return verdicts.summary(result)
        keys = (RMSE.key, "rmse_vs_seasonal_naive", VS_MEAN_PROFILE.key)
        rmse, naive, profile = (format_number(result.metrics[key]) for key in keys)
        return (
            f"{scores.horizon} forecast RMSE {sentences(rmse, scores.unit)}: {naive} of "
            f"seasonal naive, {profile} of the mean profile"
        )

    def findings(self, result: Forecasts) -> Iterator[Finding]:
        return verdicts.findings(result)

    def section(self, result: Forecasts) -> Iterator[Block]:
        from dplib.workloads.diffusion.figures import fan_figure

        scores = result.scores
        if said := verdicts.verdicts(result):
            yield Heading("How good it is")
            yield Bullets([titled(title, with_code(text)) for title, text in said.items()])
            if self.METRICS.headline == PINBALL:
                yield Text(_ON_PINBALL, "reading")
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
            yield Heading(titles[name] + (f": errors in {scores.unit}" if scores.unit else ""))
            yield from self._task(task, _LAST_READING if name == "forecast" else {}, clusters)
            if name == "forecast" and scores.sums and scores.sums.units > 1:
                yield from self._sums(scores.sums)
        if scores.bounds:
            yield from _bounds(scores.bounds)

    def _sums(self, sums: SumScores) -> Iterator[Block]:
        yield Heading(f"Forecasts of the sum of {sums.units} units")
        yield self.methods_table(_shown(sums.methods), _SUM_COLUMNS, _LAST_READING)
        yield Text(
            "Each method's forecasts of the single units are added up, at each of "
            f"{count(sums.origins, 'origin')}. The bias is the total error over the total load, so "
            "below 0 the forecasts are too low. The spreads come from resampling the "
            f"{count(sums.days, 'day')} of those origins.",
            "reading",
        )

    def _task(self, task: TaskScores, labels: Mapping[str, str], clusters: str) -> Iterator[Block]:
        has_interval = task.methods["model"][COVERAGE.key].value is not None
        columns, further = [*_RMSE_COLUMNS, MAE, CRPS], []
        if self.METRICS.headline == PINBALL:
            columns, further = [*_PINBALL_COLUMNS, *_RMSE_COLUMNS], [MAE, CRPS]
        methods = _shown(task.methods)
        yield self.methods_table(methods, [*columns, *[COVERAGE] * has_interval], labels)
        where = f"over {task.windows:,} held-out windows in {task.clusters} {clusters}"
        over = f"RMSE is {where}, and the rest over {task.sampled_windows:,}"
        over = f"All are {where}" if task.windows == task.sampled_windows else over
        line = "the last reading" if labels else "interpolation"
        points = self.METRICS.headline == PINBALL and (
            f"Seasonal naive, {line} and ridge give no quantiles, so judge them by RMSE."
        )
        ratio = "A ratio is this model's error over the method's."
        yield Text(sentences(ratio, f"{over}.", points), "reading")
        distances = {
            method: {key: Estimate(value=value) for key, value in values.items()}
            for method, values in task.distances.items()
            if method in methods
        }
        reading = Text(
            "Higher is better for R², and lower for the rest. From KL on they compare the spread "
            "of the predictions with that of the truth, so a guess that is wrong but as varied "
            "does well.",
            "reading",
        )
        tables = [self.methods_table(methods, further, labels)] if further else []
        tables.append(self.methods_table(distances, DISTANCES, labels))
        yield Box([*tables, reading], "Further metrics")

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
        return self._best(result, self._simple(result.scores.methods))

    def beats_baselines(self, result: Forecasts, metric: Metric) -> bool:
        task = metric.key.partition("_")[0]
        if task not in result.scores.tasks:
            return super().beats_baselines(result, metric)
        return all(
            verdicts.standing_against(result, RMSE, name, task) == "better"
            for name in self._simple(result.scores.tasks[task].methods)
        )

    def _simple(self, methods: Methods) -> list[str]:
        own = ("model", "unblended", "start")  # the start has a finding of its own
        return [name for name in _shown(methods) if name not in (*own, *self.YARDSTICKS)]

    def best_yardstick(self, result: Forecasts) -> Comparison | None:
        return self._best(result, [*result.scores.methods.keys() & {"trees"}])

    def _best(self, result: Forecasts, names: Sequence[str]) -> Comparison | None:
        metric, methods = self.METRICS.headline, result.scores.methods
        errors = {n: error for n in names if (error := methods[n][metric.key].value) is not None}
        if not errors:
            return None
        best = min(errors, key=errors.__getitem__)
        found = verdicts.standing_against(result, metric, best)
        label = (self.BASELINES | _LAST_READING)[best]
        return Comparison(label, metric.format(errors[best]), found)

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


def _shown(methods: Methods) -> Methods:
    """The untrained model matters only where the true start is not known."""
    return {
        name: methods[name] for name in methods if name != "untrained" or "start" not in methods
    }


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
