"""How far synthetic weeks are from real ones, in the figures that a utility plans by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dplib.workloads.synthesis.results import CORRELATIONS, Curves, CutOff
from dplib.workloads.synthesis.weeks import AnyWeeks, Weeks, binned

QUANTILES = {"p5": 0.05, "p50": 0.5, "p95": 0.95}
CHARACTER = [metric.key for metric in CORRELATIONS]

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


def character(weeks: Weeks) -> dict[str, float | None]:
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
