"""Set synthetic households beside real ones. Training households against held-out ones are the
floor: no generator can be expected to come closer than that.
"""

from typing import Any

import numpy as np
import torch

from dplib.evaluation.groups import FEWEST_SHOWN
from dplib.results.evaluation import Estimate
from dplib.workloads.synthesis import discriminator, measures
from dplib.workloads.synthesis.results import ERRORS
from dplib.workloads.synthesis.weeks import DAYS, AnyWeeks, Weeks

_MAIN = ("auc", "forecast_ratio")
# Each metric of metrics.json, and its method and figure in the scores.
HEADLINE = {
    **{figure: ("model", figure) for figure in (*_MAIN, *(m.key for m in ERRORS))},
    **{f"{figure}_gap": ("model", f"{figure}_gap") for figure in measures.CHARACTER},
    **{f"{method}_auc": (method, "auc") for method in ("untuned", "gaussian")},
}

_MOST_READINGS = 4_000_000  # of each side of the real data
_MOST_WEEKS = 53  # of a real home


class Evaluator:
    """Scores any number of synthetic populations against the same real households."""

    def __init__(self, train: AnyWeeks, test: AnyWeeks, seed: int) -> None:
        self._train, self._test, self._seed = _some(train), _some(test), seed
        self._character = measures.character(self._train)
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
        for name, own in measures.character(made).items():
            real = self._character[name]
            gap = None if own is None or real is None else abs(own - real)
            figures |= {name: own, f"{name}_gap": gap}
        errors = self._real_errors if is_floor else self._forecast_errors(made)
        ratios = {
            f"{name}_ratio": errors[name] / real for name, real in self._real_errors.items() if real
        }
        figures |= {f"{name}_ratio": None for name in errors} | ratios
        figures["forecast_ratio"] = max(ratios.values(), default=None)
        plain = {name: Estimate(value=each) for name, each in figures.items()}
        return plain | {"auc": discriminator.classifier_auc(made, self._test, self._seed)}

    def _forecast_errors(self, weeks: Weeks) -> dict[str, float]:
        fitted = discriminator.forecasters(weeks, self._seed)
        return {
            name: discriminator.forecast_rmse(each, self._test) for name, each in fitted.items()
        }


def headline(methods: dict[str, dict[str, Estimate]]) -> dict[str, float | None]:
    """The few figures that stand for a generator in tables of runs."""
    return {name: methods[method][key].value for name, (method, key) in HEADLINE.items()}


def examples(homes: torch.Tensor) -> list[Any]:
    """The first two weeks of a small, a middling and a large synthetic home."""
    order = homes.mean((1, 2, 3)).argsort()
    picked = order[(np.array([0.15, 0.5, 0.9]) * len(order)).astype(int)]
    return homes[picked, :2].flatten(1).double().round(decimals=4).tolist()


def _some(weeks: AnyWeeks) -> Weeks:
    each = min(int(weeks.counts.max()), _MOST_WEEKS) * DAYS * weeks.period
    return weeks.first(max(_MOST_READINGS // each, 100), _MOST_WEEKS)
