"""Score a model on held-out windows: beside the baselines, by group, and as fans to draw."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.data.series.panel import Integers, Panel
from dplib.errors import InputError
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats
from dplib.evaluation.fairness import Groups, Mean
from dplib.params.fields import format_duration
from dplib.privacy.clipping import Batch
from dplib.results.evaluation import Fairness, Methods, MetricValues
from dplib.workloads.common.series.simulated import simulated_panel
from dplib.workloads.diffusion import baselines, metrics
from dplib.workloads.diffusion.baselines import Ridge, seasonal_naive
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.metrics import crps, point_errors, quantile, sample_errors
from dplib.workloads.diffusion.results import RMSE, Fan, Fans, ForecastScores, TaskScores
from dplib.workloads.diffusion.windows import (
    PAPER_MASKS,
    WindowShape,
    hidden_positions,
    hide_masked,
    hide_steps,
    paper_mask,
)

# Each task, and its share of `evaluation.sampled_readings`.
_TASKS = {"forecast": 1.0, "gaps": 0.5, "scattered": 0.25}
LEAST_OBSERVED = 0.5  # of a scored window, in every channel
_RIDGE_READINGS = 240_000
SCORABLE_AMONG = 200  # windows, of which one must have enough readings before training starts

# Each metric of metrics.json, and its task, method and figure in the scores.
HEADLINE = {
    **{metric: ("forecast", "model", metric) for metric in ("rmse", "mae", "crps", "coverage")},
    **{
        f"rmse_vs_{method}": ("forecast", method, "rmse_ratio")
        for method in ("seasonal_naive", "mean_profile", "ridge")
    },
    "crps_vs_untrained": ("forecast", "untrained", "crps_ratio"),
    **{f"{task}_rmse": (task, "model", "rmse") for task in ("gaps", "scattered")},
    "gaps_rmse_vs_interpolation": ("gaps", "interpolation", "rmse_ratio"),
}

Errors = dict[str, Tensor]  # each metric's (rows, channels, horizon) terms


class _TestSet(NamedTuple):
    """Held-out windows, how the model is sampled on them, and the baselines' figures."""

    batch: Batch
    resamples: ClusterBootstrap
    samples: int
    sampling_steps: int
    errors: dict[str, Errors]
    distances: dict[str, MetricValues]


class Evaluator:
    """Scores each repeat of a training on the same windows. Without `train`, there is no ridge."""

    def __init__(
        self, untrained: Forecaster, train: Panel | None, test: Panel, settings: SeriesEvaluation
    ) -> None:
        shape, format = untrained.shape, untrained.format
        generator, is_paper = torch.Generator().manual_seed(settings.seed), shape.masks == "paper"
        standardizes = settings.standardizes(shape.channels)
        self._seed, self.scale = settings.seed, _channel_scale(train or test, standardizes)
        self._facts = {
            "unit": "standard deviations" if standardizes else " and ".join(format.values),
            "horizon": format_duration(shape.horizon * format.frequency),
            "gap": format_duration(shape.gap * format.frequency),
        }

        def draw(panel: Panel, mask: str, readings: float) -> tuple[Batch, Integers]:
            hidden = shape.length / 3 if is_paper else shape.horizon
            count = math.ceil(readings / (shape.channels * hidden))
            return scored_windows(panel, shape, mask, count, generator)

        def prepare(
            mask: str, ridge: Ridge | None, readings: float, samples: int, steps: int
        ) -> _TestSet:
            batch, clusters = draw(test, mask, readings)
            found = _TestSet(batch, ClusterBootstrap(clusters, self._seed), samples, steps, {}, {})
            found.errors["untrained"] = self._predict(untrained, found)[1]
            _add_baselines(found, ridge, shape.period, self.scale)
            return found

        self._sets: dict[str, list[_TestSet]] = {}
        for task, mask in zip(_TASKS, PAPER_MASKS if is_paper else _TASKS, strict=True):
            known = draw(train, mask, _RIDGE_READINGS)[0] if train else None
            ridge = Ridge(known, shape.period, self.scale) if known else None
            sampled = settings.readings if is_paper else _TASKS[task] * settings.sampled_readings
            sizes = [(sampled, settings.samples, settings.sampling_steps)]
            if not is_paper:  # RMSE has the widest interval and needs no sampling, so it gets more
                sizes.append((settings.readings, 1, 0))
            self._sets[task] = [prepare(mask, ridge, *size) for size in sizes]

    def scores(self, trained: Forecaster) -> ForecastScores:
        """For each task and method, each metric and the model's ratio to it, with 95% intervals."""
        tasks = {}
        for task, sets in self._sets.items():
            means, errors = zip(*(self._predict(trained, each) for each in sets), strict=True)
            scored = [*map(_scores, errors, sets)]
            for method, figures in scored[0].items():  # the last set is the one for the RMSE
                figures |= {k: v for k, v in scored[-1][method].items() if k.startswith("rmse")}
            own = metrics.distances(means[0], sets[0].batch, self.scale)
            tasks[task] = TaskScores(
                methods=scored[0],
                distances={"model": own} | sets[0].distances,
                windows=len(sets[-1].batch["wanted"]),
                sampled_windows=len(sets[0].batch["wanted"]),
                clusters=sets[-1].resamples.clusters,
            )
        return ForecastScores.model_validate(self._facts | {"tasks": tasks})

    def _predict(self, forecaster: Forecaster, test: _TestSet) -> tuple[Tensor, Errors]:
        same_noise, scale = torch.Generator().manual_seed(self._seed + 1), self.scale
        forecaster = replace(forecaster, sampling_steps=test.sampling_steps)
        mean, draws = forecaster.sample(test.batch, test.samples, same_noise)
        truth = test.batch["target"] / scale
        return mean, sample_errors(mean / scale, draws / scale[..., None], truth)


def headline(scores: ForecastScores) -> MetricValues:
    """The few figures that stand for a model in tables of runs. Unmarked ones are forecasts'."""
    return {
        name: scores.tasks[task].methods[method][figure].value
        for name, (task, method, figure) in HEADLINE.items()
        if method in scores.tasks[task].methods
    } | scores.tasks["forecast"].distances["model"]


def _channel_scale(train: Panel, standardizes: bool) -> Tensor:
    """(channels, 1) what each channel's errors are divided by."""
    if not standardizes:
        return torch.ones(train.values.shape[1], 1, dtype=torch.float64)
    deviations = np.nan_to_num(np.nanstd(train.values, axis=0, dtype=np.float64))
    return torch.from_numpy(np.where(deviations > 0, deviations, 1.0))[:, None]


def squared_errors(point: Tensor, batch: Batch, scale: Tensor) -> Tensor:
    """Each window's sum, over its hidden readings."""
    return ((point - batch["target"]) / scale).where(batch["wanted"], 0).square().sum((1, 2))


def check_scorable(shape: WindowShape, train: Panel, test: Panel) -> None:
    """Refuse data that could be trained on but not evaluated, before any budget is spent."""
    for split, panel in (("training", train), ("held-out", test)):
        if not shape.window_starts(panel)[1].any():
            raise InputError(
                f"the {split} series are shorter than one window of {shape.length} steps; give "
                "longer series, change `split`, or shorten `windows.context` and `windows.horizon`"
            )
        scored_windows(panel, shape, "forecast", SCORABLE_AMONG, torch.Generator().manual_seed(0))


def scored_windows(
    panel: Panel, shape: WindowShape, task: str, count: int, generator: torch.Generator
) -> tuple[Batch, Integers]:
    """At most `count` windows spread evenly over a panel, and the cluster of each.

    A cluster is a unit or, in a single series, a stretch of time as long as a window.
    """
    first, counts = shape.window_starts(panel)
    strata = min(count, counts.sum())
    jitter = torch.rand(strata, generator=generator, dtype=torch.float64).numpy()
    picks = np.unique(((np.arange(strata) + jitter) * counts.sum() / max(strata, 1)).astype(int))
    units = np.searchsorted(counts.cumsum(), picks, side="right")
    starts = first[units] + picks - (counts.cumsum() - counts)[units]
    windows = panel.windows(units, starts, shape.length)
    if task in PAPER_MASKS:
        uniforms = torch.rand(len(windows), shape.length + 2, generator=generator)
        batch = hide_masked(windows, torch.from_numpy(starts), paper_mask(task, shape, uniforms))
    else:
        uniforms = torch.rand(len(windows), shape.length, generator=generator)
        batch = hide_steps(
            windows, torch.from_numpy(starts), hidden_positions(task, shape, uniforms)
        )

    shown = shape.length - batch["wanted"].sum(2).amax(1) if task in PAPER_MASKS else shape.context
    coverage = batch["observed"].sum(2).amin(1) / shown
    usable = (coverage >= LEAST_OBSERVED) & batch["wanted"].flatten(1).any(1)
    if not usable.any():
        raise InputError(
            f"no window of {shape.length} steps has half of its readings; use more complete "
            "data, a coarser `frequency`, or a shorter `windows.context`"
        )
    clusters = units if len(panel.names) > 1 else starts // shape.length
    return {key: tensor[usable] for key, tensor in batch.items()}, clusters[usable.numpy()]


def _add_baselines(test: _TestSet, ridge: Ridge | None, period: int, scale: Tensor) -> None:
    batch, truth = test.batch, test.batch["target"] / scale
    points = {
        "seasonal_naive": baselines.seasonal_naive(batch, period),
        "mean_profile": baselines.mean_profile(batch, period),
        "interpolation": baselines.interpolation(batch, period),
    } | ({"ridge": ridge(batch)} if ridge else {})
    for name, point in points.items():
        test.errors[name] = point_errors(point / scale, truth)
        if test.sampling_steps:
            test.distances[name] = metrics.distances(point, batch, scale)
    # The profile's days are an ensemble, which scores far better in CRPS than their mean does.
    days = baselines.same_time_on_other_days(batch, period)
    ensemble = crps(days / scale[..., None], truth, fair=False)
    profile = test.errors["mean_profile"]
    profile["crps"] = ensemble.where(ensemble.isfinite(), profile["crps"])


def _scores(model: Errors, test: _TestSet) -> Methods:
    errors, wanted, resamples = {"model": model} | test.errors, test.batch["wanted"], test.resamples
    counts = wanted.sum((1, 2)).double().numpy()

    def replicates(metric: str, terms: Tensor) -> Any:
        means = resamples.means(terms.where(wanted, 0).sum((1, 2)).double().numpy(), counts)
        return np.sqrt(means) if metric == "rmse" else means

    figures = {
        method: {metric: replicates(metric, terms) for metric, terms in by_metric.items()}
        for method, by_metric in errors.items()
    }
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect baseline has no ratio
        for method in figures.keys() - {"model"}:
            for metric in ("rmse", "crps"):
                ratio = figures["model"][metric] / figures[method][metric]
                figures[method][f"{metric}_ratio"] = ratio
    return {
        method: {name: resamples.estimate(values) for name, values in by_name.items()}
        for method, by_name in figures.items()
    }


def by_group(
    forecaster: Forecaster, splits: Splits, test: Panel, scale: Tensor, settings: SeriesEvaluation
) -> Fairness | None:
    """A group that uses more has larger errors under any method, which the ratio takes out."""
    if not group_columns(splits["test"].units) or len(test.names) == 1:
        return None
    shape, generator = forecaster.shape, torch.Generator().manual_seed(settings.seed)
    count = math.ceil(settings.readings / (shape.channels * shape.horizon))
    batch, units = scored_windows(test, shape, "forecast", count, generator)
    points = forecaster.means(batch, generator), seasonal_naive(batch, shape.period)
    errors = [squared_errors(point, batch, scale).numpy() for point in points]
    readings = batch["wanted"].sum((1, 2)).double().numpy()

    def figures(mean: Mean) -> dict[str, Floats]:
        model, naive = (np.sqrt(mean(each, readings)) for each in errors)
        ratio = model / naive
        return {"rmse": model, "seasonal_naive_rmse": naive, "rmse_vs_seasonal_naive": ratio}

    groups = Groups(splits, splits["test"].units[units], units, settings.fairness, settings.seed)
    return groups.compare(RMSE, figures)


_FANS, _SAMPLES = 4, 200
_LEVELS = {"q05": 0.05, "q25": 0.25, "q75": 0.75, "q95": 0.95}


def fans(forecaster: Forecaster, public: Panel | None) -> Fans:
    """Forecasts of `public` held-out series or, where the data is private, of simulated homes."""
    shape, generator = forecaster.shape, torch.Generator().manual_seed(0)
    frequency = forecaster.format.frequency
    days = (shape.length * frequency).days + 7
    panel = public or simulated_panel(_FANS, days, shape.channels, frequency, seed=1)
    batch, _ = scored_windows(panel, shape, "forecast", 10 * _FANS, generator)
    rows = torch.linspace(0, len(batch["start"]) - 1, _FANS).long().unique()
    batch = {key: tensor[rows] for key, tensor in batch.items()}
    mean, samples = forecaster.sample(batch, _SAMPLES, generator)
    history = batch["values"].where(batch["observed"], torch.nan)[..., : shape.context]
    curves = {
        "history": history[..., -3 * max(shape.period, shape.horizon) :],
        "truth": batch["target"].where(batch["wanted"], torch.nan),
        "mean": mean,
    } | {name: quantile(samples, level) for name, level in _LEVELS.items()}

    drawn = []
    for row in range(len(rows)):
        channel = row * shape.channels // len(rows)
        label = forecaster.format.values[channel] if public else "simulated kWh"
        drawn.append(Fan(label=label, **{k: _listed(v[row, channel]) for k, v in curves.items()}))
    return Fans(simulated=public is None, step_hours=frequency.total_seconds() / 3600, fans=drawn)


def _listed(values: torch.Tensor) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]
