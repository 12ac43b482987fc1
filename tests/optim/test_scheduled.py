from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

from dplib.optim.scheduled import ScheduledOptimizer, lr_factor
from dplib.params.training import Training
from dplib.training.weights import to_bytes


def updater(**settings):
    model = nn.Linear(3, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return model, ScheduledOptimizer(model, Training(steps=20, learning_rate=0.1, **settings))


GRADIENTS = torch.randn(20, 1, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_an_optimiser_that_the_settings_know_and_the_code_does_not_is_refused():
    training = Training().model_copy(update={"optimizer": "lion"})
    with pytest.raises(AssertionError, match="lion"):
        ScheduledOptimizer(nn.Linear(3, 1), training)


def test_the_rate_warms_up_holds_and_decays():
    factors = [lr_factor(step, 100) for step in (0, 4, 50, 75, 99)]
    assert factors == pytest.approx([0.2, 1, 1, 0.5, 0.02])


def test_sgd_ends_on_the_exponentially_weighted_mean_of_its_path():
    model, sgd = updater(optimizer="sgd", momentum=0, ema=0.9)
    for step, gradient in enumerate(GRADIENTS):
        sgd.step(step, {"weight": gradient.clone()})
    sgd.finish()
    rates = torch.tensor([0.1 * lr_factor(step, 20) for step in range(20)], dtype=torch.float64)
    path = -(rates[:, None, None] * GRADIENTS).cumsum(0)
    shares = 0.9 ** torch.arange(19, -1, -1, dtype=torch.float64)[:, None, None]
    torch.testing.assert_close(model.weight, (shares * path).sum(0) / shares.sum())


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adam_bc", "muon", "muon_bc"])
def test_a_restored_updater_goes_on_as_if_it_had_not_stopped(optimizer):
    whole, resumed = (nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))) for _ in range(2))
    first, second = (
        ScheduledOptimizer(m, Training(steps=20, optimizer=optimizer)) for m in (whole, resumed)
    )
    for step in range(20):
        if step == 7:
            second.load_state_dict(safetensors.torch.load(to_bytes(first.state_dict())))
        for each in (first, second) if step >= 7 else (first,):
            torch.manual_seed(step)
            gradients = {name: torch.randn_like(weight) for name, weight in each.weights.items()}
            each.step(step, gradients, noise_std=1 / (step + 1))
    first.finish()
    second.finish()
    torch.testing.assert_close(whole.state_dict(), resumed.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stop", [0, 7])
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("adam", torch.optim.Adam), ("sgd", partial(torch.optim.SGD, momentum=0.9))],
)
def test_a_checkpoint_of_torchs_own_optimiser_is_continued_to_the_same_bits(name, theirs, stop):
    model, ours = updater(optimizer=name, momentum=0.9, ema=0, schedule="constant")
    weight = nn.Parameter(torch.zeros_like(model.weight))
    optimizer = theirs([weight], lr=0.1)
    for step, gradient in enumerate(GRADIENTS):
        if 0 < step == stop:
            moments = {f"coordinates/0/{key}": x for key, x in optimizer.state[weight].items()}
            ours.load_state_dict(moments | {"weight/weight": weight})
        weight.grad = gradient.clone()
        optimizer.step()
        if step >= stop:
            ours.step(step, {"weight": gradient.clone()})
    assert torch.equal(model.weight, weight)


@pytest.mark.parametrize("noise", [[1.0] * 20, [0.1 * step for step in range(1, 21)]])
def test_adam_bc_follows_its_formula(noise):
    def mean(values, beta):
        shares = beta ** torch.arange(len(values) - 1, -1, -1, dtype=torch.float64)
        return torch.tensordot(shares, values, 1) / shares.sum()

    model, corrected = updater(optimizer="adam_bc", variance_floor=0.05)
    expected, floored = torch.zeros(1, 3, dtype=torch.float64), []
    for step, gradient in enumerate(GRADIENTS):
        corrected.step(step, {"weight": gradient.clone()}, noise[step])
        m, v = mean(GRADIENTS[: step + 1], 0.9), mean(GRADIENTS[: step + 1] ** 2, 0.999)
        phi = mean(torch.tensor(noise[: step + 1], dtype=torch.float64) ** 2, 0.999)
        expected -= 0.1 * lr_factor(step, 20) * m / (v - phi).maximum(0.05 * phi).sqrt()
        floored.append(v - phi < 0.05 * phi)
    assert 0 < torch.stack(floored).double().mean() < 1
    torch.testing.assert_close(model.weight, expected)


def test_adam_bc_without_noise_is_torchs_adam():
    (first, adam), (second, corrected) = (updater(optimizer=name) for name in ("adam", "adam_bc"))
    for step, gradient in enumerate(GRADIENTS * torch.tensor([1, 1e-9, 0])):
        for each in (adam, corrected):
            each.step(step, {"weight": gradient.clone()})
    torch.testing.assert_close(first.weight, second.weight)
