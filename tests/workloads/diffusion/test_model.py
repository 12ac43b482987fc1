from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

from dplib.data.series.config import SeriesDataset
from dplib.data.series.panel import Panel, SeriesSplit
from dplib.data.simulated.homes import simulate_load
from dplib.errors import InputError
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.diffusion import completion
from dplib.workloads.diffusion.backtests import check_scorable
from dplib.workloads.diffusion.completion import Output
from dplib.workloads.diffusion.config import SeriesExperiment
from dplib.workloads.diffusion.evaluation import Evaluator, headline
from dplib.workloads.diffusion.features import summarize
from dplib.workloads.diffusion.unit_scores import unit_scores
from dplib.workloads.diffusion.windows import TASK_SHARES, WindowShape, hidden_positions
from dplib.workloads.diffusion.workload import SeriesWorkload
from tests.support.workloads import METERS, QUICK

CPU, HOUR = torch.device("cpu"), timedelta(hours=1)


def table_of(series, frequency=HOUR):
    """From {name: (steps, channels)}."""
    tables = []
    for name, values in series.items():
        times = [datetime(2024, 1, 1) + step * frequency for step in range(len(values))]
        columns = {f"value_{n}": pl.Series(v).fill_nan(None) for n, v in enumerate(values.T)}
        tables.append(pl.DataFrame({"unit": name, "time": times, **columns}))
    return pl.concat(tables)


def panel_of(series, frequency=HOUR):
    return Panel.from_table(table_of(series, frequency), frequency)


def homes(count, days=14, seed=0, channels=1, frequency=HOUR):
    load = simulate_load(count * channels, days, frequency, seed).reshape(count, channels, -1)
    return {f"{seed}-{number}": each.T for number, each in enumerate(load)}


def workload_of(dataset=None, **keys):
    experiment = SeriesExperiment(**QUICK | {"workload": "diffusion"} | keys)
    return SeriesWorkload.from_experiment(
        SeriesDataset(**METERS | (dataset or {})), experiment
    ), experiment


def perturbed(workload):
    model = workload.build()
    torch.manual_seed(0)
    for weight in model.module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return workload.forecaster(model, 4, CPU), model


def test_private_training_beats_the_untrained_model_and_the_simple_baselines():
    workload, experiment = workload_of(
        privacy={"epsilon": 3, "delta": 1e-6},
        windows={"per_unit": 1},
        training={"steps": 100, "batch_size": 100},
        evaluation={"readings": 40_000, "sampled_readings": 4000},
    )
    train, test, model = panel_of(homes(1000)), panel_of(homes(100, seed=1)), workload.build()
    plan = plan_training(experiment.privacy, experiment.training, 1000)
    objective, stream = (
        workload.objective(model, SeriesSplit.from_table(table_of(homes(1000)))),
        SecretStream(b"test"),
    )
    Trainer(objective, plan, experiment.runtime, stream).run()
    trained, untrained = (workload.forecaster(each, 8, CPU) for each in (model, workload.build()))
    figures = headline(Evaluator(untrained, train, test, experiment.evaluation).scores(trained))
    assert figures["crps_vs_untrained"] < 0.98
    assert figures["rmse_vs_mean_profile"] < 1
    assert figures["rmse_vs_seasonal_naive"] < 0.85
    assert figures["gaps_rmse_vs_interpolation"] < 0.9
    assert 0.8 < figures["coverage"] < 0.95


@pytest.mark.parametrize("task", TASK_SHARES)
def test_each_task_hides_distinct_steps_inside_any_window(task):
    for horizon in range(1, 30):
        for context in (max(horizon, 7), 7 * horizon + 3):
            shape = WindowShape(channels=1, period=7, context=context, horizon=horizon)
            uniforms = torch.rand(40, shape.length).index_fill(0, torch.tensor(0), 1 - 1e-6)
            positions = hidden_positions(task, shape, uniforms)
            assert positions.shape == (40, horizon)
            assert (positions.diff() > 0).all()
            assert 0 <= positions.min() <= positions.max() < shape.length


def test_a_missing_reading_is_neither_shown_nor_scored_and_the_truth_is_never_shown():
    workload, _ = workload_of()
    series = homes(6)
    for values in series.values():
        values[::3] = np.nan
    records, (forecaster, model) = workload.records(panel_of(series)), perturbed(workload)
    batch, _ = records.rows(np.arange(6), UnitDraws(SecretStream(b"test"), records.unit_ids))
    assert batch["wanted"].float().mean() == pytest.approx(2 / 3, abs=0.05)
    assert not batch["observed"].gather(2, batch["positions"][:, None]).any()
    scribbled = batch | {
        "values": batch["values"].where(batch["observed"], 1e3),
        "target": batch["target"].where(batch["wanted"], 1e3),
    }
    torch.testing.assert_close(model.module.loss(scribbled), model.module.loss(batch))
    noise = batch["noise"][..., None]
    torch.testing.assert_close(forecaster(scribbled, noise), forecaster(batch, noise))


def test_predictions_follow_the_units_of_the_data():
    forecaster, _ = perturbed(workload_of()[0])
    kwh, wh = (
        completion.forecast(forecaster, panel_of({"a": homes(1)["0-0"] * scale}), 24, Output(20))
        for scale in (1, 1000)
    )
    np.testing.assert_allclose(wh["mean"], 1000 * kwh["mean"], rtol=1e-3)


def test_ddim_with_no_learnt_velocity_shrinks_normal_noise_by_the_known_factor():
    workload, _ = workload_of()
    batch = workload.records(panel_of(homes(1))).example_batch()
    noise = torch.tensor([0.0, 1.0]).expand(*batch["wanted"].shape, 2)
    spreads = []
    for steps in (4, 16):
        mean, samples = workload.build().predict(batch, noise, steps)
        torch.testing.assert_close(samples[..., 0], mean)
        spreads.append((samples[..., 1] - mean) / np.cos(np.pi / 2 / steps) ** steps)
    torch.testing.assert_close(*spreads)


def test_sampling_gives_what_ddim_does_when_it_asks_the_network_at_every_step():
    workload, _ = workload_of()
    batch = workload.records(panel_of(homes(2))).example_batch()
    context, module = summarize(batch, 24), perturbed(workload)[1].module
    noise = torch.randn(*batch["wanted"].shape, 2)
    x, angle = noise[..., 1], torch.tensor(np.pi / 2 / 4)
    for time in (1, 0.75, 0.5, 0.25):  # each step turns (x, v) by the same angle
        v = module.denoiser(x, torch.full((len(x),), float(time)), context)
        x = angle.cos() * x - angle.sin() * v
    samples = module.predict(batch, noise, 4).samples
    torch.testing.assert_close(samples[..., 1], context.base + context.spread * x)


@pytest.mark.parametrize(("frequency", "days"), [("15min", 10), ("6h", 10), ("1d", 70)])
def test_several_channels_train_and_forecast_at_any_frequency(frequency, days):
    workload, experiment = workload_of({"frequency": frequency, "values": ["a", "b", "c"]})
    step = workload.data.frequency
    readings, model = (
        SeriesSplit.from_table(table_of(homes(8, days, channels=3, frequency=step), step)),
        workload.build(),
    )
    panel = workload.panel(readings)
    plan = plan_training(experiment.privacy, experiment.training, 8)
    trainer = Trainer(workload.objective(model, readings), plan, experiment.runtime)
    trainer.run()
    assert trainer.clipper.path == "fast"
    assert trainer.history.columns()["norm/conditioning"][-8:].min() > 0
    table = completion.forecast(workload.forecaster(model, 2, CPU), panel, 10, Output(19))
    assert (table.height, table["mean"].null_count()) == (8 * 3 * 10, 0)
    assert table["time"].min() == datetime(2024, 1, 1) + timedelta(days=days)


def test_every_gap_is_filled_near_the_truth_however_long_and_wherever_it_lies():
    workload, _ = workload_of({"values": ["a", "b"]})
    day = 2 + np.sin(np.arange(24 * 40) * 2 * np.pi / 24)
    truth = np.stack([day, 10 * day[::-1]], 1)
    holed = truth.copy()
    holed[:200], holed[300:303], holed[420:700], holed[-5:] = np.nan, np.nan, np.nan, np.nan
    holed[800:830, 1] = np.nan
    forecaster = workload.forecaster(workload.build(), 2, CPU)
    filled = completion.impute(forecaster, panel_of({"a": holed, "whole": truth}), Output(19))
    steps, channels = np.isnan(holed).nonzero()
    assert filled["time"].to_list() == [datetime(2024, 1, 1) + HOUR * int(step) for step in steps]
    assert filled["channel"].to_list() == ["ab"[channel] for channel in channels]
    assert np.abs(filled["mean"].to_numpy() / truth[steps, channels] - 1).mean() < 0.1


def test_one_held_out_unit_changes_no_others_published_scores():
    workload, _ = workload_of()
    forecaster, series = perturbed(workload)[0], homes(4)
    few, more = (
        unit_scores(forecaster, workload.records(panel_of(each)), SecretStream(b"test"))
        for each in (series, {"huge": np.full((900, 1), 1e9)} | series)
    )
    for metric in few:
        assert few[metric].tolist() == more[metric][1:].tolist()


def test_windows_of_a_single_series_keep_to_the_calendar_and_are_counted_in_the_statement():
    single = {"unit": None, "split": {"train_end": "2024-03-01"}}
    workload, _ = workload_of(single, windows={"stride": "5h"})
    panel = panel_of(homes(1, days=30))
    later = replace(panel, first_steps=panel.first_steps + 3, lengths=panel.lengths - 3)
    starts, later_starts = (workload.records(each).unit_ids for each in (panel, later))
    assert set(later_starts) <= set(starts)
    covering = [
        ((starts <= step) & (step < starts + 192)).sum() for step in starts[0] + np.arange(700)
    ]
    assert workload.unit_facts() == {"unit": "window", "windows_per_reading": max(covering)}


def test_series_shorter_than_a_window_are_refused_on_either_side():
    workload, _ = workload_of()
    with pytest.raises(InputError, match=r"shorter than one window of 8d.*windows\.context"):
        workload.records(panel_of(homes(3, days=7)))
    with pytest.raises(InputError, match="held-out series are shorter"):
        check_scorable(workload.shape, panel_of(homes(3)), panel_of(homes(3, days=7)))
