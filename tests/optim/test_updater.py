import pytest
import torch
from torch import nn

from dplib.optim.updater import Updater, rate_factor
from dplib.params.training import Training


def updater(**settings):
    model = nn.Linear(3, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return model, Updater(model, Training(steps=20, learning_rate=0.1, **settings))


GRADIENTS = torch.randn(20, 1, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_the_rate_warms_up_holds_and_decays():
    factors = [rate_factor(step, 100) for step in (0, 4, 50, 75, 99)]
    assert factors == pytest.approx([0.2, 1, 1, 0.5, 0.02])


def test_sgd_ends_on_the_exponentially_weighted_mean_of_its_path():
    model, sgd = updater(optimizer="sgd", momentum=0, ema=0.9)
    for step, gradient in enumerate(GRADIENTS):
        sgd.step(step, {"weight": gradient.clone()})
    sgd.finish()
    rates = torch.tensor([0.1 * rate_factor(step, 20) for step in range(20)], dtype=torch.float64)
    path = -(rates[:, None, None] * GRADIENTS).cumsum(0)
    shares = 0.9 ** torch.arange(19, -1, -1, dtype=torch.float64)[:, None, None]
    torch.testing.assert_close(model.weight, (shares * path).sum(0) / shares.sum())


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_restored_updater_goes_on_as_if_it_had_not_stopped(optimizer):
    (whole, first), (resumed, second) = (updater(optimizer=optimizer) for _ in range(2))
    for step, gradient in enumerate(GRADIENTS):
        if step == 7:
            second.restore({name: each.clone() for name, each in first.state().items()})
        for each in (first, second) if step >= 7 else (first,):
            each.step(step, {"weight": gradient.clone()})
    first.finish()
    second.finish()
    assert torch.equal(whole.weight, resumed.weight)
