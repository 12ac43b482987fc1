from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dplib.evaluation.pgd import AttackLoss, Ball, headline, pgd_attack
from dplib.workloads.classification import array_evaluation
from dplib.workloads.classification.config import ArrayAttackSettings
from dplib.workloads.classification.results import ACCURACY

PIXELS = (torch.tensor(0.0), torch.tensor(1.0))
DUAL = {"linf": 1, "l2": 2}


def attack(model, x, labels, box=None, **settings):
    correct = model(x).argmax(1) == labels
    units, settings = np.arange(len(x)), ArrayAttackSettings(**settings)
    return array_evaluation.attack(model, x, labels, correct, units, box, settings, seed=0)


def linear(weights):
    def measure(x, rows):
        return AttackLoss(x @ weights, x @ weights)

    return measure


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("steps", [1, 3, 20])
def test_pgd_gains_the_radius_times_the_dual_norm_of_what_may_move(norm, steps):
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(5, 6, generator=generator), torch.randn(6, generator=generator)
    low = torch.tensor([99.0, 99, -99, -99, -99, -99])  # the first two are above `high`
    ball = Ball.around(x, norm, 0.3, (low, torch.tensor(50.0)))
    worst = pgd_attack(linear(weights), ball, steps, 2, generator)
    torch.testing.assert_close(worst, x @ weights + 0.3 * weights[2:].norm(p=DUAL[norm]))


@pytest.mark.parametrize("norm", DUAL)
def test_every_input_tried_is_inside_the_ball_and_the_box_and_restarts_leave_a_flat_spot(norm):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(8, 2, 5, generator=generator).round(decimals=1)

    def measure(changed, rows):
        change = (changed - x[rows]).flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)
        assert change.max() <= 0.4 + 1e-6
        assert 0 <= changed.min() <= changed.max() <= 1
        return AttackLoss(
            *[(changed - x[rows]).square().sum((1, 2))] * 2
        )  # flat at the clean input

    ball = Ball.around(x, norm, 0.4, PIXELS)
    once, thrice = (pgd_attack(measure, ball, 8, restarts, generator) for restarts in (1, 3))
    assert not once.any()
    assert thrice.all()


def test_the_curves_of_a_linear_classifier_are_those_of_its_margins_however_sure_it_is():
    torch.manual_seed(0)
    model, x = nn.Linear(8, 2).requires_grad_(False), torch.randn(300, 8)
    model.weight *= 1000  # the gradient of the cross-entropy is zero in float32
    labels = model(x + 0.3 * torch.randn_like(x)).argmax(1)
    margins = (model(x) @ torch.tensor([-1.0, 1])) * (2 * labels - 1)
    found, survived = attack(model, x, labels, radius=0.05, l2_radius=2, restarts=2)
    slope = model.weight[1] - model.weight[0]
    assert len(found.curves) == 4
    for curve in found.curves:
        for point in curve.points:
            exact = margins > point.radius * slope.norm(p=DUAL[curve.norm])
            assert point.value == pytest.approx(exact.double().mean().item())
    assert survived.tolist() == (margins > 0.05 * slope.norm(p=1)).tolist()


def test_pgd_is_as_strong_as_arts_on_a_small_cnn():
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    digits = load_digits()
    x, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for rows in torch.randint(200, len(x), (100, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimizer.step()
    x, labels = x[:200], labels[:200]

    ours = headline(attack(model, x, labels, PIXELS, radius=0.08, l2_radius=0.4)[0], ACCURACY)
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), (1, 8, 8), 10, clip_values=(0, 1))
    peer = partial(ProjectedGradientDescent, wrapped, max_iter=20, batch_size=200, verbose=False)
    for name, norm, radius in (("", np.inf, 0.08), ("_l2", 2, 0.4)):
        changed = peer(norm=norm, eps=radius, eps_step=radius / 4).generate(
            x.numpy(), labels.numpy()
        )
        theirs = (wrapped.predict(changed).argmax(1) == labels.numpy()).mean()
        assert theirs - 0.15 < ours[f"adversarial_accuracy{name}"] <= theirs
        assert 0.1 < theirs < ours["clean_accuracy"] - 0.1


@pytest.mark.parametrize("hide", [torch.Tensor.detach, torch.round])
def test_a_model_without_a_gradient_is_not_called_robust(hide):
    layer, x = nn.Linear(4, 2), torch.randn(9, 4)
    found, survived = attack(lambda x: layer(hide(x)), x, torch.arange(9) % 2)
    assert "with respect to its input" in found.reason
    assert ([*headline(found, ACCURACY)], survived) == (["clean_accuracy"], None)
