"""Score a model on held-out windows, beside the baselines, with intervals."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.params.fields import format_duration
from dplib.params.series import Evaluation
from dplib.privacy.clipping import Batch
from dplib.series import baselines
from dplib.series.baselines import Ridge
from dplib.series.forecaster import Forecaster
from dplib.series.metrics import crps, point_errors, sample_errors
from dplib.series.panel import Integers, Panel
from dplib.series.windows import WindowShape, hidden_positions, pose

# Each task, and its share of `evaluation.sampled_readings`.
_TASKS = {"forecast": 1.0, "gaps": 0.5, "scattered": 0.25}
_LEAST_OBSERVED = 0.5  # of a scored window, in every channel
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
    "gaps_rmse_vs_interpolation": ("gaps", "interpolation", "rmse_ratio"),
}

Errors = dict[str, Tensor]  # each metric's (rows, channels, horizon) terms


def evaluate(
    trained: Forecaster, untrained: Forecaster, train: Panel, test: Panel, settings: Evaluation
) -> dict[str, Any]:
    """For each task and method, each metric and the model's ratio to it, with 95% intervals."""
    shape, format = trained.shape, trained.format
    standardize, scale = _standardizes(train, settings), channel_scale(train, settings)
    generator = torch.Generator().manual_seed(settings.seed)

    def draw(panel: Panel, task: str, readings: float) -> tuple[Batch, Integers]:
        count = math.ceil(readings / (shape.channels * shape.horizon))
        return scored_windows(panel, shape, task, count, generator)

    def score(task: str, ridge: Ridge, readings: float, samples: int, steps: int) -> Any:
        batch, clusters = draw(test, task, readings)
        errors = {}
        for name, forecaster in (("model", trained), ("untrained", untrained)):
            same_noise = torch.Generator().manual_seed(settings.seed + 1)
            mean, draws = replace(forecaster, sampling_steps=steps).sample(
                batch, samples, same_noise
            )
            errors[name] = sample_errors(
                mean / scale, draws / scale[..., None], batch["target"] / scale
            )
        errors |= _baseline_errors(batch, ridge, shape.period, scale)
        return _scores(errors, batch["wanted"], ClusterBootstrap(clusters, settings.seed))

    tasks = {}
    for task, share in _TASKS.items():
        ridge = Ridge(draw(train, task, _RIDGE_READINGS)[0], shape.period, scale)
        sampled = score(
            task, ridge, share * settings.sampled_readings, settings.samples, trained.sampling_steps
        )
        # RMSE has the widest interval and needs no sampling, so it gets many more windows.
        means = score(task, ridge, settings.readings, samples=1, steps=0)
        for method, figures in sampled["methods"].items():
            figures |= {k: v for k, v in means["methods"][method].items() if k.startswith("rmse")}
        tasks[task] = means | {"sampled_windows": sampled["windows"], "methods": sampled["methods"]}

    return {
        "unit": "standard deviations" if standardize else " and ".join(format.values),
        "horizon": format_duration(shape.horizon * format.frequency),
        "gap": format_duration(shape.gap * format.frequency),
        "tasks": tasks,
    }


def headline(scores: dict[str, Any]) -> dict[str, float | None]:
    """The few figures that stand for a model in tables of runs. Unmarked ones are forecasts'."""
    return {
        name: scores["tasks"][task]["methods"][method][figure]["value"]
        for name, (task, method, figure) in HEADLINE.items()
    }


def channel_scale(train: Panel, settings: Evaluation) -> Tensor:
    """(channels, 1) what each channel's errors are divided by."""
    if not _standardizes(train, settings):
        return torch.ones(train.values.shape[1], 1, dtype=torch.float64)
    deviations = np.nan_to_num(np.nanstd(train.values, axis=0, dtype=np.float64))
    return torch.from_numpy(np.where(deviations > 0, deviations, 1.0))[:, None]


def squared_errors(point: Tensor, batch: Batch, scale: Tensor) -> Tensor:
    """Each window's sum, over its hidden readings."""
    return ((point - batch["target"]) / scale).where(batch["wanted"], 0).square().sum((1, 2))


def check_scorable(shape: WindowShape, train: Panel, test: Panel) -> None:
    """Refuse data that could be trained on but not evaluated, before any budget is spent."""
    for side, panel in (("training", train), ("held-out", test)):
        if not panel.window_starts(shape.length, stride=1)[1].any():
            raise InputError(
                f"the {side} series are shorter than one window of {shape.length} steps; give "
                "longer series, change `split`, or shorten `windows.context` and `windows.horizon`"
            )
        scored_windows(panel, shape, "forecast", SCORABLE_AMONG, torch.Generator().manual_seed(0))


def scored_windows(
    panel: Panel, shape: WindowShape, task: str, count: int, generator: torch.Generator
) -> tuple[Batch, Integers]:
    """At most `count` windows spread evenly over a panel, and the cluster of each.

    A cluster is a unit or, in a single series, a stretch of time as long as a window.
    """
    first, counts = panel.window_starts(shape.length, stride=1)
    strata = min(count, counts.sum())
    jitter = torch.rand(strata, generator=generator, dtype=torch.float64).numpy()
    picks = np.unique(((np.arange(strata) + jitter) * counts.sum() / max(strata, 1)).astype(int))
    units = np.searchsorted(counts.cumsum(), picks, side="right")
    starts = first[units] + picks - (counts.cumsum() - counts)[units]
    windows = panel.windows(units, starts, shape.length)
    uniforms = torch.rand(len(windows), shape.length, generator=generator)
    batch = pose(windows, torch.from_numpy(starts), hidden_positions(task, shape, uniforms))

    coverage = batch["observed"].sum(2).amin(1) / shape.context
    usable = (coverage >= _LEAST_OBSERVED) & batch["wanted"].flatten(1).any(1)
    if not usable.any():
        raise InputError(
            f"no window of {shape.length} steps has half of its readings; use more complete "
            "data, a coarser `frequency`, or a shorter `windows.context`"
        )
    clusters = units if len(panel.names) > 1 else starts // shape.length
    return {key: tensor[usable] for key, tensor in batch.items()}, clusters[usable.numpy()]


def _standardizes(train: Panel, settings: Evaluation) -> bool:
    """Channels in different units cannot share a score as they are."""
    return train.values.shape[1] > 1 if settings.standardize is None else settings.standardize


def _baseline_errors(batch: Batch, ridge: Ridge, period: int, scale: Tensor) -> dict[str, Errors]:
    truth = batch["target"] / scale
    points = {
        "seasonal_naive": baselines.seasonal_naive(batch, period),
        "mean_profile": baselines.mean_profile(batch, period),
        "interpolation": baselines.interpolation(batch, period),
        "ridge": ridge(batch),
    }
    errors = {name: point_errors(point / scale, truth) for name, point in points.items()}
    # The profile's days are an ensemble, which scores far better in CRPS than their mean does.
    days = baselines.same_time_on_other_days(batch, period)
    ensemble = crps(days / scale[..., None], truth, fair=False)
    profile = errors["mean_profile"]
    profile["crps"] = ensemble.where(ensemble.isfinite(), profile["crps"])
    return errors


def _scores(errors: dict[str, Errors], wanted: Tensor, resamples: ClusterBootstrap) -> Any:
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
    methods = {
        method: {name: resamples.estimate(values) for name, values in by_name.items()}
        for method, by_name in figures.items()
    }
    return {"windows": len(wanted), "clusters": resamples.clusters, "methods": methods}
