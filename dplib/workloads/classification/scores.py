"""A classifier's figures from its logits and the labels, overall and by group."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
from scipy.special import log_softmax, softmax

from dplib.data import Splits
from dplib.evaluation import fairness, membership
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats, Integers
from dplib.evaluation.fairness import Figures, Groups, Mean
from dplib.results.evaluation import CLASS, Evaluation, Fairness, Membership, MetricValues
from dplib.workloads.base import UnitScores
from dplib.workloads.classification import ranking
from dplib.workloads.classification.labelling import Adjustment, rarest_class
from dplib.workloads.classification.results import (
    ACCURACY,
    AUROC,
    BALANCED,
    BRIER,
    MACRO_F1,
    METRICS,
    MISSED,
    OF_EACH_BASELINE,
    OF_EACH_CLASS,
    OF_LABELS,
    PARITIES,
    PRECISION,
    RECALL,
    ClassificationScores,
    Example,
)
from dplib.workloads.common.scoring import as_both_splits, sample, unit_means, units_of
from dplib.workloads.common.text.arrays import word_weights

MEASURED = "The labels of held-out units, with the NLL in nats for each record"  # for the card

_PARITIES = [each.key for each in PARITIES]
_OF_EACH_CLASS = [each.key for each in OF_EACH_CLASS]
_NOT_FITTED = {"majority", "zero_shot"}  # baselines with no class counts to adjust for
_STRENGTHS = (1, 2)  # of logit adjustment, that the report shows beside 0 and the chosen one
_LEAST_FLAGGED = 0.1  # predictions of a class, over its records, for parity to mean anything
_SHOWN = 5  # public records in the report
_FOLDS = 5
_LEFT_OUT = 500  # records, which are enough to choose a penalty by
_INVERSE_PENALTIES = np.logspace(-1, 4, 11)  # for features of norm 1


def labels_of(table: pl.DataFrame) -> Integers:
    """Each record's class, as a position among the declared ones."""
    return table["label"].to_numpy().astype(np.int64)


def nll(logits: Floats, labels: Integers) -> Floats:
    """Each record's negative log-likelihood, in nats."""
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


class Evaluator:
    """One sample of the data and the baselines' logits on it, by which every repeat is scored."""

    def __init__(self, splits: Splits, classes: Sequence[str], settings: Any) -> None:
        self._splits, self._classes, self._seed = splits, classes, settings.seed
        self._attacked = settings.attack_records
        self.test, self._members = sample(splits, settings.records, self._attacked, self._seed)
        self.labels, self.units = labels_of(self.test), units_of(self.test)
        self.groups = Groups(splits, self.test, self.units, settings.fairness, self._seed, classes)
        trained_on = labels_of(splits["train"])
        self.baselines = {"majority": majority_logits(trained_on, len(classes), len(self.test))}

    def score(
        self,
        logits: Floats,
        logits_of: Callable[[pl.DataFrame], Floats],
        describe: Callable[[pl.DataFrame], list[str]] | None,
        survived: Floats | None = None,
        adjustment: Adjustment | None = None,
    ) -> Evaluation:
        """Score a model's `logits` on `test`: overall, by group, and by a membership attack.

        `describe` puts inputs into words, if they are public. `survived` is as in `figures_of`.
        """
        labels, classes, offsets = self.labels, self._classes, self._offsets(adjustment)
        predicted, methods = (logits + offsets.get("model", 0)).argmax(1), {"model": logits}
        methods |= self.baselines
        metrics, scores = compare(methods, self._splits, self.test, classes, self._seed, offsets)
        metrics |= self._compare_strengths(scores, logits, adjustment)
        shown = describe(self.test[:_SHOWN]) if describe else []
        scores.examples = [
            Example(input=given, label=classes[label], predicted=classes[said])
            for given, label, said in zip(shown, labels, predicted, strict=False)
        ]
        found, members = None, self._members
        if some := self._attacked:
            found = attack(
                (nll(logits_of(members), labels_of(members)), units_of(members)),
                (nll(logits, labels)[:some], self.units[:some]),
            )
        figures = figures_of(logits, predicted, labels, survived)
        by_group, groups = compare_groups(self.groups, figures, predicted, labels)
        return Evaluation(metrics | by_group, scores, found, groups)

    def _offsets(self, adjustment: Adjustment | None) -> dict[str, Floats]:
        """By method. Where the model's labels are adjusted, so are the fitted baselines'."""
        if not (adjustment and adjustment.offsets.any()):
            return {}
        offsets = {"model": adjustment.offsets}
        for name in self.baselines.keys() - _NOT_FITTED:
            known = labels_of(self._splits["public" if name == "public_only" else "train"])
            counts = np.bincount(known, minlength=len(self._classes))
            offsets[name] = adjustment.of_baseline(counts).offsets
        return offsets

    def _compare_strengths(
        self, scores: ClassificationScores, logits: Floats, adjustment: Adjustment | None
    ) -> MetricValues:
        """Add the figures at other strengths to `scores`, and give the unadjusted metrics."""
        offsets = {"0": np.zeros(len(self._classes))}
        if adjustment and (adjustment.offsets.any() or scores.rarest):
            strength = adjustment.strength
            scores.adjustment = strength if isinstance(strength, str) else f"{strength:g}"
            scores.adjusted = [*compress(self._classes, adjustment.offsets)]
            offsets |= {str(each): adjustment.at(each).offsets for each in _STRENGTHS}
            offsets[scores.adjustment] = adjustment.offsets
        resampled = ClusterBootstrap(self.units, self._seed)
        rarest = self._classes.index(scores.rarest) if scores.rarest else None
        for name, own in offsets.items():
            found = _label_figures((logits + own).argmax(1), self.labels, rarest, resampled)
            scores.strengths[name] = {key: resampled.estimate(x) for key, x in found.items()}
        return {f"unadjusted_{m.key}": scores.strengths["0"][m.key].value for m in OF_LABELS}


def score_alone(
    logits_of: Callable[[pl.DataFrame], Floats],
    table: pl.DataFrame,
    classes: Sequence[str],
    settings: Any,
    adjustment: Adjustment | None,
) -> Evaluation:
    """Score a classifier on any labelled records, beside their own majority class."""
    settings = settings.model_copy(update={"attack_records": 0})
    evaluator = Evaluator(as_both_splits(table), classes, settings)
    return evaluator.score(logits_of(evaluator.test), logits_of, None, adjustment=adjustment)


def compare(
    logits: Mapping[str, Floats],
    splits: Splits,
    scored: pl.DataFrame,
    classes: Sequence[str],
    seed: int,
    offsets: Mapping[str, Floats] | None = None,
) -> tuple[MetricValues, ClassificationScores]:
    """The metrics and the scores of each method's logits on the `scored` held-out records.

    A method's `offsets` are added to its logits for its labels, and not for its probabilities.
    """
    said = {name: (own + (offsets or {}).get(name, 0)).argmax(1) for name, own in logits.items()}
    labels, resampled = labels_of(scored), ClusterBootstrap(units_of(scored), seed)
    counts = np.bincount(labels_of(splits["train"]), minlength=len(classes))
    rarest, positive = rarest_class(counts), positive_class(counts)
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (labels, said["model"]), 1)
    scores = ClassificationScores(
        methods={},
        records=len(labels),
        classes=[*classes],
        confusion=confusion.tolist(),
        held_out=len(splits["test"]),
        public_records=len(splits.get("public", ())),
        by_class={name: {} for name in classes},
        headline=None if rarest is None else (AUROC if len(classes) == 2 else BALANCED).key,
        rarest=None if rarest is None else classes[rarest],
        positive=None if positive is None else classes[positive],
    )
    for method, own in logits.items():
        risks = softmax(own, axis=1)
        found = _figures(own, said[method], labels, resampled)
        ranked = np.array(  # (classes, metrics, resamples)
            [
                ranking.auroc_and_average_precision(risks[:, label], labels == label, resampled)
                for label in range(len(classes))
            ]
        )
        overall = ranked[positive] if len(classes) == 2 else _mean_of_known(ranked)
        found |= dict(zip(_OF_EACH_CLASS, overall, strict=True))
        scores.methods[method] = {key: resampled.estimate(each) for key, each in found.items()}
        for name, both in zip(classes, ranked, strict=True):
            estimates = map(resampled.estimate, both)
            scores.by_class[name][method] = dict(zip(_OF_EACH_CLASS, estimates, strict=True))
        if method != "majority" and np.isfinite(risks).all():
            _add_curves(scores, method, risks, labels, positive)
    return _metrics(scores), scores


def positive_class(counts: Floats | Integers) -> int | None:
    """The class of interest: a rare one, or else the second of two."""
    rarest = rarest_class(counts)
    return 1 if rarest is None and len(counts) == 2 else rarest


def _add_curves(
    scores: ClassificationScores, method: str, risks: Floats, labels: Integers, positive: int | None
) -> None:
    if positive is None:
        scores.calibration[method] = ranking.calibration(risks.max(1), risks.argmax(1) == labels)
        return
    outcomes = (risks[:, positive], labels == positive)
    scores.calibration[method] = ranking.calibration(*outcomes)
    scores.precision_recall[method] = ranking.precision_recall(*outcomes)


def _metrics(scores: ClassificationScores) -> MetricValues:
    """The figures of metrics.json that follow from the scores."""
    metrics = {key: figure.value for key, figure in scores.methods["model"].items()}
    metrics["public_only_accuracy"] = None
    for name, figures in scores.methods.items():
        if name != "model":
            metrics |= {f"{name}_{each.key}": figures[each.key].value for each in OF_EACH_BASELINE}
    for key in _OF_EACH_CLASS:
        by_class = scores.by_class.items()
        metrics |= {f"{key}/{name}": methods["model"][key].value for name, methods in by_class}
    for name in scores.classes:
        hits, records, _ = scores.tally(name)
        metrics[f"{RECALL.key}/{name}"] = hits / records if records else None
    missed = (scores.never_predicted, scores.never_right)
    return metrics | {each.key: len(names) for each, names in zip(MISSED, missed, strict=True)}


def metric_names(dataset: Any, *baselines: str) -> set[str]:
    """The metrics of `Evaluator.score` that have a value, given these further baselines."""
    names = {each.key for each in (*METRICS.main, BALANCED, BRIER, *OF_EACH_CLASS, *MISSED)}
    names |= {f"unadjusted_{each.key}" for each in OF_LABELS}
    names |= {"worst_class_accuracy"} | fairness.metric_names(ACCURACY, has_groups=True)
    names |= {f"{key}/{name}" for key in (*_OF_EACH_CLASS, RECALL.key) for name in dataset.classes}
    for name in ("majority", *["public_only"] * dataset.has_public, *baselines):
        names |= {f"{name}_{each.key}" for each in OF_EACH_BASELINE}
    return names | {*_PARITIES} if dataset.groups else names


def majority_logits(trained_on: Integers, classes: int, records: int) -> Floats:
    """The training split's mix of labels for every record, with one more of each class."""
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

    def fitted(regression: Any, rows: Any, at: Floats) -> Floats:
        regression.fit(np.vstack([known[rows], extra]), np.append(labels[rows], range(classes)))
        return np.log(regression.predict_proba(at).clip(np.finfo(float).tiny))

    # Each fit goes on from the last, with less of a penalty, until the left-out loss rises.
    left_out = [folds == fold for fold in np.unique(folds)[: -(-_LEFT_OUT * _FOLDS // len(folds))]]
    regressions = [LogisticRegression(max_iter=1000, warm_start=True) for _ in left_out]
    best, least = _INVERSE_PENALTIES[0], np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        loss = sum(
            nll(fitted(each.set_params(C=inverse_penalty), ~rows, known[rows]), labels[rows]).sum()
            for each, rows in zip(regressions, left_out, strict=True)
        )
        if loss < least:
            best, least = inverse_penalty, loss
        elif inverse_penalty > 10 * best:
            break
    return fitted(LogisticRegression(C=best, max_iter=1000), slice(None), asked)


def word_logits(known: pl.DataFrame, asked: pl.DataFrame, classes: int) -> Floats:
    """The logits at `asked` of a logistic regression on the words of the `known` texts."""
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    x, new = word_weights(known, asked)
    # One more record of each class, with no words, since the records may lack a class.
    x = sparse.vstack([x, sparse.csr_matrix((classes, x.shape[1]))])
    labels = np.append(labels_of(known), range(classes))
    return LogisticRegression(C=10, max_iter=200).fit(x, labels).predict_log_proba(new)


def attack(members: tuple[Floats, Integers], others: tuple[Floats, Integers]) -> Membership | None:
    """The membership attack, from the losses and the units of the records of each split.

    An untrained head gives every record the same loss, so the loss after training is the score.
    """
    return membership.attack(-unit_means(*members), -unit_means(*others))


def unit_scores(
    logits: Floats, labels: Integers, units: Integers, cap: float, offsets: Floats
) -> dict[str, UnitScores]:
    """Each unit's accuracy and NLL, for publication. The labels are those that `offsets` give."""
    is_right = (logits + offsets).argmax(1) == labels
    return {
        "accuracy": UnitScores(unit_means(1.0 * is_right, units), 1.0),
        "nll": UnitScores(unit_means(nll(logits, labels), units), cap),
    }


def service_losses(logits: Floats, labels: Integers, units: Integers) -> Floats:
    """Half of each unit's Brier score. It is bounded, so no clipping favours a bolder model."""
    return unit_means(np.nan_to_num(_squared_errors(logits, labels) / 2, nan=1.0), units)


def _squared_errors(logits: Floats, labels: Integers) -> Floats:
    """Each record's squared distance between the probabilities and the one-hot label."""
    errors = softmax(logits, axis=1)
    errors[np.arange(len(labels)), labels] -= 1
    return np.square(errors).sum(1)


def _label_figures(
    predicted: Integers, labels: Integers, rarest: int | None, resampled: ClusterBootstrap
) -> dict[str, Floats]:
    """What depends on the labels alone, with the recall and the precision of a rare class."""
    is_right = 1.0 * (predicted == labels)
    found = {ACCURACY.key: resampled.means(is_right, np.ones(len(labels)))}
    found[BALANCED.key] = _balanced_accuracy(predicted, labels, resampled)
    if rarest is not None:
        for metric, among in ((RECALL, labels == rarest), (PRECISION, predicted == rarest)):
            with np.errstate(invalid="ignore"):
                found[metric.key] = resampled.means(is_right * among, 1.0 * among)
    return found


def _figures(
    logits: Floats, predicted: Integers, labels: Integers, resampled: ClusterBootstrap
) -> dict[str, Floats]:
    found = figures_of(logits, predicted, labels)(resampled.means)
    found[MACRO_F1.key] = _macro_f1(predicted, labels, resampled)
    found[BALANCED.key] = _balanced_accuracy(predicted, labels, resampled)
    # Of two classes, the usual Brier score counts the error of only one.
    errors = _squared_errors(logits, labels) / (2 if logits.shape[1] == 2 else 1)
    return found | {BRIER.key: resampled.means(errors, np.ones(len(labels)))}


def _balanced_accuracy(
    predicted: Integers, labels: Integers, resampled: ClusterBootstrap
) -> Floats:
    """The mean recall, over the classes that have a record."""
    recalls = []
    for label in np.unique(labels):
        true = 1.0 * (labels == label)
        with np.errstate(invalid="ignore"):
            recalls.append(resampled.means(true * (predicted == label), true))
    return _mean_of_known(np.array(recalls))


def _mean_of_known(by_class: Floats) -> Floats:
    """The mean over the first axis, without the classes that a resample lacks."""
    with np.errstate(invalid="ignore"):
        return np.nansum(by_class, axis=0) / np.isfinite(by_class).sum(0)


def _macro_f1(predicted: Integers, labels: Integers, resampled: ClusterBootstrap) -> Floats:
    """The mean of 2 hits / (true + predicted), over the classes that are either."""
    f1 = []
    for label in np.union1d(predicted, labels):
        true, said = 1.0 * (labels == label), 1.0 * (predicted == label)
        with np.errstate(invalid="ignore"):
            f1.append(resampled.means(2 * true * said, true + said))
    return np.nanmean(f1, axis=0)


def figures_of(
    logits: Floats, predicted: Integers, labels: Integers, survived: Floats | None = None
) -> Figures:
    """Accuracy and NLL, and adversarial accuracy on the first records if they were attacked."""
    ones = np.ones(len(labels))
    terms = {"accuracy": ones * (predicted == labels), "nll": nll(logits, labels)}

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
    # Where next to nobody is flagged, all groups are flagged alike, and that is not fairness.
    said, times = np.unique(predicted, return_counts=True)
    flags_some = np.sum(times > _LEAST_FLAGGED * (labels == said[:, None]).sum(1)) > 1
    measured = []
    for name, grouping in found.groupings.items():
        if name == CLASS:
            continue
        judged = [number for number, each in enumerate(grouping.groups) if not each.too_small]
        if len(judged) > 1 and not flags_some:
            grouping.is_one_label = True
            metrics |= dict.fromkeys(_PARITIES)
        elif len(judged) > 1:
            rows = np.isin(groups.numbers[name], judged)
            measured.append(_differences(predicted[rows], labels[rows], groups.numbers[name][rows]))
            grouping.demographic_parity, grouping.equalized_odds = measured[-1]
    if measured:
        metrics |= dict(zip(_PARITIES, np.max(measured, axis=0).tolist(), strict=True))
    return metrics, found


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
