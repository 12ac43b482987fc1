"""The models without privacy beside which the regression of a table is scored."""

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from dplib.data.table.config import TableFormat
from dplib.evaluation.bootstrap import Floats
from dplib.workloads.common.arrays.tables import RowFeatures, inputs_of
from dplib.workloads.common.scoring import units_of

_PENALTIES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_MOST_CATEGORIES = 255  # that scikit-learn's trees take in a column
_ROWS_AT_ONCE = 4096


def boosted_trees(
    format: TableFormat, known: pl.DataFrame, asked: pl.DataFrame
) -> tuple[Floats, Floats]:
    """Trees, which find how columns act together. They stop early on the units held back."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    labels, back = known["label"].to_numpy(), _held_back(known)
    names = [f"number:{name}" for name in format.numbers]
    names += [f"category:{name}" for name in format.categories]
    sizes = [None] * len(format.numbers) + [len(each) for each in format.categories.values()]
    x, new = (rows.select(names).cast(pl.Float64).to_numpy() for rows in (known, asked))
    varies = np.array([len(np.unique(column)) > 1 for column in x[~back].T])
    if not (back.any() and varies.any()):
        return np.full(len(known), labels.mean()), np.full(len(asked), labels.mean())
    trees = HistGradientBoostingRegressor(
        max_iter=500,
        min_samples_leaf=int(np.clip(len(known) // 500, 20, 100)),
        max_features=0.5,
        categorical_features=np.array([0 < (n or 0) <= _MOST_CATEGORIES for n in sizes])[varies],
        early_stopping=True,
        random_state=0,
    )
    x, new = x[:, varies], new[:, varies]
    trees.fit(x[~back], labels[~back], X_val=x[back], y_val=labels[back])
    return _only(back, trees.predict(x[back])), trees.predict(new)


def additive_ridge(
    format: TableFormat, known: pl.DataFrame, asked: pl.DataFrame
) -> tuple[Floats, Floats]:
    """A broken line for each number and an effect for each category, as in the linear model."""
    encoder, back = RowFeatures(format, pieces=8), _held_back(known)
    labels = torch.tensor(known["label"].to_numpy())
    centre = labels.mean()

    def features(rows: pl.DataFrame) -> torch.Tensor:
        return encoder(inputs_of(rows, format)).double()

    def sums(rows: pl.DataFrame) -> torch.Tensor:
        """The products of each pair of features and, in the last place, the label."""
        total = torch.zeros(encoder.width + 1, encoder.width + 1, dtype=torch.float64)
        for some in rows.iter_slices(_ROWS_AT_ONCE):
            own = torch.tensor(some["label"].to_numpy()) - centre
            both = torch.cat([features(some), own[:, None]], 1)
            total.addmm_(both.T, both)
        return total

    def solve(total: torch.Tensor, penalty: float) -> torch.Tensor:
        gram = total[:-1, :-1] + penalty * torch.eye(encoder.width)
        weights: torch.Tensor = torch.linalg.solve(gram, total[:-1, -1])
        return weights

    def answer(rows: pl.DataFrame, weights: torch.Tensor) -> Floats:
        pieces = [features(some) @ weights for some in rows.iter_slices(_ROWS_AT_ONCE)]
        return (centre + torch.cat(pieces)).numpy()

    if not back.any():
        return np.full(len(known), float(centre)), np.full(len(asked), float(centre))
    fitted, checked = sums(known.filter(~back)), sums(known.filter(back))
    tried = {penalty: solve(fitted, penalty) for penalty in _PENALTIES}

    def squared_error(penalty: float) -> float:
        weights = torch.cat([tried[penalty], -torch.ones(1)])
        return float(weights @ checked @ weights)

    best = min(_PENALTIES, key=squared_error)
    unseen = _only(back, answer(known.filter(back), tried[best]))
    return unseen, answer(asked, solve(fitted + checked, best))


def _held_back(known: pl.DataFrame) -> NDArray[np.bool_]:
    """The records of a fifth of the units, or of a tenth if there are many."""
    units = units_of(known)
    return np.asarray(units % (10 if units.max() > 10_000 else 5) == 0)


def _only(back: NDArray[np.bool_], answers: Floats) -> Floats:
    """The answers for the records held back, among NaN for those that were fitted."""
    every = np.full(len(back), np.nan)
    every[back] = answers
    return every
