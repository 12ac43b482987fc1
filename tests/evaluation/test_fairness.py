import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from fairlearn import metrics as fairlearn
from pydantic_core import to_json
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from dplib.evaluation.fairness import (
    GradientMeter,
    Groups,
    add_gradients,
    add_ratios,
    group_names,
    sample_groups,
)
from dplib.params.experiments import GroupSettings
from dplib.params.training import Federated
from dplib.training.objective import Objective
from dplib.workloads.classification import array_evaluation, scores
from dplib.workloads.classification import array_evaluation as arrays
from dplib.workloads.classification.config import ArrayEvaluation
from dplib.workloads.classification.results import ACCURACY

CPU = torch.device("cpu")


def split(name, count):
    """Three classes, whose feature is fainter in one group. A third group is tiny."""
    random = np.random.default_rng(count)
    labels = random.integers(3, size=count)
    groups = random.choice(["clear", "faint", "tiny"], count, p=[0.68, 0.3, 0.02])
    x = np.eye(3)[labels] * np.where(groups == "clear", 3, 1)[:, None]
    x += random.normal(size=(count, 3))
    ids = [f"{name}-{number}" for number in range(count)]
    columns = {"unit": ids, "label": labels, "group:feature": groups, "group:alias": ids}
    return pl.DataFrame(columns | {"x": x.astype(np.float32)})


SPLITS = {
    "train": split("secret-a", 600),
    "test": split("secret-b", 400),
    "public": split("open", 50),
}


def inputs(table):
    return torch.tensor(table["x"].to_numpy())


def identity():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    return model


@pytest.fixture(scope="module")
def evaluated():
    settings = ArrayEvaluation(robustness={"records": 400, "radius": 0.1, "steps": 2})
    logistic = partial(arrays.logistic, inputs=inputs, classes=3, cache=None)
    [found] = arrays.evaluate(
        [identity()], inputs, None, SPLITS, "abc", settings, CPU, False, logistic
    )
    return found


def test_group_figures_are_fairlearns(evaluated):
    test, train = SPLITS["test"], SPLITS["train"]
    logits, labels = inputs(test), test["label"].to_numpy()
    nll = F.cross_entropy(logits, torch.tensor(labels), reduction="none").numpy()
    attacked = logits + 0.1 * (1 - 2 * torch.eye(3)[labels.copy()])
    for grouping, column in (("class", "label"), ("group:feature", "group:feature")):
        frame = partial(
            fairlearn.MetricFrame, y_true=labels, sensitive_features=test[column].to_list()
        )
        expected = {
            "accuracy": frame(metrics=accuracy_score, y_pred=logits.argmax(1).numpy()),
            "adversarial_accuracy": frame(
                metrics=accuracy_score, y_pred=attacked.argmax(1).numpy()
            ),
            "nll": frame(metrics=lambda _, losses: losses.mean(), y_pred=nll),
        }
        groups = evaluated.fairness.groupings[grouping].groups
        for name, frame in expected.items():
            values = [group.figures[name].value for group in groups]
            assert values == pytest.approx(frame.by_group.tolist(), abs=1e-5)
        counts = train[column].value_counts().sort(column)["count"]
        assert [group.share for group in groups] == pytest.approx((counts / 600).to_list())


def test_a_tiny_group_has_no_say_in_the_worst_group_or_the_parities(evaluated):
    found = evaluated.fairness.groupings["group:feature"]
    clear, faint, _ = (group.figures["accuracy"].value for group in found.groups)
    assert [group.too_small for group in found.groups] == [False, False, True]
    assert found.worst == "faint"
    assert (
        evaluated.metrics["worst_group_accuracy"]
        == faint
        < evaluated.metrics["worst_class_accuracy"]
    )
    assert evaluated.metrics["group_gap"] == clear - faint

    test = SPLITS["test"].filter(pl.col("group:feature") != "tiny")
    said, true = inputs(test).argmax(1).numpy(), test["label"].to_numpy()
    for name in ("demographic_parity", "equalized_odds"):
        difference = getattr(fairlearn, f"{name}_difference")
        among = {"sensitive_features": test["group:feature"].to_list()}
        expected = max(difference(true == k, said == k, **among) for k in range(3))
        assert evaluated.metrics[name] == pytest.approx(expected)


def test_a_group_of_a_few_units_has_no_figures_since_they_would_be_somebodys_own():
    table = pl.DataFrame({"unit": range(9), "label": [0] * 5 + [1] * 4})
    splits, labels = {"train": table, "test": table}, table["label"].to_numpy()
    groups = Groups(splits, table, table["unit"].to_numpy(), GroupSettings(), 0, "ab")
    found = groups.compare(ACCURACY, scores.figures_of(np.eye(2)[labels], labels, labels))
    assert [bool(each.figures) for each in found.groupings["class"].groups] == [
        True,
        False,
    ]
    assert [*sample_groups(table, found, units=9, seed=0)] == [("class", 0)]


def test_no_id_is_listed_and_the_metrics_are_those_announced(evaluated):
    assert b"secret" not in to_json(evaluated)
    assert evaluated.scores.examples == []
    [pooled] = evaluated.fairness.groupings["group:alias"].groups
    assert (pooled.name, pooled.records) == ("(other)", 400)
    dataset = SimpleNamespace(has_public=True, groups=("feature", "alias"), classes="abc")
    assert arrays.metric_names(dataset, ArrayEvaluation()) == {*evaluated.metrics}
    assert None not in evaluated.metrics.values()


def test_only_the_commonest_values_of_several_units_are_named():
    values = [f"v{n:02}" for n in range(40) for _ in range(5 + n)] + [""]
    table = pl.DataFrame({"unit": range(len(values)), "group:g": values})
    names = group_names({"train": table, "test": table[:0]}, "group:g")
    assert names == [*(f"v{n}" for n in range(10, 40)), "(other)", "(unknown)"]
    one_author = pl.DataFrame({"unit": [0] * 50, "group:g": "hers"})
    assert group_names({"train": one_author, "test": one_author}, "group:g") == ["(other)"]


def test_an_interval_does_not_narrow_when_each_unit_repeats_itself():
    def accuracy(copies):
        table = pl.DataFrame({"unit": np.arange(200).repeat(copies), "label": 0})
        units, splits = table["unit"].to_numpy(), {"train": table, "test": table}
        logits, labels = np.eye(2)[units % 2], np.zeros_like(units)
        groups = Groups(splits, table, units, GroupSettings(), 0, "ab")
        found = groups.compare(ACCURACY, scores.figures_of(logits, units % 2, labels))
        first, absent = found.groupings["class"].groups
        assert (absent.too_small, absent.figures) == (True, {})
        return first.figures["accuracy"]

    once = accuracy(1)
    assert once == accuracy(10)
    assert once.high - once.low == pytest.approx(2 * 1.96 * 0.5 / math.sqrt(200), rel=0.15)


def test_a_perfect_classifier_has_equal_odds_where_a_group_lacks_a_class():
    labels = np.arange(80) % 2
    table = pl.DataFrame({"unit": range(80), "label": labels, "group:g": labels.astype(str)})
    groups = Groups({"train": table, "test": table}, table, np.arange(80), GroupSettings(), 0, "ab")
    metrics, _ = scores.compare_groups(
        groups, scores.figures_of(np.eye(2)[labels], labels, labels), labels, labels
    )
    assert (metrics["demographic_parity"], metrics["equalized_odds"]) == (1, 0)


@pytest.mark.parametrize("flagged", [0, 1])
def test_parity_has_no_figure_where_next_to_nobody_is_flagged(flagged):
    labels, predicted = np.arange(80) // 2 % 2, 1 * (np.arange(80) < flagged)
    table = pl.DataFrame({"unit": range(80), "label": labels, "group:g": ["x", "y"] * 40})
    groups = Groups({"train": table, "test": table}, table, np.arange(80), GroupSettings(), 0, "ab")
    figures = scores.figures_of(np.eye(2)[predicted], predicted, labels)
    metrics, found = scores.compare_groups(groups, figures, predicted, labels)
    assert (metrics["demographic_parity"], metrics["equalized_odds"]) == (None, None)
    assert found.groupings["group:g"].is_one_label


def test_the_baseline_is_scikit_learns_and_its_least_sure_tenth_is_the_tail(evaluated):
    train, test = SPLITS["train"], SPLITS["test"]
    peer = make_pipeline(StandardScaler(), LogisticRegression())
    peer.fit(train["x"].to_numpy(), train["label"].to_numpy())
    x, labels = test["x"].to_numpy(), test["label"].to_numpy()
    assert evaluated.metrics["logistic_accuracy"] == pytest.approx(peer.score(x, labels))
    ranked = test.with_columns(sure=peer.predict_proba(x)[range(400), labels])
    tail = ranked.filter(
        pl.col("sure").rank().over("label") <= (pl.len().over("label") / 10).round()
    )
    found = evaluated.fairness.long_tail
    assert (found["lowest_tenth"].records, found["rest"].records) == (
        len(tail),
        400 - len(tail),
    )
    right = accuracy_score(tail["label"], inputs(tail).argmax(1))
    assert found["lowest_tenth"].figures["accuracy"].value == pytest.approx(right)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_baseline_is_fitted_once_for_the_same_data(classes, tmp_path, monkeypatch):
    x = SPLITS["train"]["x"].to_numpy()
    labels = (x[:, 0] > 1).astype(np.int64)
    weights = array_evaluation.fit(x, labels, classes, tmp_path)
    assert weights.shape == (4, classes)
    assert (array_evaluation.logits(weights, x).argmax(1) == labels).mean() > 0.97
    monkeypatch.setattr(array_evaluation, "_fit", lambda *_: np.zeros(1))
    assert (array_evaluation.fit(x, labels, classes, tmp_path) == weights).all()
    assert not array_evaluation.fit(x, 1 - labels, classes, tmp_path).any()


def objective(model, table):
    batch = {"x": inputs(table), "label": torch.tensor(table["label"].to_numpy())}
    records = SimpleNamespace(
        unit_ids=np.arange(len(table)),
        rows=lambda chosen, draws: (batch, torch.tensor(chosen)),
        example_batch=lambda: {
            "x": torch.linspace(-1, 1, 12).view(4, 3),
            "label": torch.arange(4) % 3,
        },
    )

    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["label"], reduction="none")

    return Objective(model, loss, records)


@pytest.mark.parametrize(
    ("federated", "scale", "clip_norm"),
    [
        (None, 1, 0.7),
        (None, 1, math.inf),
        (Federated(local_learning_rate=0.3), 0.3, 0.2),
        (Federated(local_learning_rate=1e-4, local_steps=2), 2e-4, 1e-4),
    ],
)
def test_gradient_figures_follow_the_closed_form(evaluated, federated, scale, clip_norm):
    fairness = evaluated.fairness.model_copy(deep=True)
    samples = sample_groups(SPLITS["train"], fairness, units=20, seed=0)
    meter = GradientMeter("flat", federated, CPU, 64)
    measured = meter.measure(partial(objective, identity()), samples, clip_norm)
    add_gradients(fairness, {}, measured)
    add_ratios(fairness, {"faint": 1.0}, noise_std=0.25)

    faint, table = fairness.groupings["group:feature"].groups[1], samples["group:feature", 1]
    assert table["group:feature"].to_list() == ["faint"] * 20
    x = inputs(table)
    norms = (
        scale * x.norm(dim=1) * (x.softmax(1) - torch.eye(3)[table["label"].to_list()]).norm(dim=1)
    )
    factor = (clip_norm / norms).clamp(max=1).mean().item()
    expected = {"units": 20, "median_norm": np.median(norms), "clip_factor": factor}
    assert dict(faint.trained_gradients) == pytest.approx(expected, rel=2e-3)
    assert faint.feature_to_noise_ratio == 4
    assert faint.effective_ratio == pytest.approx(faint.share * factor * 4, rel=2e-3)
