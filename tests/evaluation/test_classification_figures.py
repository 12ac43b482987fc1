import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn import metrics as sklearn

from dplib.workloads.classification import scores as classification


def test_the_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=200)  # the fourth class is never true, and never predicted
    logits = random.normal(size=(200, 4)) + 1.5 * np.eye(4)[labels] - [0, 0, 0, 9]
    given = {"model": logits, "majority": classification.majority_logits(np.array([2]), 4, 200)}
    test = pl.DataFrame({"unit": np.arange(200) // 2, "label": labels})
    metrics, scores = classification.compare(given, {"test": test}, test, "abcd", seed=0)
    predicted, every = logits.argmax(1), range(4)
    assert metrics == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(labels, predicted),
            "nll": sklearn.log_loss(labels, softmax(logits, 1), labels=every),
            "macro_f1": sklearn.f1_score(labels, predicted, average="macro"),
            "majority_accuracy": np.mean(labels == 2),
            "public_only_accuracy": None,
        }
    )
    assert scores.confusion == sklearn.confusion_matrix(labels, predicted, labels=every).tolist()
    assert all(each.low < each.value < each.high for each in scores.methods["model"].values())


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
