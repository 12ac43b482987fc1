"""The AdaLN-Zero paper's model: its masks, its diffusion and its scaling."""

import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from torch import nn

from dplib.data.series.panel import Panel
from dplib.data.simulated.homes import write_power_meter
from dplib.workloads.common.series.config import QUANTITIES
from dplib.workloads.common.series.layers import OPERATORS, FinalAdaLN
from dplib.workloads.diffusion.config import PaperModel, Scaling
from dplib.workloads.diffusion.model import blocks
from dplib.workloads.diffusion.paper import STATISTIC, Scaler, StepDiffusion, guides
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.windows import WindowShape, hide_masked, paper_mask, without_target

SHAPE = WindowShape(channels=2, period=24, context=8, horizon=4, masks="paper")
MEAN, DEVIATION = torch.tensor([[10.0], [-1.0]]), torch.tensor([[2.0], [0.5]])
ABAR = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))


def masks(name, context=144):
    shape = WindowShape(channels=1, period=24, context=context, horizon=24, masks="paper")
    uniforms = torch.rand(3000, shape.length + 2, generator=torch.Generator().manual_seed(0))
    return paper_mask(name, shape, uniforms).numpy()


def is_uniform(values, choices):
    found, counts = np.unique(values, return_counts=True)
    return [*found] == [*choices] and stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(("context", "longest"), [(216, 96), (144, 84), (24, 24)])
def test_a_block_mask_hides_the_last_one_to_four_horizons_and_at_most_half(context, longest):
    hidden = masks("block", context)
    assert (np.sort(hidden, 1) == hidden).all()
    assert longest == 24 or is_uniform(hidden.sum(1), range(24, longest + 1))
    assert hidden.sum(1).max() == longest


def test_a_random_mask_hides_a_tenth_to_a_half_of_the_steps_anywhere():
    hidden = masks("random")
    assert (hidden.sum(1).min(), hidden.sum(1).max()) == (17, 84)
    assert stats.kstest(hidden.mean(1), stats.uniform(0.1, 0.4).cdf).statistic < 0.03
    assert np.abs(hidden.mean(0) - 0.3).max() < 0.035


def test_a_stride_mask_hides_every_other_of_four_to_eight_equal_parts():
    hidden = masks("stride")
    parts = [np.diff([-1, *np.flatnonzero(np.diff(row)), 167]) for row in hidden]
    assert all(np.ptp(lengths) <= 1 for lengths in parts)
    assert is_uniform([*map(len, parts)], range(4, 9))
    assert is_uniform(hidden[:, 0], [False, True])


def diffusion(trained=False, **keys):
    torch.manual_seed(0)
    scaling = Scaling(mean=MEAN.flatten().tolist(), deviation=DEVIATION.flatten().tolist())
    settings = PaperModel(preset="paper", width=8, depth=2, heads=2, scaling=scaling, **keys)
    model = StepDiffusion(SHAPE, settings)
    for weight in model.parameters() if trained else ():
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def rows():
    torch.manual_seed(1)
    windows = MEAN + DEVIATION * torch.randn(6, 2, SHAPE.length)
    windows[0, 0, ::3] = torch.nan
    hidden = paper_mask("random", SHAPE, torch.rand(6, SHAPE.length + 2))
    batch = hide_masked(windows, torch.zeros(6, dtype=torch.long), hidden)
    return batch | {"time": torch.linspace(0, 1, 6), "noise": torch.randn_like(windows)}


@pytest.mark.parametrize("adaln", ["bounded", "vanilla"])
def test_each_block_of_the_model_starts_as_the_identity_and_the_model_predicts_zero(adaln):
    model, batch, unchanged = diffusion(adaln=adaln), rows(), []
    for block in blocks(model):
        if not isinstance(block, FinalAdaLN):
            block.register_forward_hook(lambda _, given, x: unchanged.append(x.equal(given[0])))
    pairs = zip(batch["noise"], batch["wanted"], strict=True)
    expected = torch.stack([noise[wanted].square().mean() for noise, wanted in pairs])
    torch.testing.assert_close(model.loss(batch), expected)
    assert unchanged == [True] * 4


def loss_and_gradient(model, batch):
    loss = model.loss(batch)
    gradients = torch.autograd.grad(loss.sum(), [*model.parameters()])
    return torch.cat([loss, *(each.flatten() for each in gradients)])


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_model_with_huge_bounds_has_the_loss_and_the_gradient_of_vanilla(operator):
    vanilla, loose, tight = (
        loss_and_gradient(diffusion(True, **keys), rows())
        for keys in (
            {"adaln": "vanilla"},
            {"bounds": dict.fromkeys(QUANTITIES, 1e9) | {"operator": operator}},
            {"bounds": dict.fromkeys(QUANTITIES, 0.5) | {"operator": operator}},
        )
    )
    torch.testing.assert_close(loose, vanilla, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(tight, vanilla, atol=0.1)


def test_an_outlier_inflates_the_gradient_of_vanilla_and_not_that_of_the_bounded_model():
    plain, odd = rows(), rows()
    odd["values"][:, 0, 1] *= 1000
    for adaln, least, most in (("vanilla", 100, math.inf), ("bounded", 0, 3)):
        usual, inflated = (loss_and_gradient(diffusion(True, adaln=adaln), b) for b in (plain, odd))
        assert least < inflated.norm() / usual.norm() < most


class Oracle(nn.Module):
    """The best prediction of the noise or of v, where each scaled value is N(mean, deviation^2)."""

    def __init__(self, mean, deviation, prediction="noise"):
        super().__init__()
        self.prediction = prediction
        self.mean, self.deviation, self.levels = mean, deviation, []

    def forward(self, shown, noisy, t):
        self.levels.append(int(t[0]))
        abar = torch.from_numpy(ABAR)[t][:, None, None]
        variance = abar * self.deviation**2 + 1 - abar
        e = (1 - abar).sqrt() * (noisy - abar.sqrt() * self.mean) / variance
        clean = (noisy - (1 - abar).sqrt() * e) / abar.sqrt()
        v = abar.sqrt() * e - (1 - abar).sqrt() * clean
        return (v if self.prediction == "v" else e).float()


def sampled(oracle, steps):
    """Normal draws and the scaled samples that they became, at the wanted readings."""
    model, batch = diffusion(prediction=oracle.prediction), without_target(rows())
    model.denoiser, noise = oracle, torch.randn(*batch["wanted"].shape, 3)
    mean, samples = model.predict(batch, noise, steps)
    expected = MEAN + DEVIATION * oracle.mean if oracle.prediction == "v" else samples.mean(3)
    assert (mean - expected)[batch["wanted"]].abs().max() < 1e-4
    scaled = (samples - MEAN[..., None]) / DEVIATION[..., None]
    return noise[batch["wanted"]], scaled[batch["wanted"]]


@pytest.mark.parametrize(
    ("steps", "levels"),
    [(1, [999]), (4, [999, 749, 499, 249]), (50, range(999, 0, -20)), (2500, range(999, -1, -1))],
)
@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_ddim_on_a_gaussian_is_its_closed_form(steps, levels, prediction):
    """Each step turns (signal, noise) by an angle, and shrinks the draw by that angle's cosine."""
    oracle = Oracle(0.7, 0.5, prediction)
    noise, samples = sampled(oracle, steps)
    assert oracle.levels == [*levels] + [999] * (prediction == "v")  # the last is for the mean
    abar = np.append(ABAR[[*levels]], 1)
    shrink = np.cos(np.diff(np.arctan2(np.sqrt(1 - abar), 0.5 * np.sqrt(abar)))).prod()
    draws = (noise - 0.7 * math.sqrt(abar[0])) / math.sqrt(0.25 * abar[0] + 1 - abar[0])
    torch.testing.assert_close(samples, 0.7 + 0.5 * shrink * draws, rtol=0, atol=1e-3)


def test_samples_end_at_five_deviations():
    assert sampled(Oracle(mean=40, deviation=0.5), 8)[1].numpy() == pytest.approx(5)


@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_the_loss_is_zero_for_a_model_that_knows_the_clean_values(prediction):
    model, batch = diffusion(prediction=prediction), rows()
    model.denoiser = Oracle((batch["target"] - MEAN) / DEVIATION, 0, prediction)
    assert model.loss(batch).max() < 1e-6


DEPARTURES = {"prediction": "v", "centred": True, "profile": True}


def test_a_centred_model_moves_with_its_window_but_for_the_condition():
    model, batch = diffusion(True, **DEPARTURES), rows()
    noise = torch.randn(*batch["wanted"].shape, 2)
    moved = batch | {"values": batch["values"] + 40 * batch["observed"]}
    moved |= {"target": batch["target"] + 40}
    assert not torch.allclose(model.loss(moved), model.loss(batch), atol=0.01)
    nn.init.zeros_(model.denoiser.data_condition[0].weight)
    torch.testing.assert_close(model.loss(moved), model.loss(batch), atol=1e-3, rtol=0)
    for one, two in zip(*(model.predict(each, noise, 3) for each in (moved, batch)), strict=True):
        torch.testing.assert_close(one, two + 40, atol=1e-3, rtol=0)


@pytest.mark.parametrize("period", [4, 5, 24])
def test_the_guides_are_those_of_a_loop_over_the_steps(period):
    batch = rows()
    found = guides(batch["values"], batch["observed"], period)
    for at in np.ndindex(6, 2):
        values, seen = batch["values"][at].numpy(), np.flatnonzero(batch["observed"][at])
        steps = np.arange(SHAPE.length)
        others = ([n for n in seen if n != step and (n - step) % period == 0] for step in steps)
        profile = np.array([values[each or seen].mean() for each in others])
        assert found[0][at].numpy() == pytest.approx(profile, abs=1e-5)
        hidden = np.setdiff1d(steps, seen)
        line = np.interp(hidden, seen, (values - profile)[seen])
        fade = np.exp(-np.abs(hidden[:, None] - seen).min(1) / (period / 4))
        assert found[1][at].numpy()[hidden] == pytest.approx(line * fade, abs=1e-5)


def test_the_departures_stay_out_of_the_settings_by_which_a_paid_model_is_found():
    stored = {"width", "depth", "heads", "adaln", "bounds", "preset", "scaling"}
    assert diffusion().settings.model_dump().keys() == stored
    settings = diffusion(**DEPARTURES).settings
    assert PaperModel.model_validate(settings.model_dump()) == settings


def moments(series):
    """The scaler, and its statistic over units of (steps, 2) values."""
    lengths = np.array([len(each) for each in series])
    panel = Panel(
        names=[str(number) for number in range(len(series))],
        values=np.concatenate(series).astype(np.float32),
        lengths=lengths,
        first_steps=np.zeros_like(lengths),
        offsets=lengths.cumsum() - lengths,
    )
    scaler = Scaler(2, Scaling(low=(0, -4), high=(20, 2)))
    return scaler, scaler.statistics(WindowRecords.by_series(panel, SHAPE, 1))[STATISTIC]


def usual_units():
    draw = np.random.default_rng(0)
    return [draw.normal([10, -1], [6, 0.5], (steps, 2)) for steps in (5, 12, 30, 200)]


def test_without_noise_paid_scaling_is_the_moments_of_cut_values_with_each_unit_alike():
    series = usual_units()
    scaler, statistic = moments(series)
    statistic.take(statistic.by_unit().sum(0))
    cut = np.concatenate(series).clip([0, -4], [20, 2])
    weights = np.concatenate([np.full(len(each), 1 / len(each)) for each in series])
    mean = np.average(cut, 0, weights)
    assert scaler.mean.flatten().numpy() == pytest.approx(mean)
    deviation = np.sqrt(np.average((cut - mean) ** 2, 0, weights))
    assert scaler.deviation.flatten().numpy() == pytest.approx(deviation)


@pytest.mark.parametrize(("value", "moved"), [(1e30, 1), (-1e30, 1), (math.nan, 0)])
def test_an_extreme_unit_moves_the_sum_behind_paid_scaling_by_at_most_one(value, moved):
    without, with_it = (
        moments(units)[1].by_unit().sum(0)
        for units in (usual_units(), [np.full((999, 2), value), *usual_units()])
    )
    assert (with_it - without).norm() == pytest.approx(moved, abs=1e-12)


@pytest.mark.parametrize("noise", [0, 1, 1e9])
def test_any_noised_sum_gives_a_scaling_within_the_declared_range(noise):
    scaler, statistic = moments(usual_units())
    for total in noise * torch.randn(50, 6, generator=torch.Generator().manual_seed(0)).double():
        statistic.take(total)
        assert 0 <= scaler.mean[0] <= 20
        assert 0.19 < scaler.deviation[0] <= 10


def test_the_simulated_meter_has_outliers_only_where_it_is_trained_on(tmp_path):
    write_power_meter(tmp_path / "meter.csv")
    table = pl.read_csv(tmp_path / "meter.csv", try_parse_dates=True)
    assert table.shape == (23_136, 8)
    assert table["time"].diff().drop_nulls().unique().to_list() == [timedelta(hours=1)]
    outliers = table.filter(pl.col("kwh") > 10 * pl.col("kwh").median())
    assert outliers.height == 4
    assert str(outliers["time"].max()) < "2023-11-09"
