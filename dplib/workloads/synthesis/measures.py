"""How far synthetic weeks are from real ones: in planning figures, and in tests by machine."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dplib.results.evaluation import Estimate
from dplib.workloads.synthesis.results import Curves, CutOff
from dplib.workloads.synthesis.weeks import AnyWeeks, Weeks, binned

QUANTILES = {"p5": 0.05, "p50": 0.5, "p95": 0.95}

_PERCENTILES = np.arange(2, 99, 2)  # the very ends would be one household's own
_BAND = np.linspace(-0.015, 0.015, 7)
_MUCH = 0.01  # of the total, to lose to the cap


def profiles(weeks: Weeks) -> dict[str, Tensor]:
    """The mean and the QUANTILES of all readings at each time of day."""
    days = weeks.loads.flatten(0, 1)
    quantiles = torch.from_numpy(np.quantile(days.numpy(), [*QUANTILES.values()], axis=0))
    return {"mean": days.double().mean(0)} | dict(zip(QUANTILES, quantiles, strict=True))


def errors(made: Weeks, real: Weeks) -> dict[str, float | None]:
    """Each distance as a share of the real figure's mean, unless that is zero."""
    from scipy.stats import wasserstein_distance

    ours, found = profiles(made), {}
    for name, curve in profiles(real).items():
        key = "profile_error" if name == "mean" else f"{name}_error"
        found[key] = _share(float((ours[name] - curve).abs().mean()), curve)
    for key, figure in (("total_error", _totals), ("peak_error", _peaks)):
        found[key] = _share(wasserstein_distance(figure(made), figure(real)), figure(real))
    return found


def correlations(weeks: Weeks) -> dict[str, float | None]:
    """How much readings repeat within a week, and homes from one week to the next."""
    hour = max(round(weeks.period / 24), 1)
    followed, shapes = weeks.followed, binned(weeks.loads.mean(1)).double()
    shapes = shapes / shapes.mean(1, keepdim=True).clamp(min=1e-12)
    habits = shapes - shapes.mean(0)  # what sets a week apart from everyone's profile
    levels = weeks.levels.relu().double()
    levels = (levels + 0.01 * levels.mean()).log()
    return {
        "autocorrelation_hour": _mean(autocorrelation(weeks.loads, hour)),
        "autocorrelation_day": _mean(autocorrelation(weeks.loads, weeks.period)),
        "level_persistence": _mean(_correlation(levels[followed], levels[followed + 1])),
        "habit_persistence": _mean(_correlation(habits[followed], habits[followed + 1])),
    }


def autocorrelation(loads: Tensor, lag: int) -> Tensor:
    """Of each week's readings. That of a constant week is NaN."""
    series = loads.flatten(1).double()
    series = series - series.mean(1, keepdim=True)
    return (series[:, lag:] * series[:, :-lag]).sum(1) / series.square().sum(1)


def cut_by(cap: float, weeks: AnyWeeks) -> CutOff:
    """The shares of the observed readings' total size that lie above the cap, and below zero."""
    sums = torch.zeros(3, dtype=torch.float64)
    for piece in weeks.pieces():
        loads = piece.loads[piece.observed].double()
        sums += torch.stack([part.relu().sum() for part in (loads - cap, -loads, loads.abs())])
    above, below = (sums[:2] / sums[2].clamp(min=1e-300)).tolist()
    return CutOff(cap=cap, total=above, negative=below)


def cap_warnings(cut: CutOff) -> list[str]:
    """What to say of the figures of `cut_by`, if much is lost."""
    warnings = {
        f"the cap of {cut.cap:g} cuts off {cut.total:.0%} of the data's total, so synthetic "
        "homes will use too little; set `cap` to the most that a meter can record in one step, "
        "in the data's own units": cut.total,
        f"{cut.negative:.0%} of the data's total is negative, and counts as zero; synthesize "
        "imports and exports apart": cut.negative,
    }
    return [warning for warning, share in warnings.items() if share > _MUCH]


def curves(weeks: Weeks) -> Curves:
    """What the report draws."""
    lags = range(0, 2 * weeks.period + 1, max(weeks.period // 24, 1))
    days = weeks.loads.flatten(0, 1).double()
    return Curves(
        **{name: _blurred(days, share) for name, share in QUANTILES.items()},
        mean=days.mean(0).tolist(),
        percentiles=_PERCENTILES.tolist(),
        totals=_blurred(_totals(weeks), _PERCENTILES / 100),
        peaks=_blurred(_peaks(weeks), _PERCENTILES / 100),
        lags=[24 * lag / weeks.period for lag in lags[1:]],
        autocorrelation=[_mean(autocorrelation(weeks.loads, lag)) for lag in lags[1:]],
    )


def _blurred(values: Tensor, shares: Any) -> list[float]:
    """The rounded mean of the quantiles round each share: an exact one is someone's reading."""
    band = np.quantile(values.numpy(), np.add.outer(_BAND, shares), axis=0)
    return [float(f"{value:.4g}") for value in band.mean(0)]


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    first, second = (each - each.mean(-1, keepdim=True) for each in (first, second))
    return (first * second).sum(-1) / (first.norm(dim=-1) * second.norm(dim=-1))


def _totals(weeks: Weeks) -> Tensor:
    return weeks.loads.double().sum((1, 2))


def _peaks(weeks: Weeks) -> Tensor:
    return weeks.loads.double().amax(2).flatten()


def _share(distance: float, real: Tensor) -> float | None:
    return float(distance / real.mean()) if real.mean() > 0 else None


def _mean(values: Tensor) -> float | None:
    return float(values.nanmean()) if values.isfinite().any() else None


Forecast = Callable[[Tensor], Tensor]  # (weeks, 6 days, bins) to the seventh day's (weeks, bins)

_FOLDS = 5
_MOST_WEEKS = 2400  # of each class of the classifier
_MOST_TREE_ROWS = 250_000


def classifier_auc(made: Weeks, real: Weeks, seed: int) -> Estimate:
    """The area under the ROC curve of boosted trees, on homes that they were not fitted to.

    0.5 is a coin. With folds of weeks, the trees would win by knowing each home again. The
    interval is that of the mean of the folds.
    """
    from scipy.stats import sem, t
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    folds = min(_FOLDS, len(made.counts), len(real.counts))
    random, size = np.random.default_rng(seed), min(_MOST_WEEKS, len(made.loads), len(real.loads))
    splits, fold_of = [], []
    for weeks in (made, real):
        rows = np.linspace(0, len(weeks.loads) - 1, size).astype(int)
        homes, owners = np.unique(weeks.owners[rows], return_inverse=True)
        splits.append(weeks.loads[rows])
        fold_of.append(random.permutation(len(homes))[owners] % folds)
    features, fold = summaries(torch.cat(splits)).numpy(), np.concatenate(fold_of)
    is_real, areas = np.arange(2 * size) >= size, []
    leaf = int(np.clip(size // 10, 1, 20))  # trees that cannot split would pass anything as real
    for held in (fold == number for number in range(folds)):
        if len({*is_real[held]}) == len({*is_real[~held]}) == 2:
            trees = HistGradientBoostingClassifier(
                min_samples_leaf=leaf, early_stopping=False, random_state=seed
            )
            trees.fit(features[~held], is_real[~held])
            areas.append(roc_auc_score(is_real[held], trees.decision_function(features[held])))
    if len(areas) < 2:
        return Estimate(value=None)
    mean, margin = float(np.mean(areas)), float(t.ppf(0.975, len(areas) - 1) * sem(areas))
    return Estimate(value=mean, low=max(mean - margin, 0), high=min(mean + margin, 1))


def summaries(loads: Tensor) -> Tensor:
    """What the classifier sees of each week: 56 figures, for hourly readings or finer."""
    loads, period = loads.double(), loads.shape[2]
    level = loads.mean((1, 2))
    days = loads / level.clamp(min=1e-12)[:, None, None]
    week = days.flatten(1)
    logs, changes = (days + 0.05).log(), week.diff(dim=1)
    lags = [max(round(hours * period / 24), 1) for hours in (1, 2, 3, 6, 12, 24, 48)]
    figures = [
        level,
        week.std(1),
        ((week - 1) ** 3).mean(1) / week.std(1) ** 3,
        logs.std((1, 2)),
        (changes > 0).double().mean(1),
        days.mean(2).std(1),
        days[:, 5:].mean((1, 2)),
        days.amax(2).mean(1),
        days.amax(2).std(1),
        days.amin(2).mean(1),
        days.amin(2).std(1),
        *(autocorrelation(days, lag) for lag in lags),
        *(autocorrelation(logs, lag) for lag in (lags[0], period)),
    ]
    columns = [
        torch.stack(figures, 1),
        _quantiles(week, [0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 1]),
        _quantiles(changes.abs(), [0.1, 0.5, 0.9]),
        binned(days.mean(1)),
    ]
    return torch.cat(columns, 1).nan_to_num(0, 0, 0)


def forecasters(weeks: Weeks, seed: int) -> dict[str, Forecast]:
    """A ridge and boosted trees, each fitted to forecast these weeks' Sundays by the hour."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import RidgeCV

    days = binned(weeks.loads).double()
    scale = float(days.mean()) or 1.0
    ridge = RidgeCV(alphas=np.logspace(0, 6, 13))
    ridge.fit(days[:, :-1].flatten(1) / scale, days[:, -1] / scale)
    some = days[:: -(-days[:, -1].numel() // _MOST_TREE_ROWS)]
    trees = HistGradientBoostingRegressor(max_iter=60, early_stopping=False, random_state=seed)
    trees.fit(_by_step(some[:, :-1]), some[:, -1].flatten())
    return {
        "ridge": lambda past: torch.from_numpy(ridge.predict(past.flatten(1) / scale)) * scale,
        "trees": lambda past: torch.from_numpy(trees.predict(_by_step(past))).view(len(past), -1),
    }


def forecast_rmse(forecast: Forecast, weeks: Weeks) -> float:
    """On the Sundays of these weeks."""
    days = binned(weeks.loads).double()
    return float((forecast(days[:, :-1]) - days[:, -1]).square().mean().sqrt())


def _by_step(past: Tensor) -> Tensor:
    """A row for each step of the day to forecast."""
    columns = [
        past[:, -1],
        past[:, -2],
        past.mean(1),
        past.median(1).values,
        past.mean((1, 2))[:, None],
        past[:, -1].mean(1, keepdim=True),
        past[:, -1, -1:],
        torch.arange(past.shape[2]).to(past),
    ]
    return torch.stack(torch.broadcast_tensors(*columns), 2).flatten(0, 1)


def _quantiles(rows: Tensor, shares: list[float]) -> Tensor:
    return torch.from_numpy(np.quantile(rows.numpy(), shares, axis=1).T)
