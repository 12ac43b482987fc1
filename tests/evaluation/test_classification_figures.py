import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn

from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.workloads.classification import ranking
from dplib.workloads.classification import scores as classification

RANKING = {"auroc": sklearn.roc_auc_score, "average_precision": sklearn.average_precision_score}


def test_the_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=200)  # the fourth class is never true, and never predicted
    logits = random.normal(size=(200, 4)) + 1.5 * np.eye(4)[labels] - [0, 0, 0, 9]
    given = {"model": logits, "majority": classification.majority_logits(np.array([2]), 4, 200)}
    test = pl.DataFrame({"unit": np.arange(200) // 2, "label": labels})
    splits = {"train": test, "test": test}
    metrics, scores = classification.compare(given, splits, test, "abcd", seed=0)
    predicted, every, risks = logits.argmax(1), range(4), softmax(logits, 1)
    expected = {
        "accuracy": sklearn.accuracy_score(labels, predicted),
        "nll": sklearn.log_loss(labels, risks, labels=every),
        "macro_f1": sklearn.f1_score(labels, predicted, average="macro"),
        "balanced_accuracy": sklearn.balanced_accuracy_score(labels, predicted),
        "brier": sklearn.brier_score_loss(labels, risks, labels=every),
        "majority_accuracy": np.mean(labels == 2),
        "majority_balanced_accuracy": 1 / 3,
        "majority_auroc": 0.5,
        "public_only_accuracy": None,
    }
    for key, score in RANKING.items():
        by_class = [score(labels == label, risks[:, label]) for label in range(3)]
        expected[key] = np.mean(by_class)
        expected |= {f"{key}/{name}": x for name, x in zip("abcd", [*by_class, None], strict=True)}
    recalls = sklearn.recall_score(labels, predicted, average=None)
    expected |= {f"recall/{name}": x for name, x in zip("abcd", [*recalls, None], strict=True)}
    expected |= {"classes_never_predicted": 0, "classes_never_right": 0}
    assert metrics == pytest.approx(expected)
    assert scores.confusion == sklearn.confusion_matrix(labels, predicted, labels=every).tolist()
    assert all(each.low < each.value < each.high for each in scores.methods["model"].values())


@pytest.mark.parametrize(("share", "positive"), [(0.05, 1), (0.95, 0), (0.6, 1)])
def test_of_two_classes_the_figures_are_those_of_the_rare_one_or_else_the_second(share, positive):
    random = np.random.default_rng(0)
    labels = (random.random(400) < share).astype(int)
    logits = random.normal(size=(400, 2)) + np.eye(2)[labels]
    test = pl.DataFrame({"unit": np.arange(400), "label": labels})
    splits, risks = {"train": test, "test": test}, softmax(logits, 1)[:, positive]
    metrics, scores = classification.compare({"model": logits}, splits, test, "ab", seed=0)
    for key, score in (RANKING | {"brier": sklearn.brier_score_loss}).items():
        assert metrics[key] == pytest.approx(score(labels == positive, risks))
    for point in scores.precision_recall["model"][::10]:
        flags = (labels == positive, risks >= point.threshold)
        assert point.precision == pytest.approx(sklearn.precision_score(*flags))
        assert point.recall == pytest.approx(sklearn.recall_score(*flags))


def test_each_resample_of_the_units_is_ranked_as_scikit_learn_ranks_it_with_ties():
    random = np.random.default_rng(0)
    risks = random.random(300).round(1)
    happened, resampled = random.random(300) < risks, ClusterBootstrap(np.arange(300) // 3, 0)
    found = ranking.auroc_and_average_precision(risks, happened, resampled)
    for figures, score in zip(found, RANKING.values(), strict=True):
        for resample in (0, 1, 500, 1000):
            weights = resampled.weights[resample].repeat(3)
            assert figures[resample] == pytest.approx(score(happened, risks, sample_weight=weights))
    diverged = ranking.auroc_and_average_precision(risks * np.nan, happened, resampled)
    assert np.isnan(diverged).all()


def test_calibration_tells_true_risks_from_halved_ones():
    random = np.random.default_rng(0)
    risks = random.beta(0.5, 20, 200_000)
    happened = random.random(len(risks)) < risks
    for factor in (1, 2):
        bins = ranking.calibration(risks / factor, happened)
        assert sum(each.records for each in bins) == len(risks)
        ratios = [each.observed / each.predicted for each in bins]
        assert ratios == pytest.approx([factor] * 10, rel=0.15)


def test_the_probe_is_sure_of_a_clear_rule_and_not_of_noise():
    random = np.random.default_rng(0)
    known, asked = 50 + random.normal(size=(2, 300, 100))

    def nll(of_known, of_asked):
        logits = classification.probe_logits(known, of_known.astype(int), 2, asked)
        return classification.nll(logits, of_asked.astype(int)).mean()

    assert nll(known[:, 0] > 50, asked[:, 0] > 50) < 0.4
    assert nll(*random.integers(2, size=(2, 300))) < np.log(2) + 0.03


def test_the_probe_copes_with_one_record_and_classes_that_it_never_saw():
    logits = classification.probe_logits(np.ones((1, 4)), np.array([1]), 3, np.zeros((2, 4)))
    assert np.isfinite(logits).all()
    assert logits.argmax(1).tolist() == [1, 1]


def test_the_attack_finds_members_by_their_lower_loss():
    low, high, units = np.full(6, 0.1), np.full(6, 0.9), np.arange(6) // 2
    assert classification.attack((low, units), (high, units)).auc.value == 1
