"""Score a regression on held-out records: beside its baselines, by group and under attack."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dplib.data import Splits
from dplib.evaluation import fairness, membership, pgd
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats
from dplib.results.evaluation import RADIUS_MULTIPLES, Estimate, Evaluation, Robustness
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.workload import ArrayWorkload
from dplib.workloads.common.scoring import sample, unit_means, units_of
from dplib.workloads.regression.config import RegressionEvaluation
from dplib.workloads.regression.model import LEVELS, pinball
from dplib.workloads.regression.report import BIAS, COVERAGE, RMSE, Part, RegressionScores

_MOST_FITTED = 100_000  # records, for the yardsticks
_PARTS, _LEAST_IN_A_PART = 10, 50  # of the held-out units, ranked by their predictions
_FOLDS, _PENALTIES = 4, (0.01, 0.1, 1.0, 10.0)

# A model without privacy. It is fitted to the first records, and answers for those and the second.
# Its answers for the first give its interval, so one that it cannot give unseen is NaN.
Yardstick = Callable[[pl.DataFrame, pl.DataFrame], tuple[Floats, Floats]]


def ridge(
    features: Callable[[pl.DataFrame, pl.DataFrame], tuple[Any, Any]],
    known: pl.DataFrame,
    asked: pl.DataFrame,
) -> tuple[Floats, Floats]:
    """The yardstick of texts, for `features` of norm 1. Each known record is answered unseen."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_predict

    (x, new), labels = features(known, asked), known["label"].to_numpy()
    if len(labels) < _FOLDS:
        return np.full(len(known), labels.mean()), np.full(len(asked), labels.mean())
    unseen = {each: cross_val_predict(Ridge(each), x, labels, cv=_FOLDS) for each in _PENALTIES}
    best = min(_PENALTIES, key=lambda each: np.square(unseen[each] - labels).mean())
    return unseen[best], Ridge(best).fit(x, labels).predict(new)


def row_terms(outputs: Tensor, table: pl.DataFrame) -> dict[str, Floats]:
    """What each record adds to each mean, from its (mean, q05, q95)."""
    labels, (mean, low, high) = torch.tensor(table["label"].to_numpy()), outputs.T
    terms = {
        "mse": (mean - labels).square(),
        "mae": (mean - labels).abs(),
        "bias": mean - labels,
        "coverage": ((low <= labels) & (labels <= high)).double(),
        "pinball": pinball(outputs[:, 1:], labels).mean(1),
    }
    return {key: values.numpy() for key, values in terms.items()}


class Evaluator:
    """One sample of the data, and the baselines' answers, for every repeat to be held to."""

    def __init__(
        self,
        workload: ArrayWorkload,
        splits: Splits,
        settings: RegressionEvaluation,
        yardsticks: Mapping[str, Yardstick],
    ) -> None:
        self._workload, self._settings, seed = workload, settings, settings.seed
        self._test, train = sample(splits, settings.records, _MOST_FITTED, seed)
        self._members, self._units = train[: settings.attack_records], units_of(self._test)
        self._groups = fairness.Groups(splits, self._test, self._units, settings.fairness, seed)
        labels = train["label"].to_numpy()
        answers = {"mean": (labels.mean(), np.full(len(self._test), labels.mean()))}
        answers |= {name: fit(train, self._test) for name, fit in yardsticks.items()}
        self._baselines = {name: self._terms(train, *each) for name, each in answers.items()}
        if yardsticks and len(public := splits.get("public", train.clear())[:_MOST_FITTED]):
            tried = [fit(public, self._test) for fit in yardsticks.values()]
            own = public["label"].to_numpy()
            best = min(tried, key=lambda each: np.nanmean(np.square(own - each[0])))
            self._baselines["public_only"] = self._terms(public, *best)

    def score(self, model: ArrayModel) -> Evaluation:
        """All the figures of one trained model."""
        outputs = self._workload.outputs(model, self._test)
        terms = row_terms(outputs, self._test)
        resampled = ClusterBootstrap(self._units, self._settings.seed)
        methods = {
            name: {
                key: resampled.estimate(x) for key, x in self._figures(own, resampled.means).items()
            }
            for name, own in ({"model": terms} | self._baselines).items()
        }
        shown = (RMSE.key, BIAS.key, COVERAGE.key)
        groups = self._groups.compare(
            RMSE, lambda mean: {k: x for k, x in self._figures(terms, mean).items() if k in shown}
        )
        by_group, attack, attacked = groups if groups.groupings else None, None, self._attack(model)
        if some := self._settings.attack_records:
            known = row_terms(self._workload.outputs(model, self._members), self._members)["mse"]
            members = unit_means(known, units_of(self._members))
            attack = membership.attack(
                -members, -unit_means(terms["mse"][:some], self._units[:some])
            )
        metrics = {key: figure.value for key, figure in methods["model"].items()}
        metrics |= fairness.headline(by_group, RMSE) | pgd.headline(attacked, RMSE)
        scores = RegressionScores(
            methods=methods,
            unit=self._workload.data.label,
            records=len(self._test),
            parts=tuple(self._parts(outputs.numpy(), resampled)),
        )
        return Evaluation(metrics, scores, attack, by_group, attacked)

    def _terms(self, known: pl.DataFrame, unseen: Any, asked: Floats) -> dict[str, Floats]:
        """A baseline's `row_terms`. Its errors on the `known` records give its interval."""
        offsets = np.append(0, np.nanquantile(known["label"].to_numpy() - unseen, LEVELS))
        return row_terms(torch.tensor(asked[:, None] + offsets), self._test)

    def _parts(self, outputs: Floats, resampled: ClusterBootstrap) -> list[Part]:
        """The held-out records in even parts, from the lowest predictions to the highest."""
        count = min(resampled.clusters // _LEAST_IN_A_PART, _PARTS)
        if count < 2 or not np.isfinite(outputs).all():
            return []
        labels, (mean, low, high), parts = self._test["label"].to_numpy(), outputs.T, []
        for rows in np.array_split(mean.argsort(stable=True), count):
            inside = np.bincount(rows, minlength=len(labels)).astype(np.float64)
            with np.errstate(divide="ignore", invalid="ignore"):  # a resample may miss a part
                label, below, above = (
                    resampled.estimate(resampled.means(values * inside, inside))
                    for values in (labels, labels < low, labels > high)
                )
            predicted, q05, q95 = outputs[rows].mean(0)
            ends = {"q05": q05, "q95": q95, "below": below, "above": above}
            parts.append(Part(predicted=predicted, label=label, **ends))
        return parts

    def _figures(self, terms: dict[str, Floats], mean: fairness.Mean) -> dict[str, Floats]:
        labels = self._test["label"].to_numpy()
        ones, centred = np.ones_like(labels), labels - labels.mean()
        means = {key: mean(values, ones) for key, values in terms.items()}
        mse, variance = means.pop("mse"), mean(centred**2, ones) - mean(centred, ones) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            return {"r2": 1 - mse / variance, "rmse": np.sqrt(mse)} | means

    def _attack(self, model: ArrayModel) -> Robustness | None:
        """The RMSE when each number may be off by a share of its range."""
        settings, test = self._settings.robustness, self._test[: self._settings.robustness.records]
        if not settings.records:
            return None
        x = self._workload.inputs(test).to(model.device)
        labels = torch.tensor(test["label"].to_numpy(), device=model.device)
        moves = torch.arange(x.shape[1]) < len(self._workload.data.without_label.numbers)
        resampled = ClusterBootstrap(units_of(test), self._settings.seed)
        generator = torch.Generator().manual_seed(self._settings.seed)

        def measure(changed: Tensor, rows: Tensor) -> pgd.AttackLoss:
            return pgd.AttackLoss(*[(model(changed)[:, 0] - labels[rows]).square()] * 2)

        def rmse(errors: Tensor) -> Estimate:
            means = resampled.means(errors.double().cpu().numpy(), np.ones(len(test)))
            return resampled.estimate(np.sqrt(means))

        worst = measure(x, torch.arange(len(x))).value.detach()
        found = Robustness(metric=RMSE.key, records=len(test), clean=rmse(worst), curves=[])
        points = []
        for multiple in RADIUS_MULTIPLES:  # a smaller change is open to the attack too
            ball = pgd.Ball.around(x, "linf", multiple * settings.radius, (~moves, moves))
            worst = worst.fmax(
                pgd.pgd_attack(measure, ball, settings.steps, settings.restarts, generator)
            )
            points.append(rmse(worst))
        found.curves = [pgd.curve("linf", "pgd", settings.radius, points)]
        return found
