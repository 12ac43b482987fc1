"""A classifier's fairness: its figures by group, and whether it predicts alike for all groups."""

import numpy as np

from dplib.evaluation import fairness
from dplib.evaluation.bootstrap import Floats, Integers
from dplib.evaluation.fairness import Figures, Groups, Mean
from dplib.results.evaluation import CLASS, Fairness
from dplib.workloads.classification.results import ACCURACY, PARITIES
from dplib.workloads.classification.scores import nll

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


def compare(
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


def metric_names(has_groups: bool) -> set[str]:
    """The metrics of `compare`."""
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
