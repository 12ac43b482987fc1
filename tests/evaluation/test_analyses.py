import copy

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn

from dplib.evaluation import diagnostics, membership
from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer


def test_the_interval_is_as_wide_as_the_units_and_not_the_rows_make_it():
    by_unit = np.random.default_rng(0).normal(size=200)
    resamples = ClusterBootstrap(np.arange(200).repeat(50), seed=0)
    estimate = resamples.estimate(resamples.means(by_unit.repeat(50), np.ones(10_000)))
    assert estimate.value == pytest.approx(by_unit.mean())
    width = 2 * 1.96 * by_unit.std() / 200**0.5
    assert estimate.high - estimate.low == pytest.approx(width, rel=0.1)


def test_clipping_figures_match_a_case_worked_on_paper():
    history = {
        "step": np.array([0, 0, 1, 1]),
        "loss": np.array([1.0, 2.0, 3.0, np.nan]),
        "norm/conditioning": np.array([0.3, 3.0, 0.0, np.nan]),
        "norm/other": np.array([0.4, 4.0, 2.0, np.nan]),
    }
    figures = diagnostics.summarize(history, clip_norm=1.0)
    expected = {"loss": 2, "non_finite_rate": 0.25, "clip_rate": 2 / 3, "clip_severity": 1.3 / 3}
    expected |= {"total_norm_p50": 2, "total_norm_max": 5, "conditioning_norm_max": 3}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert [point["clip_rate"] for point in diagnostics.curves(history, 1.0)] == [0.5, 1.0]


def test_the_curve_is_scikit_learns_also_where_scores_tie():
    scores, is_member = np.random.default_rng(0).integers(20, size=90) / 7, np.arange(90) < 30
    found = membership.attack(scores[is_member], scores[~is_member])
    false, true, _ = roc_curve(is_member, scores, drop_intermediate=False)
    assert dict(found.roc) == {"false": false.tolist(), "true": true.tolist()}
    assert found.auc.value == pytest.approx(roc_auc_score(is_member, scores), abs=1e-12)


def test_the_attack_on_shifted_normals_has_the_closed_form():
    draw = np.random.default_rng(0)
    found = membership.attack(draw.normal(1, size=5000), draw.normal(size=5000))
    assert found.auc.value == pytest.approx(norm.cdf(2**-0.5), abs=0.015)
    rate = found.true_positive_rate
    assert rate.low < norm.sf(norm.isf(0.01) - 1) < rate.high


@pytest.mark.parametrize(
    ("privacy", "least", "most"), [(None, 0.9, 1), (Privacy(epsilon=0.5, delta=1e-5), 0, 0.06)]
)
def test_the_attack_finds_a_model_that_memorises_and_not_a_private_one(privacy, least, most):
    torch.manual_seed(0)
    x, y, model = torch.randn(400, 600), torch.randn(400).sign(), nn.Linear(600, 1, bias=False)
    nn.init.zeros_(model.weight)
    untrained = copy.deepcopy(model)
    members, others = (
        Objective(
            model,
            lambda model, batch: (model(batch["x"])[:, 0] - batch["y"]).square(),
            TensorRecords({"x": x[half], "y": y[half]}, None),
        )
        for half in (slice(200), slice(200, None))
    )
    training = Training(steps=100, batch_size=200, learning_rate=0.003)
    plan = plan_training(privacy, training, 200)
    Trainer(members, plan, Runtime(device="cpu"), SecretStream(b"test")).run()
    scores = (membership.unit_scores(o, untrained, torch.device("cpu")) for o in (members, others))
    assert least <= membership.attack(*scores).true_positive_rate.value <= most
