"""The paid histograms by which a table's features are standardised, and the defaults with them."""

import json

import numpy as np
import polars as pl
import pytest
import torch

from dplib import InputError
from dplib.registry import workload_from
from dplib.stages.dependencies import given
from dplib.workloads.common.arrays.built_in import HISTOGRAMS, standardizer_of
from tests.support.arrays import settings_of, side, train_by_recipe

TABLE = {"kind": "table", "path": "rows.csv", "label": "back", "classes": ["no", "yes"]}
TABLE |= {"numbers": {"cost": [0, 1e5]}, "categories": {"drug": ["a", "b", "c"]}, "unit": "patient"}
PRIVACY = {"epsilon": 3, "delta": 1e-6}


def stays(patients, seed=0):
    """A tenth of the patients have six stays each, and most of the positive labels."""
    random = np.random.default_rng(seed)
    units = np.arange(patients).repeat(np.where(np.arange(patients) % 10, 1, 6))
    units = random.permutation(units)
    cost = pl.Series(random.lognormal(6, 0.5, len(units))).scatter(range(0, len(units), 7), None)
    drug = random.choice(3, len(units), p=[0.9, 0.08, 0.02])
    labels = (random.uniform(size=len(units)) < np.where(units % 10, 0.2, 0.5)).astype(int)
    return side(labels, units, **{"number:cost": cost, "category:drug": drug})


def histograms_of(workload, model, table):
    return workload.objective(model, table).statistics[HISTOGRAMS]


def test_a_unit_adds_one_row_of_norm_at_most_one_and_changes_no_other():
    workload, _ = settings_of(TABLE)
    table, model = stays(30), workload.build()
    extreme = side([1] * 50, [99] * 50, **{"number:cost": [1e9] * 50, "category:drug": [2] * 50})
    few, more = (
        histograms_of(workload, model, rows).by_unit() for rows in (table, table.vstack(extreme))
    )
    assert float(more.norm(dim=1).max()) == pytest.approx(1)
    assert len(more) == len(few) + 1
    assert {*map(tuple, few.tolist())} < {*map(tuple, more.tolist())}


def test_exact_histograms_centre_the_features_and_give_rows_a_norm_of_about_one():
    workload, _ = settings_of(TABLE)
    table, model = stays(2000).unique("unit", maintain_order=True), workload.build()
    histograms = histograms_of(workload, model, table)
    histograms.take(histograms.by_unit().sum(0))
    inputs = workload.inputs(table)
    features = standardizer_of(model)(model.encoder(inputs))[:, :-1]
    assert features.mean(0).abs().max() < 1e-3
    assert 0.4 < features.square().sum(1).mean() <= 1
    assert not features[inputs[:, 1] == 1, :16].any()  # a missing number is at the centre


@pytest.mark.parametrize("noise", [0, 1e6])
def test_histograms_of_mere_noise_leave_a_model_that_works_and_are_taken_once(noise):
    workload, _ = settings_of(TABLE)
    table, model = stays(30), workload.build()
    histograms = histograms_of(workload, model, table)
    exact = histograms.by_unit().sum(0)
    histograms.take_noise(noise)
    histograms.take(noise * torch.randn(len(exact), generator=torch.Generator().manual_seed(0)))
    weights = workload.weights(model)
    assert standardizer_of(model)(model.encoder(workload.inputs(table))).norm(dim=1).max() < 10
    assert 1 <= standardizer_of(model).records <= workload.records_per_unit
    histograms.take(exact)  # as in a warm start
    assert workload.weights(model) == weights


def test_a_risk_is_that_of_a_record_and_not_the_mean_over_units():
    workload, experiment = settings_of(TABLE, privacy=PRIVACY, training={"clip_norm": 3})
    table = stays(3000)
    model = train_by_recipe(workload, experiment, table)
    risk = float(workload.outputs(model, table).softmax(1)[:, 1].mean())
    of_units = table.group_by("unit").agg(pl.col("label").mean())["label"].mean()
    assert of_units + 0.05 < risk == pytest.approx(table["label"].mean(), abs=0.03)
    assert float(standardizer_of(model).records) == pytest.approx(1.5, abs=0.2)


def test_a_rare_class_gets_its_share_within_few_steps():
    workload, experiment = settings_of(TABLE, privacy=PRIVACY, training={"steps": 5})
    table = stays(3000).with_columns(label=(pl.int_range(pl.len()) % 30 == 0).cast(pl.Int64))
    risks = workload.outputs(train_by_recipe(workload, experiment, table), table).softmax(1)
    assert float(risks[:, 1].mean()) == pytest.approx(1 / 30, rel=0.4)


def test_an_unfinished_training_of_an_earlier_dplib_gets_its_model_and_rate():
    earlier = settings_of(TABLE)[1].with_earlier_defaults()
    assert (earlier.model.standardize, earlier.training.learning_rate) == (False, 0.1)


def test_a_stored_config_without_the_key_builds_the_model_that_it_had(tmp_path):
    workload, experiment = settings_of(TABLE, model={"standardize": False})
    config = workload.config()
    assert config["model"] == {"name": "linear", "width": 64, "pieces": 8}
    assert given(experiment)["model"] == {"standardize": False}
    stored = workload_from(config)
    assert HISTOGRAMS not in stored.statistics()
    assert [*stored.build().state_dict()] == ["head.weight", "head.bias"]

    (tmp_path / "config.json").write_text(json.dumps(config))
    assert settings_of(TABLE, init_from=str(tmp_path))[0].config()["model"] == config["model"]


def test_public_records_give_the_histograms_for_nothing():
    dataset = TABLE | {"public_path": "open.csv"}
    workload, _ = settings_of(dataset, pretraining={"steps": 1})
    model = workload.initial_model(stays(50))
    assert HISTOGRAMS not in workload.statistics()
    assert standardizer_of(model).is_fitted


def test_simulated_clients_pay_for_no_histograms():
    dataset, federated = TABLE | {"unit": None}, {"clients": 10}
    assert HISTOGRAMS not in settings_of(dataset, federated=federated)[0].statistics()
    with pytest.raises(InputError, match="cannot pay"):
        settings_of(dataset, federated=federated, model={"standardize": True})


def test_more_units_get_larger_batches_and_the_rate_follows_the_users_own_steps():
    def filled(units, **training):
        _, experiment = settings_of(TABLE, privacy=PRIVACY, training=training)
        return experiment.recipe(units, 0.65).fill(experiment.training, units, 0.65)

    few, many, long = filled(800), filled(80_000), filled(800, steps=400)
    assert 800 <= few.batch_size < many.batch_size
    assert few.steps < many.steps
    assert long.learning_rate == pytest.approx(few.learning_rate / 2)
    assert filled(800, learning_rate=0.3).learning_rate == 0.3
