import math

import pytest
import torch
from torch import nn

import dplib
from dplib.workloads.common.series.config import QUANTITIES, Bounds, CalibratedBounds
from dplib.workloads.common.series.layers import OPERATORS, AdaLNZero, FinalAdaLN, project
from dplib.workloads.diffusion.model import activity, calibrate, magnitudes

LIMITS = {"condition": 2, "gamma": 0.5, "beta": 0.25, "alpha": 1.5}
BOUNDS = Bounds(**LIMITS)
every_operator = pytest.mark.parametrize("operator", OPERATORS)


def block(bounds, trained=True):
    torch.manual_seed(0)
    adaln = AdaLNZero(8, 4, bounds).double()
    if trained:
        nn.init.normal_(adaln.modulation.weight, std=3)
    return adaln, torch.randn(5, 3, 8).double(), 2 * torch.randn(5, 4).double()


def by_hand(operator, x, m):
    """An operator's value and slope at one number."""
    a, e = abs(x), 0.1 * m
    if operator == "tanh":
        return m * math.tanh(x / m), 1 / math.cosh(x / m) ** 2
    if operator == "soft_clamp_band" and m - e < a < m + e:
        return math.copysign(a - (a - m + e) ** 2 / (4 * e), x), (m + e - a) / (2 * e)
    return min(m, max(-m, x)), float(a < m or operator == "clamp_ste")


def normed(x):
    return (x - x.mean(2, keepdim=True)) / (x.var(2, keepdim=True, correction=0) + 1e-5).sqrt()


@every_operator
def test_an_operator_has_the_value_and_the_slope_of_its_formula(operator):
    raw = (torch.arange(-150, 151).double() * 0.0101).requires_grad_()
    bounded = OPERATORS[operator](raw, torch.tensor(0.7, dtype=torch.float64))
    [slopes] = torch.autograd.grad(bounded.sum(), raw)
    expected = raw.new_tensor([by_hand(operator, x, 0.7) for x in raw.tolist()])
    torch.testing.assert_close(torch.stack([bounded, slopes], 1), expected)


@every_operator
@pytest.mark.parametrize("limit", [1e-12, 0.3, 1e12])
def test_an_operator_bounds_any_number(operator, limit):
    sizes = torch.tensor([0, 1e-44, 1e-20, 1, 1e20, 3e38, math.inf, limit, 1.1 * limit])
    raw, limit = torch.cat([sizes, -sizes]).requires_grad_(), torch.tensor(limit)
    bounded = OPERATORS[operator](raw, limit)
    assert (bounded.abs() <= limit).all()
    assert torch.autograd.grad(bounded.sum(), raw)[0].isfinite().all()


@every_operator
@pytest.mark.parametrize("size", [0, 1e-40, 1e-20, 1, 1e9, 1e20, 1e37])
def test_bounds_hold_for_any_condition_and_its_gradient_is_finite(operator, size):
    adaln, x, condition = (each.float() for each in block(Bounds(**LIMITS, operator=operator)))
    condition = (size * condition).requires_grad_()
    lengths = project(condition, 2.0).double().norm(dim=1)
    torch.testing.assert_close(
        lengths, condition.double().norm(dim=1).clamp(max=2), rtol=1e-5, atol=1e-44
    )
    for name, each in zip(QUANTITIES[1:], adaln.modulations(condition), strict=True):
        assert each.abs().max() <= LIMITS[name]
    adaln(x, condition, torch.sin).sum().backward()
    assert all(each.grad.isfinite().all() for each in (condition, *adaln.parameters()))


def test_the_projection_has_the_gradient_of_finite_differences():
    condition = block(BOUNDS)[2] * torch.tensor([0.01, 0.1, 1, 10, 100])[:, None]
    assert torch.autograd.gradcheck(lambda c: project(c, 2.0), condition.requires_grad_())


@every_operator
@pytest.mark.parametrize("bounded", [QUANTITIES, *zip(QUANTITIES), ()], ids="+".join)
def test_a_block_is_the_papers_equation_with_each_bound_on_its_own(bounded, operator):
    given = {name: LIMITS[name] if name in bounded else None for name in QUANTITIES}
    adaln, x, condition = block(Bounds(**given, operator=operator))
    shrink = (2 / condition.norm(dim=1, keepdim=True)).clamp(max=1) if given["condition"] else 1
    raw = ((shrink * condition) @ adaln.modulation.weight.detach().T)[:, None].split(8, dim=2)
    gamma, beta, alpha = (
        each.apply_(lambda x, m=given[name]: by_hand(operator, x, m)[0] if m else x)
        for name, each in zip(QUANTITIES[1:], raw, strict=True)
    )
    expected = x + alpha * torch.sin((1 + gamma) * normed(x) + beta)
    torch.testing.assert_close(adaln(x, condition, torch.sin), expected)


@pytest.mark.parametrize("bounds", [None, *(Bounds(operator=name) for name in OPERATORS)])
def test_a_block_starts_as_the_identity_and_its_gate_can_learn(bounds):
    adaln, x, condition = block(bounds, trained=False)
    result = adaln(x, condition, torch.exp)
    assert torch.equal(result, x)
    result.sum().backward()
    torch.testing.assert_close(adaln.modulation.bias.grad[16:], normed(x).exp().sum((0, 1)))


def test_the_last_layer_starts_as_its_branch_of_the_normed_input():
    _, x, condition = block(None)
    torch.testing.assert_close(FinalAdaLN(8, 4).double()(x, condition, torch.sin), normed(x).sin())


@every_operator
def test_huge_bounds_equal_vanilla(operator):
    huge = Bounds(**dict.fromkeys(QUANTITIES, 1e12), operator=operator)
    (vanilla, x, condition), (loose, _, _) = block(None), block(huge)
    torch.testing.assert_close(loose(x, condition, torch.sin), vanilla(x, condition, torch.sin))


@pytest.mark.parametrize("limit", [0, -1, 1e-50, 1e300, math.nan, True, "wide"])
def test_a_limit_that_cannot_be_computed_with_is_refused(limit):
    with pytest.raises(ValueError, match="it should be"):
        Bounds(gamma=limit)


@pytest.mark.parametrize(
    ("x", "condition"), [((5, 8), (5, 4)), ((5, 5, 3, 8), (5, 4)), ((5, 3, 8), (5, 3, 4))]
)
def test_shapes_that_would_broadcast_across_rows_are_refused(x, condition):
    with pytest.raises(dplib.InputError, match=r"\(rows, tokens, 8\)"):
        AdaLNZero(8, 4)(torch.ones(x), torch.ones(condition), torch.sin)


def ramp(bounds):
    """A block whose |c| runs evenly from 0 to 10, with modulations of 2, -3 and 0 times c."""
    adaln = AdaLNZero(1, 1, bounds)
    adaln.modulation.weight.data = torch.tensor([[2.0], [-3.0], [0.0]])
    condition = torch.linspace(0, 10, 1001)[:, None]
    return adaln, lambda: adaln(torch.ones(1001, 1, 1), condition, torch.sin)


@pytest.mark.parametrize(
    ("tightness", "factor"), [("loose", 1), ("medium", 0.9), ("tight", 0.75), ("too_tight", 0.5)]
)
def test_calibration_gives_the_tightness_times_the_p99(tightness, factor):
    adaln = AdaLNZero(1, 1, CalibratedBounds(beta=7, tightness=tightness))
    calibrate(adaln, magnitudes(*ramp(None)))
    expected = [factor * 9.9, factor * 19.8, 7, 1e-3]  # a gate at zero must still be free to open
    assert adaln.state_dict()["limits"].tolist() == pytest.approx(expected)


def test_activity_is_the_share_beyond_each_limit():
    found = activity(*ramp(Bounds(condition=8, gamma=4, beta=None)))
    assert dict(found["condition"]) == pytest.approx(
        {"p99": 9.9, "limit": 8, "acts": 0.2}, abs=1e-3
    )
    assert dict(found["gamma"]) == pytest.approx({"p99": 16, "limit": 4, "acts": 0.8}, abs=1e-3)
    assert dict(found["beta"]) == pytest.approx({"p99": 24, "limit": None, "acts": None})
    assert found["alpha"].acts == 0


def test_a_model_that_diverged_has_no_p99_and_calibrates_nothing():
    adaln, run = ramp(CalibratedBounds())
    adaln.modulation.weight.data.fill_(math.nan)
    assert activity(adaln, run)["gamma"].p99 is None
    with pytest.raises(dplib.InputError, match="diverged"):
        calibrate(adaln, magnitudes(adaln, run))


class OwnTransformer(nn.Module):
    """The condition reaches the output through the blocks alone."""

    def __init__(self):
        super().__init__()
        bounds = dplib.Bounds(condition=3, operator="soft_clamp_band")
        self.adalns = nn.ModuleList(dplib.AdaLNZero(8, 2, bounds) for _ in range(2))
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 1)
        self.query, self.mlp = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.SiLU())

    def attend(self, x):
        return (self.query(x) @ x.mT).softmax(2) @ x

    def forward(self, x, condition):
        x = self.adalns[0](self.embed(x), condition, self.attend)
        return self.head(self.adalns[1](x, condition, self.mlp))


def test_the_block_drops_into_a_transformer_that_fit_trains(tmp_path):
    torch.manual_seed(0)
    data = {"x": torch.randn(200, 4, 1), "c": torch.randn(200, 2)}

    def loss_fn(model, batch):
        return (model(batch["x"], batch["c"])[..., 0] - batch["c"][:, :1]).square().mean(1)

    # Every row in every step and little noise, since the draws of `fit` cannot be seeded.
    settings = {"steps": 40, "batch_size": 200, "learning_rate": 0.05, "progress": False}
    privacy = {"noise_multiplier": 0.25, "delta": 1e-5, "population": 200}
    dplib.fit(OwnTransformer(), loss_fn, data, **privacy, **settings).save(tmp_path / "release")
    model, _ = dplib.load(tmp_path / "release", OwnTransformer())
    assert loss_fn(model, data).mean() < 0.2 * data["c"][:, 0].var()
