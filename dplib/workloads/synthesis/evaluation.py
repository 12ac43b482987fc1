"""Set synthetic households beside real ones. Training households against held-out ones are the
floor: no generator can be expected to come closer than that.
"""

from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.data.series.panel import Panel, steps_of_week
from dplib.evaluation.bootstrap import Floats
from dplib.evaluation.fairness import FEWEST_SHOWN, Groups, Mean
from dplib.privacy.accounting import noise_for_share
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.results.evaluation import Estimate, Fairness, WeekScores
from dplib.workloads.base import Spent
from dplib.workloads.synthesis import measures
from dplib.workloads.synthesis.config import SynthesisEvaluation
from dplib.workloads.synthesis.features import decode, encode
from dplib.workloads.synthesis.network import loss
from dplib.workloads.synthesis.population import SHARES, Population
from dplib.workloads.synthesis.records import WeekRecords
from dplib.workloads.synthesis.results import CORRELATIONS, DENOISING_LOSS, ERRORS
from dplib.workloads.synthesis.weeks import (
    DAYS,
    MOST_BINS,
    AnyWeeks,
    PanelWeeks,
    Weeks,
    binned,
    unbinned,
)

# Each metric of metrics.json, and its method and figure in the scores.
HEADLINE = {
    **{figure: ("model", figure) for figure in ("auc", "forecast_ratio", *(m.key for m in ERRORS))},
    **{f"{metric.key}_gap": ("model", f"{metric.key}_gap") for metric in CORRELATIONS},
    **{f"{method}_auc": (method, "auc") for method in ("untuned", "gaussian")},
}

_MOST_READINGS = 4_000_000  # of each real split
_MOST_WEEKS = 53  # of a real home


class Evaluator:
    """Scores any number of synthetic populations against the same real households."""

    def __init__(self, train: AnyWeeks, test: AnyWeeks, seed: int) -> None:
        self._train, self._test, self._seed = _some(train), _some(test), seed
        self._correlations = measures.correlations(self._train)
        self._real_errors = self._forecast_errors(self._train)
        self.floor = self.scores(self._train)
        self.real_curves = {
            split: measures.curves(weeks)
            for split, weeks in (("train", self._train), ("test", self._test))
            if len(weeks.counts) >= FEWEST_SHOWN
        }
        self.real_units = {"train": len(self._train.counts), "test": len(self._test.counts)}

    def scores(self, made: Weeks) -> dict[str, Estimate]:
        """A figure is against the training households, unless its name says otherwise."""
        is_floor = made is self._train
        figures = {f"held_out_{k}": v for k, v in measures.errors(made, self._test).items()}
        figures |= measures.errors(made, self._train)
        for name, own in measures.correlations(made).items():
            real = self._correlations[name]
            gap = None if own is None or real is None else abs(own - real)
            figures |= {name: own, f"{name}_gap": gap}
        errors = self._real_errors if is_floor else self._forecast_errors(made)
        ratios = {
            f"{name}_ratio": errors[name] / real for name, real in self._real_errors.items() if real
        }
        figures |= {f"{name}_ratio": None for name in errors} | ratios
        figures["forecast_ratio"] = max(ratios.values(), default=None)
        plain = {name: Estimate(value=each) for name, each in figures.items()}
        return plain | {"auc": measures.classifier_auc(made, self._test, self._seed)}

    def _forecast_errors(self, weeks: Weeks) -> dict[str, float]:
        fitted = measures.forecasters(weeks, self._seed)
        return {name: measures.forecast_rmse(each, self._test) for name, each in fitted.items()}


def headline(methods: dict[str, dict[str, Estimate]]) -> dict[str, float | None]:
    """The few figures that stand for a generator in tables of runs."""
    found = {name: place for name, place in HEADLINE.items() if place[0] in methods}
    return {name: methods[method][key].value for name, (method, key) in found.items()}


_HOMES_IN_A_WEEK = 2000


def score_week(made: Weeks, real: Panel, monday: date, frequency: timedelta) -> WeekScores | None:
    """How far synthetic homes are from a real week, beside how far the week before it was."""

    def week_of(monday: date) -> Weeks | None:
        panel = real.during(steps_of_week(monday, frequency), _HOMES_IN_A_WEEK)
        weeks = PanelWeeks.of(panel, made.period)
        return weeks.first(_HOMES_IN_A_WEEK, 1) if len(weeks.counts) else None

    if not (week := week_of(monday)):
        return None
    methods = {
        method: {key: Estimate(value=x) for key, x in measures.errors(homes, week).items()}
        for method, homes in (("model", made), ("last_week", week_of(monday - timedelta(DAYS))))
        if homes
    }
    return WeekScores(methods=methods, units=len(week.counts), days=DAYS)


def examples(homes: torch.Tensor) -> list[Any]:
    """The first two weeks of a small, a middling and a large synthetic home."""
    order = homes.mean((1, 2, 3)).argsort()
    picked = order[(np.array([0.15, 0.5, 0.9]) * len(order)).astype(int)]
    return homes[picked, :2].flatten(1).double().round(decimals=4).tolist()


def _some(weeks: AnyWeeks) -> Weeks:
    each = min(int(weeks.counts.max()), _MOST_WEEKS) * DAYS * weeks.period
    return weeks.first(max(_MOST_READINGS // each, 100), _MOST_WEEKS)


_WEEKS = 8  # of each unit, with diffusion times that are evenly spread
_UNITS_AT_ONCE = 16


@torch.no_grad()
def unit_losses(generator: nn.Module, records: WeekRecords, stream: SecretStream) -> Floats:
    """Each unit's mean loss, from its own weeks and draws alone."""
    records = WeekRecords(records.weeks, _WEEKS, records.population_scale)
    device, count, losses = next(generator.parameters()).device, len(records.unit_ids), []
    for chosen in np.split(np.arange(count), range(_UNITS_AT_ONCE, count, _UNITS_AT_ONCE)):
        batch, _ = records.rows(chosen, UnitDraws(stream, records.unit_ids[chosen]))
        by_row = loss(generator, {key: each.to(device) for key, each in batch.items()})
        losses.append(by_row.view(-1, _WEEKS).mean(1).cpu())
    return torch.cat(losses).double().numpy()


def by_group(
    tuned: nn.Module,
    untuned: nn.Module,
    test: WeekRecords,
    splits: Splits,
    settings: SynthesisEvaluation,
) -> Fairness | None:
    """A synthetic home belongs to no group, so this asks whose weeks the model has learnt least."""
    if not group_columns(units := splits["test"].units):
        return None
    stream = SecretStream(f"groups:{settings.seed}".encode())
    after, before = (unit_losses(each, test, stream) for each in (tuned, untuned))

    def figures(mean: Mean) -> dict[str, Floats]:
        key, ones = DENOISING_LOSS.key, np.ones_like(after)
        return {key: mean(after, ones), f"untuned_{key}": mean(before, ones)}

    scored = units.filter(test.weeks.has(units["unit"]))
    groups = Groups(splits, scored, np.arange(len(after)), settings.fairness, settings.seed)
    return groups.compare(DENOISING_LOSS, figures)


_SHAPE_SHARE, _SPECTRUM_SHARE = 0.15, 0.25  # the generator's statistics divide the rest
_BANDS = 8


def gaussian_homes(
    train: AnyWeeks, cap: float, spent: Spent | None, homes: int, weeks: int, seed: int
) -> Tensor:
    """A baseline: (homes, weeks, DAYS, period) log-normal readings, from noised moments alone.

    It has the generator's own statistics, a mean shape and a spectrum, and spends the same budget.
    Its noise follows from `seed`, so it is never released.
    """
    stream, period = SecretStream(f"gaussian:{seed}".encode()), train.period

    def total(name: str, share: float, by_unit: Tensor) -> Tensor:
        noise = noise_for_share(share, *spent) if spent else 0.0
        return GaussianSum(1, noise).privatize_vectors(name, by_unit, stream)

    population, rest = Population(period, cap), 1 - _SHAPE_SHARE - _SPECTRUM_SHARE
    for name, statistic in population.statistics(train).items():
        statistic.take(total(name, rest * SHARES[name] / sum(SHARES.values()), statistic.by_unit()))

    typical, bands = float(population.typical), _bands(period)

    def mean(name: str, share: float, of: Callable[[Tensor], Tensor], radius: float) -> Tensor:
        def by_unit(piece: Weeks) -> Tensor:
            return piece.by_unit(of(encode(piece.loads / typical)))

        noised = total(name, share, train.gather(by_unit) / radius)
        return noised.float() * radius / population.count

    def power(shapes: Tensor) -> Tensor:
        return torch.fft.fft((shapes - usual).flatten(1), norm="forward").abs().square() @ bands

    radius = min(period, MOST_BINS) ** 0.5
    profile = mean("shape", _SHAPE_SHARE, lambda shapes: binned(shapes.mean(1)), radius)
    usual = unbinned(profile, period)
    variances = mean("spectrum", _SPECTRUM_SHARE, power, radius=0.5).clamp(min=0)
    gains = (bands @ (variances / bands.sum(0).clamp(min=1)) * DAYS * period).sqrt()

    random, drawn = torch.Generator().manual_seed(seed), []
    ranks = torch.randn(homes, generator=random)
    for _ in range(weeks):
        white = torch.fft.fft(torch.randn(homes, DAYS * period, generator=random))
        shapes = usual + torch.fft.ifft(white * gains).real.view(homes, DAYS, period)
        levels = population.draw_levels(ranks, torch.randn(homes, generator=random))
        drawn.append(population.fit(decode(shapes, levels / typical) * typical, levels))
    return torch.stack(drawn, 1)


def _bands(period: int) -> Tensor:
    """(frequencies, bands) one-hot. A day's harmonics hold a home's habits, so they stand apart."""
    cycles = (torch.fft.fftfreq(DAYS * period) * DAYS * period).abs().round()
    band = (cycles.clamp(min=1).log() / cycles.max().log() * _BANDS).long().clamp(max=_BANDS - 1)
    return torch.nn.functional.one_hot(band + _BANDS * (cycles % DAYS == 0), 2 * _BANDS).float()
