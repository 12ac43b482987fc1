import pytest
import torch
from torch import nn

from dplib.params.series import Bounds
from dplib.series.adaln import AdaLNZero, project

BOUNDS = Bounds(condition=2, gamma=0.5, beta=0.25, alpha=1.5)


def block(bounds, trained=True):
    torch.manual_seed(0)
    adaln = AdaLNZero(8, 4, bounds).double()
    if trained:
        nn.init.normal_(adaln.modulation.weight, std=3)
    return adaln, torch.randn(5, 3, 8).double(), torch.randn(5, 4).double()


@pytest.mark.parametrize("bounds", [BOUNDS, None])
def test_a_block_starts_as_the_identity(bounds):
    adaln, x, condition = block(bounds, trained=False)
    assert torch.equal(adaln(x, condition, torch.exp), x)


def test_a_block_is_the_papers_equation():
    adaln, x, condition = block(BOUNDS)
    projected = condition * (2 / condition.norm(dim=1, keepdim=True)).clamp(max=1)
    raw = (projected @ adaln.modulation.weight.T)[:, None].split(8, dim=2)
    gamma, beta, alpha = (m * (r / m).tanh() for r, m in zip(raw, (0.5, 0.25, 1.5), strict=True))
    normed = (x - x.mean(2, keepdim=True)) / (x.var(2, keepdim=True, correction=0) + 1e-5).sqrt()
    expected = x + alpha * torch.sin((1 + gamma) * normed + beta)
    torch.testing.assert_close(adaln(x, condition, torch.sin), expected)


def test_bounds_hold_for_a_huge_condition_and_the_vanilla_form_has_none():
    adaln, _, condition = block(BOUNDS)
    assert project(1e9 * condition, 2).norm(dim=1).max() == pytest.approx(2)
    largest = [each.abs().max() for each in adaln.modulations(1e9 * condition)]
    assert all(each <= limit for each, limit in zip(largest, (0.5, 0.25, 1.5), strict=True))
    assert block(None)[0].modulations(1e9 * condition)[0].abs().max() > 1e9


def test_huge_bounds_equal_vanilla():
    (vanilla, x, condition), (loose, _, _) = map(
        block, (None, Bounds(**dict.fromkeys(Bounds.model_fields, 1e8)))
    )
    torch.testing.assert_close(loose(x, condition, torch.sin), vanilla(x, condition, torch.sin))


def test_a_zero_condition_has_a_finite_gradient():
    adaln, x, condition = block(BOUNDS)
    condition = torch.zeros_like(condition, requires_grad=True)
    adaln(x, condition, torch.sin).sum().backward()
    assert condition.grad.isfinite().all()
