"""The figures of an evaluation, against plain computations, and what the report makes of them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import lognorm
from sklearn.metrics import mean_pinball_loss

from dplib.data.series.config import SeriesFormat
from dplib.privacy.statement import NoisyMean
from dplib.privacy.stream import SecretStream
from dplib.report.scores import format_deviation
from dplib.workloads.diffusion import verdicts
from dplib.workloads.diffusion.card import describe_quality
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.evaluation import Evaluator, headline
from dplib.workloads.diffusion.features import masked_mean
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.marginals import SCORES, Marginals, normal_scores
from dplib.workloads.diffusion.metrics import DECILES, SCORED_LEVELS, quantile_errors, sample_errors
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.report import ForecastReport
from dplib.workloads.diffusion.results import GAPS, PINBALL, RMSE, ForecastScores, unit_of
from dplib.workloads.diffusion.trees import Trees
from dplib.workloads.diffusion.unit_scores import unit_scores
from dplib.workloads.diffusion.windows import WindowShape, hidden_positions, hide_steps
from tests.workloads.diffusion.test_model import CPU, HOUR, panel_of

SHAPE = WindowShape(channels=1, period=24, context=48, horizon=24)
FORMAT = SeriesFormat(unit="home", time="time", values=["value"])
# Twelve homes with a load of 5, and independent normal noise of deviation 1.
LOAD = np.random.default_rng(0).normal(5, 1, (12, 24 * 10, 1))
PANEL = panel_of({f"home-{home:02}": each for home, each in enumerate(LOAD)})


def constant(level):
    """A forecaster that says this level for each home in a series, with a deviation of 1."""

    def marginals(batch):
        homes = (masked_mean(batch["values"], batch["observed"], 2) / 5).round()
        mean = (level * homes).expand(batch["wanted"].shape)
        return Marginals(mean, mean[..., None] + SCORES)

    def predict(batch, noise, sampling_steps):
        return Prediction(marginals(batch).mean, level + noise)

    return Forecaster(predict, SHAPE, FORMAT, 0, CPU, marginals)


@pytest.fixture(scope="module")
def evaluator():
    settings, since = SeriesEvaluation(readings=12 * 24 * 24), PANEL.first_steps[0] + 24 * 6
    found = Evaluator(constant(1), None, PANEL, settings, since, constant(6), constant(5))
    found.facts["pretrained"] = "oracle"
    return found


@pytest.fixture(scope="module")
def scores(evaluator):
    return evaluator.scores(constant(5.5))


def result_of(scores):
    run = SimpleNamespace(parent=None, unit_column="home")
    return SimpleNamespace(scores=scores, metrics=headline(scores), run=run, is_private=True)


def test_pinball_and_the_sum_equal_plain_computations(evaluator, scores):
    origins = np.unique(evaluator.forecasts.batch["start"]) + 48 - PANEL.first_steps[0]
    truth, naive = (LOAD[:, origins[:, None] + np.arange(24) - lag, 0] for lag in (0, 24))

    def loss(level):
        deciles = zip(DECILES, level + normal_scores(DECILES).numpy(), strict=True)
        flat = truth.flatten()
        return np.mean([mean_pinball_loss(flat, 0 * flat + q, alpha=a) for a, q in deciles])

    summed = np.mean((12 * 5.5 - truth.sum(0)) ** 2) / np.mean((naive - truth).sum(0) ** 2)
    expected = {
        "pinball": loss(5.5),
        "pinball_vs_start": loss(5.5) / loss(6),
        "pinball_vs_pretrained": loss(5.5) / loss(5),
        "sum_rmse_vs_seasonal_naive": np.sqrt(summed),
        "sum_bias": 5.5 / truth.mean() - 1,
        "coverage": np.mean(abs(truth - 5.5) <= 1.64485),
    }
    found = headline(scores)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_the_intervals_of_a_right_model_cover_nine_in_ten(evaluator):
    found = headline(evaluator.scores(constant(5)))
    for key in ("coverage", "gaps_coverage", "scattered_coverage"):
        assert found[key] == pytest.approx(0.9, abs=0.03)
    assert 0.85 < found["sum_coverage"] < 0.98


def test_twenty_samples_score_as_their_distributions_own_quantiles_do():
    torch.manual_seed(0)
    samples, truth = torch.randn(20_000, 20).exp(), torch.randn(20_000).exp()
    quantiles = torch.tensor(lognorm(1).ppf(SCORED_LEVELS)).expand(len(truth), -1)
    drawn, exact = sample_errors(truth, samples, truth), quantile_errors(truth, quantiles, truth)
    for metric in ("pinball", "crps"):
        assert float(drawn[metric].mean() / exact[metric].mean()) == pytest.approx(1, abs=0.02)


def test_the_report_says_what_training_added_and_that_a_free_model_wins(scores):
    result = result_of(scores)
    said, gain = verdicts.verdicts(result), 1 - result.metrics["pinball_vs_start"]
    assert f"beats its own start: its pinball loss is {gain:.1%} lower" in said["Private training."]
    assert "loses to `oracle`" in said["A free pretrained forecaster."]
    assert "loses to seasonal naive" in said["The sum of 12 units."]
    report = ForecastReport().led_by(scores.headline)
    assert report.best_baseline(result)[::2] == ("Pretrained, zero-shot", "worse")
    assert verdicts.POOR_SUM in [each.kind for each in report.findings(result)]


@pytest.mark.parametrize(("forecast", "gaps"), [(5, 7), (7, 5)])
def test_a_claim_is_held_to_the_baselines_of_its_own_task(forecast, gaps):
    evaluator = Evaluator(constant(1), None, PANEL, SeriesEvaluation(readings=12 * 24 * 24))
    scores = evaluator.scores(constant(forecast))
    scores.tasks["gaps"] = evaluator.scores(constant(gaps)).tasks["gaps"]
    result = result_of(scores)
    result.metrics |= {"gaps_rmse_mean": result.metrics["gaps_rmse"], "gaps_rmse_sd": 0.001}
    result.metrics["repeats"] = 3
    found = [ForecastReport().beats_baselines(result, metric) for metric in (RMSE, GAPS)]
    assert found == [forecast == 5, gaps == 5]


def test_no_gain_over_the_start_and_an_interval_that_misses_are_findings(evaluator, scores):
    def kinds(scores):
        return {each.kind for each in verdicts.findings(result_of(scores))}

    further = kinds(evaluator.scores(constant(6))) - kinds(scores)
    assert further == {verdicts.NO_GAIN, verdicts.POOR_INTERVAL}


@pytest.mark.parametrize(("alone", "harms"), [(5, True), (5.5, False), (6, False)])
def test_a_blend_that_loses_to_the_model_alone_is_a_finding(evaluator, alone, harms):
    scores = evaluator.scores(replace(constant(5.5), unblended=constant(alone)))
    kinds = [each.kind for each in verdicts.findings(result_of(scores))]
    assert (verdicts.POOR_BLEND in kinds) == harms


def test_a_change_that_rounds_to_nothing_has_no_direction(evaluator):
    said = verdicts.verdicts(result_of(evaluator.scores(constant(6.0001))))["Private training."]
    assert "its pinball loss is the same" in said


@pytest.mark.parametrize(
    ("level", "deviation", "expected"),
    [(5.5, 3.4e-5, "better"), (5.5, 1.0, "no clear gap"), (4.0, 3.4e-5, "no clear gap")],
    ids=["both-agree", "repeats-differ", "as-far-off-as-the-start"],
)
def test_a_repeated_training_wins_only_beyond_both_spreads(evaluator, level, deviation, expected):
    result = result_of(evaluator.scores(constant(level)))
    result.metrics |= {"pinball_mean": result.metrics["pinball"], "pinball_sd": deviation}
    result.metrics["repeats"] = 3
    assert verdicts.standing_against(result, PINBALL, "start") == expected


def test_a_small_deviation_is_written_without_an_exponent():
    result = SimpleNamespace(metrics={"pinball_sd": 3.41e-5, "repeats": 3})
    assert format_deviation(result, PINBALL) == "± 0.000034 in 3"


def test_a_stored_evaluation_without_pinball_loss_is_led_by_rmse_and_owns_to_its_dates(scores):
    stored = scores.model_dump(include={"tasks", "horizon", "gap"}) | {"unit": "value"}
    for task in stored["tasks"].values():
        for name in task["methods"].keys() & {"start", "pretrained"}:
            del task["methods"][name]
        for figures in task["methods"].values():
            for key in ("pinball", "pinball_ratio"):
                figures.pop(key, None)
    result = result_of(scores)
    result.scores = ForecastScores.model_validate(stored)
    summary = ForecastReport().led_by(result.scores.headline).summary(result)
    assert summary.startswith(f"1d forecast RMSE {result.metrics['rmse']:#.3g}: ")
    [dates] = verdicts.verdicts(result).values()
    assert "overlap the dates of the training" in dates


@pytest.mark.parametrize(
    ("channels", "unit"),
    [
        (["value"], None),
        (["consumption"], None),
        (["energy(kWh/hh)"], "kWh"),
        (["import_kw", "export_kw"], "kW"),
        (["kwh", "temperature"], None),
    ],
)
def test_a_channels_name_is_no_unit(channels, unit):
    assert unit_of(channels) == unit


def test_published_comparisons_are_shares_of_units_and_the_card_words_them():
    records = WindowRecords.by_series(PANEL, SHAPE, 1)
    rivals = {"start": constant(7), "pretrained": constant(5), "same": constant(6)}
    found = unit_scores(constant(6), records, SecretStream(b"test"), rivals)
    assert [found[f"beats_{name}"].mean() for name in rivals] == [1, 0, 0.5]

    shares = {"beats_start": 0.7, "beats_pretrained": 0.45}
    metrics = {key: NoisyMean(value=share, cap=1, margin=0.1) for key, share in shares.items()}
    start, free, *_ = describe_quality(True, SimpleNamespace(metrics=metrics, ancestors=()))
    assert ("better for most" in start, "70%" in start, "no clear" in free) == (True,) * 3
    unpublished = describe_quality(True, SimpleNamespace(metrics=None, ancestors=()))
    assert not any(map(str.isdigit, "".join(unpublished)))


def test_trees_learn_what_only_the_covariate_can_tell_and_their_interval_holds():
    torch.manual_seed(0)
    shape = replace(SHAPE, covariates=1)
    weather = torch.randn(1200, 1, 3).repeat_interleave(24, 2)
    load = 10 + weather + torch.randn_like(weather)
    positions = hidden_positions("forecast", shape, torch.empty(len(load), 0))
    batch = hide_steps(load, torch.zeros(len(load)).long(), positions)
    batch |= {"covariates": weather, "known": weather.isfinite()}
    train, test = ({key: batch[key][rows] for key in batch} for rows in np.s_[200:, :200])
    found = Trees(train, shape, HOUR, torch.ones(1, 1))(test)
    errors = quantile_errors(found.mean, found.at(SCORED_LEVELS), test["target"])
    assert errors["rmse"].mean() < 1.4  # the noise alone gives 1, and ignoring the weather 2
    assert errors["coverage"].mean() == pytest.approx(0.9, abs=0.05)
