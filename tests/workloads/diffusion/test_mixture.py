"""The default forecaster, as params.yaml gives it."""

import json
from datetime import timedelta
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch

from dplib.data.simulated.homes import simulate_load
from dplib.params.loading import Params
from dplib.privacy.clipping import Clipper
from dplib.stages.paid import standing_keys
from dplib.stages.planning import Training
from dplib.workloads.diffusion import start
from dplib.workloads.diffusion.baselines import mean_profile, seasonal_naive
from dplib.workloads.diffusion.config import DiffusionModel
from dplib.workloads.diffusion.history import _quantiles
from dplib.workloads.diffusion.marginals import LEVELS, SCORES, Marginals
from dplib.workloads.diffusion.mixture import MixtureDiffusion
from dplib.workloads.diffusion.windows import WindowShape, hidden_positions, hide_steps
from tests.support.heated_homes import heated_village
from tests.support.workloads import METERS

HOUR = timedelta(hours=1)
MAIN = {"dataset": "homes", "workload": "diffusion", "privacy": {"epsilon": 3, "delta": 1e-6}}
ONE_SERIES = {key: METERS[key] for key in METERS.keys() - {"unit", "population"}} | {
    "interval": "1h",
    "split": {"train_start": "2024-01-01", "train_end": "2024-07-01"},
}


def training_of(dataset=METERS, is_earlier=False, **keys):
    params = {"datasets": {"homes": dataset}, "experiments": {"main": MAIN | keys}}
    return Training(Params.model_validate(params), "main", list, has_earlier_defaults=is_earlier)


def started(covariates=0, channels=1, **settings):
    shape = WindowShape(
        channels=channels, period=24, context=504, horizon=24, covariates=covariates
    )
    model = MixtureDiffusion(shape, DiffusionModel(**{"depth": 0} | settings))
    start.load_start(model, "start-1")
    return model.requires_grad_(False)


def windows_of(load, task="forecast", covariates=None):
    """Of (rows, steps) loads that begin on a Monday."""
    load, shape = torch.as_tensor(load, dtype=torch.float32), started().shape
    uniforms = torch.rand(len(load), shape.length, generator=torch.Generator().manual_seed(0))
    starts = torch.full((len(load),), 4 * 24)
    batch = hide_steps(load[:, None], starts, hidden_positions(task, shape, uniforms))
    if covariates is None:
        return batch
    covariates = torch.as_tensor(covariates, dtype=torch.float32)
    return batch | {"covariates": covariates.nan_to_num(), "known": covariates.isfinite()}


@pytest.fixture(scope="module")
def homes():
    """From the simple simulator, which the start never saw."""
    return np.concatenate([simulate_load(30, 22, HOUR, seed) for seed in range(10)])


def rmse(point, batch):
    return float((point - batch["target"]).square().mean().sqrt())


def test_the_shipped_start_is_the_one_that_trainings_were_begun_with():
    weights = Path(start.__file__).with_name("start-1.safetensors").read_bytes()
    assert sha256(weights).hexdigest()[:16] == "ee3e70317feed458"


@pytest.mark.parametrize("task", ["forecast", "gaps", "scattered", "long_gap"])
def test_the_start_beats_the_mean_profile_and_its_intervals_hold(homes, task):
    batch = windows_of(homes, task)
    found = started().marginals(batch)
    assert rmse(found.mean, batch) < 0.99 * rmse(mean_profile(batch, 24), batch)
    low, high = found.at([0.05, 0.95]).unbind(3)
    assert 0.87 < ((low <= batch["target"]) & (batch["target"] <= high)).float().mean() < 0.94


@pytest.mark.parametrize("days", [1, 2, 5])
def test_intervals_hold_with_a_short_history(homes, days):
    load = homes.copy()
    load[:, : 504 - 24 * days] = np.nan
    batch = windows_of(load)
    low, high = started().marginals(batch).at([0.05, 0.95]).unbind(3)
    assert 0.86 < ((low <= batch["target"]) & (batch["target"] <= high)).float().mean() < 0.95


def test_steps_before_a_series_begins_count_for_nothing(homes):
    load = homes[:8].copy()
    load[:, : 24 * 12] = np.nan
    long = windows_of(load)
    short = hide_steps(
        torch.tensor(load[:, None, 24 * 11 :]).float(),
        long["start"] + 24 * 11,
        long["positions"] - 24 * 11,
    )
    torch.testing.assert_close(
        *(started().marginals(each) for each in (long, short)), atol=1e-4, rtol=1e-4
    )


def test_forecasts_follow_the_units_of_the_readings_and_of_the_covariates(homes):
    celsius = np.random.default_rng(0).normal(size=(8, 1, 528)).cumsum(2) / 3
    model = started(covariates=1)
    model.mixture.from_covariates.weight.fill_(0.1)
    kwh = model.marginals(windows_of(homes[:8], covariates=celsius))
    wh = model.marginals(windows_of(1000 * homes[:8], covariates=32 + 1.8 * celsius))
    torch.testing.assert_close(wh.quantiles / 1000, kwh.quantiles, atol=2e-3, rtol=2e-3)


def heated(homes, cold_days=1):
    """Homes whose heating follows the cold. The last days are 5 degrees colder: 0.5 kWh more."""
    rng = np.random.default_rng(0)
    by_day = rng.normal(size=(len(homes), 23)).cumsum(1)
    by_day[:, -cold_days:] = by_day[:, -cold_days - 1, None] - 5
    temperature = np.array([np.interp(np.arange(528), np.arange(23) * 24 - 12, d) for d in by_day])
    return homes + 0.1 * (20 - temperature).clip(min=0), temperature[:, None]


def test_a_known_cold_day_raises_the_forecast_of_a_heated_home(homes):
    load, temperature = heated(homes)
    blind, told = windows_of(load), windows_of(load, covariates=temperature)
    errors = [
        abs(float((point - told["target"]).mean()))
        for point in (started(1).marginals(told).mean, started().marginals(blind).mean)
    ]
    assert errors[0] < 0.25 * errors[1]


def test_cold_that_the_history_already_shows_is_not_counted_twice(homes):
    load, temperature = heated(homes, cold_days=2)
    batch = windows_of(load, covariates=temperature)
    assert abs((started(1).marginals(batch).mean - batch["target"]).mean()) < 0.25 * 0.5


@pytest.mark.parametrize("unknown", [slice(504, None), slice(None)], ids=["future", "all"])
def test_a_covariate_that_is_not_known_changes_nothing(homes, unknown):
    load, temperature = heated(homes[:8])
    temperature[..., unknown] = np.nan
    model = started(covariates=1)
    model.mixture.from_covariates.weight.fill_(0.1)
    told = model.marginals(windows_of(load, covariates=temperature))
    torch.testing.assert_close(told, started().marginals(windows_of(load)))


def test_the_sum_of_heated_homes_keeps_up_with_a_cooling_autumn():
    load, _ = heated_village(40, 42, seed=0)
    days = [load[:, first : first + 528] for first in range(0, 20 * 24, 25)]
    errors = np.zeros(2)
    for number, window in enumerate(days):
        batch = windows_of(window)
        batch["start"] += 25 * number
        points = started().marginals(batch).mean, seasonal_naive(batch, 24)
        errors += [float((each - batch["target"]).sum(0).square().mean()) for each in points]
    assert errors[0] < errors[1]


def test_paths_have_the_quantiles_of_each_step_and_their_hours_move_together(homes):
    model, batch = started(), windows_of(homes[:12])
    noise = torch.randn(12, 1, 24, 200, generator=torch.Generator().manual_seed(0))
    scores = model.marginals(batch).scores_of(model.predict(batch, noise, 16).samples)
    assert abs(scores.mean()) < 0.08
    assert 0.87 < (scores.abs() < 1.645).float().mean() < 0.93
    assert 0.15 < (scores[:, :, 1:] * scores[:, :, :-1]).mean() < 0.7


@pytest.mark.parametrize("level", [0.0, 5.0, -1e6], ids=["zero", "flat", "far"])
def test_a_flat_history_and_a_single_reading_give_finite_figures(level):
    load = np.full((2, 528), level)
    load[1, :500] = load[1, 501:504] = np.nan
    found = started(1).marginals(windows_of(load, covariates=np.ones((2, 1, 528))))
    assert (found.quantiles.diff(dim=3) >= 0).all()
    assert (found.mean - level).abs().max() <= 1e-5 * abs(level) + 1e-6


def test_weighted_quantiles_are_those_of_readings_repeated_by_their_weights():
    rng = np.random.default_rng(0)
    values, present = rng.normal(size=400), rng.random(400) < 0.8
    weights = rng.integers(1, 4, 400)
    inputs = [torch.tensor(each)[None, None, None] for each in (values, present, 1.0 * weights)]
    [(quantiles, mean)] = _quantiles(*inputs[:2], inputs[2:])
    repeated = np.repeat(values, weights * present)
    shares = (repeated[:, None] <= quantiles.flatten().numpy()).mean(0)
    np.testing.assert_allclose(shares, LEVELS, atol=3 / len(repeated))
    assert float(mean) == pytest.approx(repeated.mean())


def test_marginals_of_a_normal_distribution_are_exact_at_any_level():
    normal = Marginals(torch.full((1, 1, 1), 3.0), 3 + 2 * SCORES.expand(1, 1, 1, -1))
    levels = torch.tensor([0.001, 0.25, 0.975])
    expected = torch.distributions.Normal(3.0, 2.0).icdf(levels)
    torch.testing.assert_close(normal.at(levels.tolist())[0, 0, 0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        normal.scores_of(expected[None, None, None])[0, 0, 0], (expected - 3) / 2
    )


@pytest.mark.parametrize("depth", [0, 1])
def test_every_weight_trains_on_the_fast_path(depth):
    model = started(covariates=2, channels=2, depth=depth).requires_grad_()
    values, generator = torch.rand(4, 4, 528), torch.Generator().manual_seed(0)
    batch = hide_steps(values[:, :2], torch.arange(4), torch.arange(504, 528).expand(4, -1))
    batch |= {"covariates": values[:, 2:], "known": values[:, 2:] > 0.1, "time": torch.rand(4)}
    batch["noise"] = torch.randn(4, 2, 24, generator=generator)
    clipper = Clipper(model, MixtureDiffusion.loss, batch, clip_norm=1.0)
    assert clipper.path == "fast"
    assert clipper(batch).gradients["mixture.from_covariates.weight"].all()


def test_another_size_of_denoiser_keeps_the_starts_forecasts(homes):
    batch, other = windows_of(homes[:4]), started(step_width=8)
    assert other.denoiser.is_blank()
    torch.testing.assert_close(other.marginals(batch), started().marginals(batch))


def test_the_start_can_be_learnt_again():
    lessons = [each._replace(windows=64) for each in (start.LESSONS[1], start.LESSONS[-1])]
    examples = {lesson: start.examples_of(lesson, 0) for lesson in lessons}
    example = examples[lessons[0]]
    draws = torch.full((64,), 0.5), torch.zeros_like(example.target)
    blank = MixtureDiffusion(started().shape, DiffusionModel(depth=0))
    learnt = start.learn_start(examples, steps=25)
    assert learnt.loss_of(example, *draws).mean() < 0.97 * blank.loss_of(example, *draws).mean()


def test_the_default_reads_three_weeks_and_needs_one():
    shape = training_of().unstarted.shape
    assert (shape.context, shape.least_context) == (21 * 24, 7 * 24)
    shape = training_of(windows={"context": "3d"}).unstarted.shape
    assert (shape.context, shape.least_context) == (72, 72)


def test_a_single_series_keeps_its_short_tiles():
    present, earlier = (training_of(ONE_SERIES, each).unstarted for each in (False, True))
    assert present.shape.context == 3 * earlier.shape.context
    assert present.spacing() == earlier.spacing()
    assert present.training_shape == earlier.shape


@pytest.mark.parametrize("dataset", [METERS, ONE_SERIES], ids=["homes", "one-series"])
def test_the_earlier_defaults_have_no_new_key(dataset):
    earlier = training_of(dataset, is_earlier=True)
    config = earlier.unstarted.config()
    assert not config.keys() & {"base", "start"}
    assert config["shape"].keys() == {"channels", "period", "context", "horizon", "stride", "masks"}
    is_one = dataset is ONE_SERIES
    assert (config["model"]["depth"], earlier.settings.steps) == ((0, 40) if is_one else (1, 200))
    assert bool(config["pretraining"]) == is_one


def test_turning_the_start_off_is_another_training():
    shipped, blank = training_of(), training_of(pretraining="none")
    assert (shipped.unstarted.start, blank.unstarted.start) == ("start-1", None)
    assert not shipped.unstarted.pretraining
    assert not standing_keys(shipped.params, "main", "x", 0) & standing_keys(
        blank.params, "main", "x", 0
    )


def test_an_earlier_release_in_init_from_keeps_its_model(tmp_path):
    for is_earlier in (True, False):
        config = training_of(is_earlier=is_earlier).unstarted.config()
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = training_of(init_from=str(tmp_path)).unstarted.config()
        assert found | {"held_out": None} == config | {"held_out": None}


def test_a_given_noise_multiplier_keeps_its_steps_and_batch_and_so_its_epsilon():
    privacy = {"noise_multiplier": 1.5, "delta": 1e-6}
    present, earlier = (training_of(METERS, each, privacy=privacy) for each in (False, True))
    assert present.charged()[0].epsilon == earlier.charged()[0].epsilon


def test_the_rate_falls_with_the_signal_and_with_more_steps():
    def rate(dataset, **keys):
        return training_of(dataset, **keys).settings.learning_rate

    many, few = (METERS | {"population": each} for each in (1000, 100))
    assert rate(ONE_SERIES) < rate(few) < rate(many) < rate(many, pretraining="none")
    assert rate(many, training={"steps": 160}) == pytest.approx(rate(many) / 2, rel=0.05)
