"""Score a model on held-out windows, beside the baselines and by group."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.data.series.panel import Panel
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats
from dplib.evaluation.fairness import Groups, Mean
from dplib.params.fields import format_duration
from dplib.privacy.clipping import Batch
from dplib.results.evaluation import Fairness, Methods, MetricValues
from dplib.workloads.diffusion import baselines, metrics
from dplib.workloads.diffusion.backtests import Backtest, rolling_origins, spread_windows
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.metrics import DECILES, SCORED_LEVELS
from dplib.workloads.diffusion.results import PINBALL, RMSE, ForecastScores, TaskScores, unit_of
from dplib.workloads.diffusion.sum_scores import score_sums
from dplib.workloads.diffusion.trees import Trees
from dplib.workloads.diffusion.windows import PAPER_MASKS

# Each task, and its share of `evaluation.sampled_readings`.
_TASKS = {"forecast": 1.0, "gaps": 0.5, "scattered": 0.25}
_MOST_SERIES = 3600  # windows times channels in a task, unless `evaluation.readings` is set
_FEWEST_FITTED, _MOST_FITTED = 6000, 180_000  # the hidden readings that a baseline is fitted on
_OVERLAP = 3  # how many of those windows may hide the same reading

# Each metric of metrics.json, and its task, method and figure in the scores.
HEADLINE = {
    **{
        metric: ("forecast", "model", metric)
        for metric in ("pinball", "rmse", "mae", "crps", "coverage")
    },
    **{
        f"pinball_vs_{method}": ("forecast", method, "pinball_ratio")
        for method in ("start", "pretrained", "mean_profile", "trees")
    },
    **{
        f"rmse_vs_{method}": ("forecast", method, "rmse_ratio")
        for method in ("seasonal_naive", "mean_profile", "ridge")
    },
    "crps_vs_untrained": ("forecast", "untrained", "crps_ratio"),
    **{
        f"{task}_{metric}": (task, "model", metric)
        for task in ("gaps", "scattered")
        for metric in ("rmse", "coverage")
    },
    "gaps_rmse_vs_interpolation": ("gaps", "interpolation", "rmse_ratio"),
}
# Each metric of a sum in metrics.json, and its figure in the scores.
OF_SUMS = {
    "sum_rmse_vs_seasonal_naive": "sum_rmse_vs_seasonal_naive",
    "sum_bias": "sum_bias",
    "sum_coverage": "coverage",
}


class _Answer(NamedTuple):
    """What one method said of a task's windows."""

    mean: Tensor  # (rows, channels, horizon)
    totals: dict[str, Floats]  # each metric's sum over each row's hidden readings
    distances: MetricValues


@dataclass
class _Task:
    """Held-out windows, and the baselines' answers."""

    windows: Backtest
    resamples: ClusterBootstrap
    sampled: Tensor  # the rows behind every metric but RMSE, which needs no sampling
    answers: dict[str, _Answer] = field(default_factory=dict)


class Evaluator:
    """Scores each repeat of a training on the same windows.

    Args:
        untrained: The model with no training of any kind.
        train: What training read. Without it, no baseline is fitted.
        test: The held-out series.
        settings: The experiment's `evaluation`.
        since: The first step that is scored, if earlier ones serve only as history.
        start: The model as it was when training began, if that is known.
        pretrained: A zero-shot forecaster.
    """

    def __init__(
        self,
        untrained: Forecaster,
        train: Panel | None,
        test: Panel,
        settings: SeriesEvaluation,
        since: int | None = None,
        start: Forecaster | None = None,
        pretrained: Forecaster | None = None,
    ) -> None:
        self._shape, self._format = shape, format = untrained.shape, untrained.format
        self._settings, self._test, self._is_paper = settings, test, shape.masks == "paper"
        standardizes = settings.standardizes(shape.channels)
        self.scale = _channel_scale(train or test, standardizes)
        self.facts: dict[str, Any] = {
            "unit": unit_of(format.values, standardizes),
            "horizon": format_duration(shape.horizon * format.frequency),
            "gap": format_duration(shape.gap * format.frequency),
            "headline": None if self._is_paper else PINBALL.key,
        }
        generator, self._tasks = torch.Generator().manual_seed(settings.seed), {}
        for name, mask in zip(_TASKS, PAPER_MASKS if self._is_paper else _TASKS, strict=True):
            task = self._tasks[name] = self._draw(name, mask, untrained, generator, since)
            models = {"start": start} if start else {"untrained": untrained}
            if name == "forecast":
                models |= {"pretrained": pretrained} if pretrained else {}
                models |= {"untrained": untrained} if untrained is not start else {}
            task.answers = {method: self._ask(each, task) for method, each in models.items()}
            if name == "forecast" and untrained is start:
                task.answers["untrained"] = task.answers["start"]
            self._add_simple_baselines(task)
            if train:
                self._add_fitted_baselines(task, train, mask, untrained.floor, generator)

    def scores(self, trained: Forecaster) -> ForecastScores:
        """For each task and method, each metric and the model's ratio to it, with 95% intervals."""
        tasks, sums = {}, None
        for name, task in self._tasks.items():
            answers = {"model": self._ask(trained, task)}
            if name == "forecast" and trained.unblended:
                answers["unblended"] = self._ask(trained.unblended, task)
            answers |= task.answers
            tasks[name] = TaskScores(
                methods=_figures(answers, task),
                distances={method: each.distances for method, each in answers.items()},
                windows=len(task.windows.units),
                sampled_windows=len(task.sampled),
                clusters=task.resamples.clusters,
            )
            if name == "forecast" and self._format.unit and not self._is_paper:
                means = {method: each.mean for method, each in answers.items()}
                seed = self._settings.seed
                sums = score_sums(trained, self._test, task.windows, means, self.scale, seed)
        return ForecastScores.model_validate(self.facts | {"tasks": tasks, "sums": sums})

    @property
    def forecasts(self) -> Backtest:
        """The windows of the task "forecast"."""
        return self._tasks["forecast"].windows

    def by_group(self, trained: Forecaster, splits: Splits) -> Fairness | None:
        """A group that uses more has larger errors under any method, which the ratio takes out."""
        if not group_columns(splits["test"].units) or len(self._test.names) == 1:
            return None
        task, settings = self._tasks["forecast"], self._settings
        answers = self._ask(trained, task), task.answers["seasonal_naive"]
        readings, units = _readings(task.windows.batch), task.windows.units

        def figures(mean: Mean) -> dict[str, Floats]:
            model, naive = (np.sqrt(mean(each.totals["rmse"], readings)) for each in answers)
            ratio = model / naive
            return {"rmse": model, "seasonal_naive_rmse": naive, "rmse_vs_seasonal_naive": ratio}

        rows = splits["test"].units[units]
        return Groups(splits, rows, units, settings.fairness, settings.seed).compare(RMSE, figures)

    def _windows_for(self, readings: float) -> int:
        hidden = self._shape.length / 3 if self._is_paper else self._shape.horizon
        return math.ceil(readings / (self._shape.channels * hidden))

    def _draw(
        self, name: str, mask: str, model: Forecaster, generator: torch.Generator, since: int | None
    ) -> _Task:
        shape, settings = self._shape, self._settings
        count = self._windows_for(settings.readings)
        if "readings" not in settings.model_fields_set:
            count = min(count, math.ceil(_MOST_SERIES / shape.channels))
        if mask == "forecast":
            windows = rolling_origins(self._test, shape, count, generator, since)
        else:
            windows = spread_windows(self._test, shape, mask, count, generator, since)
        sampled = torch.arange(len(windows.units))
        if not (model.marginals or self._is_paper):
            wanted = _TASKS[name] * settings.sampled_readings / _readings(windows.batch).mean()
            sampled = torch.randperm(len(sampled), generator=generator)[: math.ceil(wanted)]
        return _Task(windows, ClusterBootstrap(windows.clusters, settings.seed), sampled)

    def _ask(self, forecaster: Forecaster, task: _Task) -> _Answer:
        batch, samples, scale = task.windows.batch, self._settings.samples, self.scale
        same_noise = torch.Generator().manual_seed(self._settings.seed + 1)
        if forecaster.marginals:
            found = forecaster.quantiles(batch, SCORED_LEVELS, samples, same_noise)
            return self._of_quantiles(*found, task)
        some = {key: tensor[task.sampled] for key, tensor in batch.items()}
        mean, draws = forecaster.sample(some, samples, same_noise)
        truth = some["target"] / scale
        terms = metrics.sample_errors(mean / scale, draws / scale[..., None], truth)
        every = mean if self._is_paper else forecaster.means(batch, same_noise)
        return self._answer(every, terms, task)

    def _of_quantiles(self, mean: Tensor, quantiles: Tensor, task: _Task) -> _Answer:
        truth, rows, scale = task.windows.batch["target"], task.sampled, self.scale
        scaled = mean[rows] / scale, quantiles[rows] / scale[..., None], truth[rows] / scale
        return self._answer(mean, metrics.quantile_errors(*scaled), task)

    def _of_point(self, point: Tensor, task: _Task, **better: Tensor) -> _Answer:
        truth, rows = task.windows.batch["target"], task.sampled
        terms = metrics.point_errors(point[rows] / self.scale, truth[rows] / self.scale)
        terms |= {key: each.where(each.isfinite(), terms[key]) for key, each in better.items()}
        return self._answer(point, terms, task)

    def _answer(self, mean: Tensor, terms: dict[str, Tensor], task: _Task) -> _Answer:
        """From the `mean` of every row, and each metric's `terms` of the sampled ones."""
        batch, rows, totals = task.windows.batch, task.sampled, {}
        for metric, each in terms.items():
            totals[metric] = np.zeros(len(mean))
            totals[metric][rows.numpy()] = each.where(batch["wanted"][rows], 0).sum((1, 2)).numpy()
        totals["rmse"] = squared_errors(mean, batch, self.scale).numpy()
        # The distances compare whole distributions, for which a part of the rows is enough.
        some = rows[:: max(int(_readings(batch)[rows].sum()) // self._settings.sampled_readings, 1)]
        distances = metrics.distances(mean[some], {k: batch[k][some] for k in batch}, self.scale)
        return _Answer(mean, totals, distances)

    def _add_simple_baselines(self, task: _Task) -> None:
        batch, period = task.windows.batch, self._shape.period
        # The profile's days are an ensemble, which scores far better than their mean does.
        some = {key: tensor[task.sampled] for key, tensor in batch.items()}
        days = baselines.same_time_on_other_days(some, period) / self.scale[..., None]
        truth = some["target"] / self.scale
        ensemble = {
            "crps": metrics.crps(days, truth, fair=False),
            "pinball": metrics.pinball(metrics.empirical_quantiles(days, DECILES), truth, DECILES),
        }
        task.answers |= {
            "seasonal_naive": self._of_point(baselines.seasonal_naive(batch, period), task),
            "mean_profile": self._of_point(baselines.mean_profile(batch, period), task, **ensemble),
            "interpolation": self._of_point(baselines.interpolation(batch, period), task),
        }

    def _add_fitted_baselines(
        self, task: _Task, train: Panel, mask: str, floor: float, generator: torch.Generator
    ) -> None:
        shape, batch = self._shape, task.windows.batch
        readings = min(_MOST_FITTED, _OVERLAP * shape.channels * int(train.lengths.sum()))
        if not self._is_paper:  # whose `readings` are few, since each takes many samples
            readings = min(readings, max(self._settings.readings, _FEWEST_FITTED))
        known = spread_windows(train, shape, mask, self._windows_for(readings), generator).batch
        ridge = baselines.Ridge(known, shape.period, self.scale)
        task.answers["ridge"] = self._of_point(ridge(batch), task)
        if mask == "forecast":
            found = Trees(known, shape, self._format.frequency, self.scale)(batch)
            mean, quantiles = found.mean.clamp(min=floor), found.at(SCORED_LEVELS).clamp(min=floor)
            task.answers["trees"] = self._of_quantiles(mean, quantiles, task)


def headline(scores: ForecastScores) -> MetricValues:
    """The few figures that stand for a model in tables of runs. Unmarked ones are forecasts'."""
    figures = {
        name: scores.tasks[task].methods[method][figure].value
        for name, (task, method, figure) in HEADLINE.items()
        if method in scores.tasks[task].methods
    }
    if sums := scores.sums:
        figures |= {name: sums.methods["model"][key].value for name, key in OF_SUMS.items()}
    return figures | scores.tasks["forecast"].distances["model"]


def _channel_scale(train: Panel, standardizes: bool) -> Tensor:
    """(channels, 1) what each channel's errors are divided by."""
    if not standardizes:
        return torch.ones(train.values.shape[1], 1, dtype=torch.float64)
    deviations = np.nan_to_num(np.nanstd(train.values, axis=0, dtype=np.float64))
    return torch.from_numpy(np.where(deviations > 0, deviations, 1.0))[:, None]


def squared_errors(point: Tensor, batch: Batch, scale: Tensor) -> Tensor:
    """Each window's sum, over its hidden readings."""
    return ((point - batch["target"]) / scale).where(batch["wanted"], 0).square().sum((1, 2))


def _readings(batch: Batch) -> Floats:
    return batch["wanted"].sum((1, 2)).double().numpy()


def _figures(answers: dict[str, _Answer], task: _Task) -> Methods:
    resamples, every = task.resamples, _readings(task.windows.batch)
    sampled = every * np.isin(np.arange(len(every)), task.sampled.numpy())

    def replicates(metric: str, totals: Floats) -> Any:
        means = resamples.means(totals, every if metric == "rmse" else sampled)
        return np.sqrt(means) if metric == "rmse" else means

    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect baseline has no ratio
        figures = {
            method: {metric: replicates(metric, each) for metric, each in answer.totals.items()}
            for method, answer in answers.items()
        }
        for method in figures.keys() - {"model"}:
            for metric in ("rmse", "crps", "pinball"):
                ratio = figures["model"][metric] / figures[method][metric]
                figures[method][f"{metric}_ratio"] = ratio
    return {
        method: {name: resamples.estimate(values) for name, values in by_name.items()}
        for method, by_name in figures.items()
    }
