"""Score and attack any classifier from one float tensor to logits: of images, or of table rows."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.table.config import TableFormat
from dplib.evaluation import pgd
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats, Integers
from dplib.evaluation.pgd import AttackLoss, Ball, Box, curve, pgd_attack, why_not_attackable
from dplib.files import write_file
from dplib.params.datasets import BaseDataset
from dplib.results.evaluation import (
    RADIUS_MULTIPLES,
    Attack,
    Estimate,
    Evaluation,
    Norm,
    Robustness,
)
from dplib.training.devices import sized_for
from dplib.workloads.classification import scores
from dplib.workloads.classification.config import ArrayAttackSettings, ArrayEvaluation
from dplib.workloads.classification.labelling import Adjustment
from dplib.workloads.classification.results import ACCURACY
from dplib.workloads.classification.scores import labels_of, nll
from dplib.workloads.common.arrays.tables import RowFeatures, inputs_of
from dplib.workloads.common.scoring import units_of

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


Inputs = Callable[[pl.DataFrame], Tensor]

_ROWS_AT_ONCE = 256
_WIDE = 512  # values in an input, above which the logistic baseline is fitted on a sample
_FITTED_VALUES = 8_000_000  # in that sample
_TAIL = 0.1


def evaluate(
    models: Iterable[nn.Module],
    inputs: Inputs,
    box: Box | None,
    splits: Splits,
    classes: Sequence[str],
    settings: ArrayEvaluation,
    device: torch.device,
    public: bool,
    baseline: Callable[[pl.DataFrame, pl.DataFrame], Floats],
    adjustment_of: Callable[[Any], Adjustment | None] = lambda model: None,
    trees: Callable[[pl.DataFrame, pl.DataFrame], Floats] | None = None,
) -> Iterator[Evaluation]:
    """Score each repeat on the same records, beside the baselines, by group and under attack.

    `inputs` turns rows of a split into the (rows, ...) tensor that a model reads; a split also has
    the columns `unit` and `label`, a position in `classes`. `box` is the (low, high) that an attack
    stays within, each broadcastable to one input. An entry with low > high, such as a one-hot
    category, is never changed. With no box, every entry is free. `baseline(known, asked)` gives
    the logits of a logistic regression, and `trees` those of boosted trees.
    """
    evaluator = scores.Evaluator(splits, classes, settings)
    test, labels, units = evaluator.test, evaluator.labels, evaluator.units
    for name, split in (("logistic", "train"), ("public_only", "public")):
        if split in splits:
            evaluator.baselines[name] = baseline(splits[split], test)
    if trees:
        evaluator.baselines["trees"] = trees(splits["train"], test)
    tail = lowest_tenth(evaluator.baselines["logistic"], labels)

    def describe(rows: pl.DataFrame) -> list[str]:
        return [np.array2string(x.numpy(), precision=2, threshold=200) for x in inputs(rows).cpu()]

    for model in models:
        logits_of = partial(_logits, model.to(device).eval(), inputs, device)
        logits, attacked, survived = logits_of(test), None, None
        adjustment = adjustment_of(model)
        offsets = adjustment.offsets if adjustment else np.zeros(len(classes))
        predicted = (logits + offsets).argmax(1)
        if some := settings.robustness.records:
            x, true = inputs(test[:some]).to(device), torch.tensor(labels[:some], device=device)
            correct = torch.tensor(predicted[:some], device=device) == true
            labeller = partial(_shifted, model, torch.tensor(offsets).float().to(device))
            attacked, survived = attack(
                labeller, x, true, correct, units[:some], box, settings.robustness, settings.seed
            )
        shown = describe if public else None
        found = evaluator.score(logits, logits_of, shown, survived, adjustment)
        assert found.fairness
        figures = scores.figures_of(logits, predicted, labels, survived)
        for name, rows in (("lowest_tenth", tail), ("rest", ~tail)):
            found.fairness.long_tail[name] = evaluator.groups.describe(rows, figures)
        found.metrics.update(pgd.headline(attacked, ACCURACY))
        yield replace(found, robustness=attacked)


def metric_names(dataset: BaseDataset, settings: ArrayEvaluation, *baselines: str) -> set[str]:
    """The metrics of `evaluate`, for `Workload.metric_names`."""
    names = scores.metric_names(dataset, "logistic", *baselines)
    if settings.robustness.records:
        names |= pgd.metric_names(ACCURACY, ("linf", "l2"))
    return names


def lowest_tenth(logits: Floats, labels: Integers) -> NDArray[np.bool_]:
    """Within each class, the records in whose true label these logits have least confidence."""
    losses, tail = nll(logits, labels), np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        tail[rows[np.argsort(-losses[rows], stable=True)[: round(_TAIL * len(rows))]]] = True
    return tail


def _shifted(model: nn.Module, offsets: Tensor, x: Tensor) -> Tensor:
    """The scores whose highest is the predicted label, which is what an attack has to change."""
    return model(x) + offsets


@torch.no_grad()
def _logits(model: nn.Module, inputs: Inputs, device: torch.device, table: pl.DataFrame) -> Floats:
    pieces = table.iter_slices(sized_for(device, _ROWS_AT_ONCE))
    return torch.cat([model(inputs(rows).to(device)).cpu() for rows in pieces]).double().numpy()


def logistic(
    known: pl.DataFrame, asked: pl.DataFrame, inputs: Inputs, classes: int, cache: Path | None
) -> Floats:
    """The logits at `asked` of a logistic regression on the inputs of `known`."""

    def flat(table: pl.DataFrame) -> NDArray[np.float32]:
        return inputs(table).flatten(1).cpu().float().numpy()

    if (width := flat(known[:1]).size) > _WIDE:
        known = known[np.random.default_rng(0).permutation(len(known))[: _FITTED_VALUES // width]]
    weights = fit(flat(known), labels_of(known), classes, cache)
    pieces = asked.iter_slices(_ROWS_AT_ONCE)
    return np.vstack([logits(weights, flat(rows)) for rows in pieces])


_MOST_FOR_LOGISTIC = 100_000  # records of a table
_INVERSE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100)
_LEAST_TO_TUNE = 100  # units


def table_logistic(known: pl.DataFrame, asked: pl.DataFrame, format: TableFormat) -> Floats:
    """The logits at `asked` of a logistic regression on a table's piecewise-linear features.

    Its penalty is chosen on a fifth of the units of `known`.
    """
    from scipy import sparse
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    encoder, classes = RowFeatures(format, pieces=8), len(format.classes or ())
    known = known.sample(min(len(known), _MOST_FOR_LOGISTIC), seed=0)

    def features(table: pl.DataFrame) -> Any:
        pieces = (encoder(inputs_of(rows, format)) for rows in table.iter_slices(4096))
        rows = [sparse.csr_array(each.numpy() * encoder.largest_norm) for each in pieces]
        return sparse.vstack(rows, format="csr")

    x, labels, units = features(known), labels_of(known), units_of(known)
    kept = x.mean(0) < 0.9  # the intercept stands for the rest, which would slow the solver
    kept[0] |= not kept.any()
    x, regression = x[:, kept], LogisticRegression(max_iter=_ITERATIONS, warm_start=True, tol=3e-4)

    def fitted(rows: NDArray[np.bool_], at: Any) -> Floats:
        # One more record of each class, with no features, since the rows may lack a class.
        padded = sparse.vstack([x[rows], sparse.csr_array((classes, x.shape[1]), dtype=x.dtype)])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit(padded, np.append(labels[rows], range(classes)))
        return np.log(regression.predict_proba(at).astype(float).clip(np.finfo(float).tiny))

    best, least, back = 1.0, np.inf, units % 5 == 0
    for inverse_penalty in _INVERSE_PENALTIES if units.max() >= _LEAST_TO_TUNE else ():
        regression.set_params(C=inverse_penalty)
        if (loss := nll(fitted(~back, x[back]), labels[back]).mean()) > least:
            break
        best, least = inverse_penalty, loss
    regression.set_params(C=best)
    return fitted(np.ones_like(back), features(asked)[:, kept])


_MOST_FOR_TREES, _MOST_TREES = (
    100_000,
    400,
)  # records; and trees, of which each round has one a class
_LEAST_TO_STOP_EARLY = 50  # records for each class, on average
_MOST_CATEGORIES = 255  # that scikit-learn's trees take as such


def boosted_trees(known: pl.DataFrame, asked: pl.DataFrame, format: TableFormat) -> Floats:
    """The logits at `asked` of gradient-boosted trees that are fitted to the rows of `known`."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    classes = len(format.classes or ())
    known = known.sample(min(len(known), _MOST_FOR_TREES), seed=0)
    names = [f"number:{name}" for name in format.numbers]
    names += [f"category:{name}" for name in format.categories]
    x, new = (rows.select(names).cast(pl.Float32).to_numpy() for rows in (known, asked))
    # Two more records of each class, of zeros, since early stopping holds some of each class out.
    x, labels = (
        np.pad(x, ((0, 2 * classes), (0, 0))),
        np.r_[labels_of(known), 2 * [*range(classes)]],
    )
    is_category = [len(choices) <= _MOST_CATEGORIES for choices in format.categories.values()]
    trees = HistGradientBoostingClassifier(
        max_iter=int(np.clip(_MOST_TREES // classes, 20, 100)),
        l2_regularization=1,
        categorical_features=[False] * len(format.numbers) + is_category,
        early_stopping=len(known) >= _LEAST_TO_STOP_EARLY * classes,
        random_state=0,
    )
    return np.log(trees.fit(x, labels).predict_proba(new).clip(np.finfo(float).tiny))


_VALUES_AT_ONCE = 100_000  # of the inputs; a backward pass holds every layer's activations


def margin_loss(
    model: Callable[[Tensor], Tensor], labels: Tensor, x: Tensor, rows: Tensor
) -> AttackLoss:
    """The log-odds against the label. Their gradient points where the cross-entropy's does, and
    does not round to zero for a confident model.
    """
    logits, true = model(x), labels[rows, None]
    odds = logits.scatter(1, true, -math.inf).logsumexp(1) - logits.gather(1, true)[:, 0]
    return AttackLoss(odds, odds.where(logits.argmax(1) == true[:, 0], math.inf))


def attack(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    labels: Tensor,
    correct: Tensor,
    units: Integers,
    box: Box | None,
    settings: ArrayAttackSettings,
    seed: int,
) -> tuple[Robustness, Floats | None]:
    """The curves, and which records withstood l-infinity PGD at `radius`."""
    resampled, generator = ClusterBootstrap(units, seed), torch.Generator().manual_seed(seed)
    at_once = max(sized_for(x.device, _VALUES_AT_ONCE) // x[0].numel(), 1)
    measure = partial(margin_loss, model, labels)

    def accuracy(right: Tensor) -> Estimate:
        return resampled.estimate(resampled.means(_floats(right), np.ones(len(right))))

    def survivors(right: Tensor, norm: Norm, radius: float, steps: int, restarts: int) -> Tensor:
        left = right.clone()
        for rows in right.nonzero()[:, 0].split(at_once):
            ball = Ball.around(x[rows], norm, radius, box)
            own = partial(margin_loss, model, labels[rows])
            left[rows] = pgd_attack(own, ball, steps, restarts, generator) < math.inf
        return left

    reason = why_not_attackable(measure, x[:at_once])
    found = Robustness(
        metric=ACCURACY.key, records=len(x), clean=accuracy(correct), curves=[], reason=reason
    )
    if reason:
        return found, None
    radii: dict[Norm, float] = {"linf": settings.radius, "l2": settings.l2_radius}
    withstood = {}
    for norm, radius in radii.items():
        # What fooled the model at a smaller radius, or in one step, is open to PGD too.
        fgsm = pgd = correct
        right: dict[Attack, list[Tensor]] = {"fgsm": [], "pgd": []}
        for multiple in RADIUS_MULTIPLES:
            fgsm = survivors(fgsm, norm, multiple * radius, steps=1, restarts=1)
            pgd = survivors(pgd & fgsm, norm, multiple * radius, settings.steps, settings.restarts)
            right["fgsm"].append(fgsm)
            right["pgd"].append(pgd)
        found.curves += [curve(norm, name, radius, map(accuracy, right[name])) for name in right]
        withstood[norm] = right["pgd"][RADIUS_MULTIPLES.index(1)]
    return found, _floats(withstood["linf"])


def _floats(mask: Tensor) -> Floats:
    return mask.cpu().double().numpy()
