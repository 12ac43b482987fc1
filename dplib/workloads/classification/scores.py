"""A classifier's figures from its logits and the labels, overall and by group."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import log_softmax
from torch import Tensor

from dplib.data import Splits
from dplib.evaluation import fairness, membership
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats, Integers
from dplib.evaluation.fairness import Figures, Groups, Mean
from dplib.results.evaluation import CLASS, Estimate, Fairness, Membership, MetricValues
from dplib.workloads.base import UnitScores
from dplib.workloads.classification.results import ACCURACY, PARITIES, ClassificationScores
from dplib.workloads.common.scoring import unit_means, units_of

if TYPE_CHECKING:
    import polars as pl


MEASURED = "The labels of held-out units, with the NLL in nats for each record"  # for the card

_FOLDS = 5
_INVERSE_PENALTIES = np.logspace(-1, 4, 11)  # for features of norm 1


def labels_of(table: "pl.DataFrame") -> Integers:
    """Each record's class, as a position among the declared ones."""
    return table["label"].to_numpy().astype(np.int64)


def predictions(logits: Tensor, classes: Sequence[str]) -> "pl.DataFrame":
    """Each record's label, and the probability of each class."""
    import polars as pl

    chances = logits.softmax(1).cpu().numpy()
    labels = pl.DataFrame({"label": classes})[chances.argmax(1)]
    # With a prefix, no class's name is taken for a formula, or clashes with `label`.
    return labels.hstack(pl.DataFrame(chances, [f"p_{name}" for name in classes], orient="row"))


def nll(logits: Floats, labels: Integers) -> Floats:
    """Each record's negative log-likelihood, in nats."""
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def compare(
    logits: Mapping[str, Floats],
    splits: Splits,
    scored: "pl.DataFrame",
    classes: Sequence[str],
    seed: int,
) -> tuple[MetricValues, ClassificationScores]:
    """The metrics and the scores of each method's logits on the `scored` held-out records."""
    labels, resampled = labels_of(scored), ClusterBootstrap(units_of(scored), seed)
    methods = {name: _figures(each, labels, resampled) for name, each in logits.items()}
    metrics = {name: figure.value for name, figure in methods["model"].items()}
    metrics["public_only_accuracy"] = None
    for name in (name for name in methods if name != "model"):
        metrics[f"{name}_accuracy"] = methods[name][ACCURACY.key].value
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (labels, logits["model"].argmax(1)), 1)
    return metrics, ClassificationScores(
        methods=methods,
        records=len(labels),
        classes=[*classes],
        confusion=confusion.tolist(),
        held_out=len(splits["test"]),
        public_records=len(splits.get("public", ())),
    )


def metric_names(has_public: bool) -> set[str]:
    """The metrics of `compare` that have a value."""
    names = {"accuracy", "nll", "macro_f1", "majority_accuracy"}
    return names | {"public_only_accuracy"} if has_public else names


def majority_logits(trained_on: Integers, classes: int, records: int) -> Floats:
    """The training side's mix of labels for every record, with one more of each class."""
    return np.tile(np.log(np.bincount(trained_on, minlength=classes) + 1), (records, 1))


def probe_logits(known: Floats, labels: Integers, classes: int, asked: Floats) -> Floats:
    """The logits at `asked` of a logistic regression that is fitted and tuned on `known` alone."""
    from sklearn.linear_model import LogisticRegression

    centre = known.mean(0)
    spread = np.linalg.norm(known - centre, axis=1).mean() or 1.0
    known, asked = (known - centre) / spread, (asked - centre) / spread
    # One more record of each class at the centre, since a fold or all of `known` may lack a class.
    extra, folds = np.zeros((classes, known.shape[1])), np.arange(len(labels)) % _FOLDS
    folds = np.random.default_rng(0).permutation(folds)

    def fitted(rows: Any, inverse_penalty: float, at: Floats) -> Floats:
        regression = LogisticRegression(C=inverse_penalty, max_iter=1000)
        regression.fit(np.vstack([known[rows], extra]), np.append(labels[rows], range(classes)))
        return np.log(regression.predict_proba(at).clip(np.finfo(float).tiny))

    def left_out_nll(inverse_penalty: float) -> float:
        left_out = (folds == fold for fold in np.unique(folds))
        return sum(
            nll(fitted(~rows, inverse_penalty, known[rows]), labels[rows]).sum()
            for rows in left_out
        )

    return fitted(slice(None), min(_INVERSE_PENALTIES, key=left_out_nll), asked)


def attack(members: tuple[Floats, Integers], others: tuple[Floats, Integers]) -> Membership | None:
    """The membership attack, from each side's losses and their units.

    An untrained head gives every record the same loss, so the loss after training is the score.
    """
    return membership.attack(-unit_means(*members), -unit_means(*others))


def unit_scores(
    logits: Floats, labels: Integers, units: Integers, cap: float
) -> dict[str, UnitScores]:
    """Each unit's accuracy and NLL, for publication."""
    return {
        "accuracy": UnitScores(unit_means(1.0 * (logits.argmax(1) == labels), units), 1.0),
        "nll": UnitScores(unit_means(nll(logits, labels), units), cap),
    }


def _figures(logits: Floats, labels: Integers, resampled: ClusterBootstrap) -> dict[str, Estimate]:
    predicted, ones = logits.argmax(1), np.ones(len(labels))
    return {
        "accuracy": resampled.estimate(resampled.means(ones * (predicted == labels), ones)),
        "nll": resampled.estimate(resampled.means(nll(logits, labels), ones)),
        "macro_f1": resampled.estimate(_macro_f1(predicted, labels, resampled)),
    }


def _macro_f1(predicted: Integers, labels: Integers, resampled: ClusterBootstrap) -> Floats:
    """The mean of 2 hits / (true + predicted), over the classes that are either."""
    f1 = []
    for label in np.union1d(predicted, labels):
        true, said = 1.0 * (labels == label), 1.0 * (predicted == label)
        with np.errstate(invalid="ignore"):
            f1.append(resampled.means(2 * true * said, true + said))
    return np.nanmean(f1, axis=0)


_PARITIES = [each.key for each in PARITIES]


def figures_of(logits: Floats, labels: Integers, survived: Floats | None = None) -> Figures:
    """Accuracy and NLL, and adversarial accuracy on the first records if they were attacked."""
    ones = np.ones(len(labels))
    terms = {"accuracy": ones * (logits.argmax(1) == labels), "nll": nll(logits, labels)}

    def figures(mean: Mean) -> dict[str, Floats]:
        found = {name: mean(totals, ones) for name, totals in terms.items()}
        if survived is not None:
            rest = (0, len(labels) - len(survived))
            attacked = np.pad(np.ones_like(survived), rest)
            found["adversarial_accuracy"] = mean(np.pad(survived, rest), attacked)
        return found

    return figures


def compare_groups(
    groups: Groups, figures: Figures, predicted: Integers, labels: Integers
) -> tuple[dict[str, float | None], Fairness]:
    """The metrics and the fairness of one classifier."""
    found = groups.compare(ACCURACY, figures)
    metrics = fairness.headline(found, ACCURACY)
    metrics["worst_class_accuracy"] = found.groupings[CLASS].worst_value
    measured = []
    for name, grouping in found.groupings.items():
        if name == CLASS:
            continue
        judged = [number for number, each in enumerate(grouping.groups) if not each.too_small]
        if len(judged) > 1:
            rows = np.isin(groups.numbers[name], judged)
            measured.append(_differences(predicted[rows], labels[rows], groups.numbers[name][rows]))
            grouping.demographic_parity, grouping.equalized_odds = measured[-1]
    if measured:
        metrics |= dict(zip(_PARITIES, np.max(measured, axis=0).tolist(), strict=True))
    return metrics, found


def group_metric_names(has_groups: bool) -> set[str]:
    """The metrics of `compare_groups`."""
    names = fairness.metric_names(ACCURACY, has_groups=True) | {"worst_class_accuracy"}
    return names | {*_PARITIES} if has_groups else names


def _differences(predicted: Integers, labels: Integers, groups: Integers) -> tuple[float, float]:
    """How far the rate of predicting a class differs between groups, at worst over classes: among
    all records, then among those that are alike in being of that class or not.

    `equalized_odds_difference` would give a group without the class a true-positive rate of 0.
    """
    from fairlearn.metrics import MetricFrame, selection_rate

    parity, odds = [], []
    for label in np.unique(predicted):
        true, said = (labels == label).astype(int), (predicted == label).astype(int)
        given = {"y_true": true, "y_pred": said, "sensitive_features": groups}
        parity.append(MetricFrame(metrics=selection_rate, **given).difference())
        by_truth = MetricFrame(metrics=selection_rate, control_features=true, **given)
        odds.append(by_truth.difference().max())
    return float(max(parity)), float(max(odds))
