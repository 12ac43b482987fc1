"""scikit-learn's logistic regression on standardised inputs: the baseline without privacy."""

import warnings
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from dplib.evaluation.bootstrap import Floats, Integers
from dplib.files import write_file

_ITERATIONS = 200  # tables converge within these, and on pixels more only overfit


def fit(x: NDArray[np.float32], labels: Integers, classes: int, cache: Path | None) -> Floats:
    """(width + 1, classes) weights for `logits`, kept in `cache` under a digest of the data."""
    if cache is None:
        return _fit(x, labels, classes)
    digest = sha256(f"{x.shape} {classes} {_ITERATIONS}".encode())
    for array in (x, labels):
        digest.update(np.ascontiguousarray(array).data)
    path = cache / f"logistic-{digest.hexdigest()}.safetensors"
    if not path.exists():
        write_file(path, save({"weights": np.ascontiguousarray(_fit(x, labels, classes))}))
    return load_file(path)["weights"]


def logits(weights: Floats, x: NDArray[np.float32]) -> Floats:
    """(records, classes) from (records, width) inputs as they are."""
    return x @ weights[:-1] + weights[-1]


def _fit(x: NDArray[np.float32], labels: Integers, classes: int) -> Floats:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(x)
    # A class that the records lack gets one at the centre, so that it has a logit too.
    absent = np.setdiff1d(range(classes), labels)
    standard = np.pad(scaler.transform(x), ((0, len(absent)), (0, 0)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = LogisticRegression(max_iter=_ITERATIONS).fit(standard, np.append(labels, absent))
    slopes = fitted.coef_.T / scaler.scale_[:, None]
    weights = np.vstack([slopes, fitted.intercept_ - scaler.mean_ @ slopes])
    return np.pad(weights, ((0, 0), (classes - weights.shape[1], 0)))  # two classes have one logit
