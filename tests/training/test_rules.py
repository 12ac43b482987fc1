"""Each rule against its formula, and against what it promises."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from dplib.evaluation.diagnostics import clipped_share, threshold_warnings
from dplib.params.training import Threshold
from dplib.training.adaptive_clipping.histogram import BINS, histogram_counts
from dplib.training.adaptive_clipping.rules import DpLac, State
from dplib.training.checkpoints import load_state_dict, state_dict
from tests.training import clients
from tests.training.clients import RULES, rows_of, squared_error, trainer_of, weights_of

FROZEN = {"learning_rate": 1e-12, "federated": {}}
NOISE = {"noise_multiplier": 1.9}


def trained(count=1000, **keys):
    settings = {"population": count, "batch_size": 100, "privacy": NOISE} | keys
    trainer = trainer_of(*rows_of(count), **settings)
    trainer.run()
    return trainer


def follow(losses, **settings):
    rule, thresholds = DpLac(Threshold(**settings), len(losses), State(8, 8)), []
    for step, loss in enumerate(losses):
        rule.advance(step, loss)
        thresholds.append(rule.state.clip_norm)
    return thresholds


def test_dp_lac_falls_with_the_loss_and_never_rises():
    assert follow([2, 1, 0.5]) == [8, 4, 2]
    assert follow([2, 1, 2, 1]) == [8, 4, 4, 2]
    assert follow([2, 1, 2, 1], ratchet=False) == [8, 4, 4, 4]
    assert follow([2, 1e-9, 1e-12], floor=0.25) == [8, 2, 2]
    for unusable in (0, -1, math.inf, math.nan):
        assert follow([2, unusable, 1, 0.5]) == [8, 8, 8, 4]


def test_dp_lac_reads_the_public_loss_of_each_model_in_turn():
    record = trained(steps=8, federated={}, threshold={"validation_units": 60}).threshold.record()
    loss, expected = record["public_loss"], [record["clip_norm"][0]]
    assert loss[0] == pytest.approx(rows_of(20, seed=9)[0]["y"].square().mean().item())
    for before, after in pairwise(loss):
        expected.append(expected[-1] * min(1, after / before))
    assert record["clip_norm"] == pytest.approx(expected)
    assert expected[-1] < 0.6 * expected[0]


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.1])
def test_the_histogram_starts_at_the_size_of_the_updates(rate):
    trainer = trained(steps=1, federated={"local_learning_rate": rate})
    typical = trainer.history.columns()["norm/model"].median()
    record = trainer.threshold.record()
    assert 1 / 2.5 < record["clip_norm"][0] / typical < 2.5
    assert not threshold_warnings(record)


def test_clients_that_overshoot_vote_for_a_quarter_of_their_norm():
    unlimited = {"noise_limit": "none"}
    trainer = trained(steps=1, federated={"local_learning_rate": 30}, threshold=unlimited)
    typical = trainer.history.columns()["norm/model"].median()
    assert 1 / 10 < trainer.threshold.record()["clip_norm"][0] / typical < 1 / 2


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_central_threshold_is_in_the_units_of_a_gradient(optimizer):
    model = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Linear(4, 1)).double()
    trainer = trained(steps=1, clip_norm="auto", optimizer=optimizer, model=model)
    typical = trainer.history.columns()["norm/model"].median()
    assert 1 / 2.5 < trainer.threshold.record()["clip_norm"][0] / typical < 2.5


def test_each_value_is_one_vote_for_the_nearest_bin_in_log_scale():
    counts = histogram_counts(torch.tensor([1.4, 1.42, 1e-30, 1e30, 0, -1, math.nan, math.inf]))
    assert BINS[counts > 0].tolist() == [2**-10, 1, 2, 2**10]
    assert counts.sum() == 4


@pytest.mark.parametrize("quantile", [0.5, 0.8])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_the_quantile_rule_reaches_its_target_from_far_away(factor, quantile):
    data, _ = rows_of(1000)
    inputs = torch.cat([data["x"], torch.ones(3000, 1)], 1)
    norms = (0.1 * 2 * data["y"][:, None] * inputs).view(1000, 3, -1).mean(1).norm(dim=1)
    target, rule = norms.quantile(quantile).item(), {"rule": "quantile", "quantile": quantile}
    trainer = trained(steps=200, clip_norm=factor * target, threshold=rule, **FROZEN)
    assert np.mean(trainer.threshold.record()["clip_norm"][-20:]) == pytest.approx(target, rel=0.1)
    history = {name: column.numpy() for name, column in trainer.history.columns().items()}
    assert np.mean(clipped_share(history, 200)[-20:]) == pytest.approx(1 - quantile, abs=0.06)


@pytest.mark.parametrize("rate", [0.05, 0.6])
def test_the_quantile_rule_moves_at_its_rate(rate):
    rule, privacy = {"rule": "quantile", "quantile_rate": rate}, {"noise_multiplier": 0.5}
    settings = {"count": 1000, "batch_size": 1000, "privacy": privacy} | FROZEN
    record = trained(steps=1, clip_norm=1e6, threshold=rule, **settings).threshold.record()
    # No unit is clipped, so b - gamma is 1/2, with noise of deviation 1/20.
    assert math.log(record["clip_norm"][1] / 1e6) / -rate == pytest.approx(0.5, abs=0.15)


def test_the_dynamic_rule_falls_geometrically_to_its_clip_decay():
    rule = {"rule": "dynamic", "clip_decay": 1 / 16}
    record = trained(steps=4, clip_norm=8, threshold=rule).threshold.record()
    assert record["clip_norm"] == pytest.approx([8, 4, 2, 1, 0.5])


def test_dp_clac_keeps_its_threshold_on_a_frozen_model_where_a_ratchet_would_not():
    kept, ratcheted = (
        trained(
            steps=200, threshold={"rule": "dp_clac", "ratchet": each}, **FROZEN
        ).threshold.record()
        for each in (None, True)
    )
    assert kept["clip_norm"][-1] > 0.6 * kept["clip_norm"][0]
    exact = rows_of(1000)[0]["y"].square().mean()
    assert 0.8 < np.mean(kept["noised_loss"][100:-1]) / exact < 1.05
    assert not threshold_warnings(kept)
    assert ratcheted["clip_norm"][-1] == 0.01 * ratcheted["clip_norm"][0]
    assert "floor" in threshold_warnings(ratcheted)[0]


def test_dp_clac_follows_a_loss_that_does_fall():
    trainer = trained(steps=30, batch_size=1000, federated={}, threshold="dp_clac")
    data, thresholds = rows_of(1000)[0], trainer.threshold.record()["clip_norm"]
    fall = squared_error(trainer.model, data).mean() / data["y"].square().mean()
    assert thresholds[-1] / thresholds[0] == pytest.approx(fall.item(), rel=0.15)
    assert fall < 0.5


def test_the_dynamic_threshold_decays_geometrically():
    record = trained(steps=4, clip_norm=8, threshold="dynamic").threshold.record()
    assert record["clip_norm"] == pytest.approx([8 * 0.3 ** (t / 4) for t in range(5)])


def test_automatic_clipping_normalises_every_update():
    history = trained(steps=1, clip_norm=2, threshold="automatic", **FROZEN).history.columns()
    assert history["kept"].numpy() == pytest.approx((2 / (history["norm/model"] + 0.01)).numpy())


def test_a_small_batch_and_a_vote_off_the_grid_are_warned_of():
    small = trained(steps=1, batch_size=4, federated={})
    assert "too few for the histogram" in small.plan.warnings()[0]
    assert "may be chance" in threshold_warnings(small.threshold.record())[0]
    tiny = trained(steps=1, federated={"local_learning_rate": 1e-6})
    assert not tiny.plan.warnings()
    assert "end bin" in threshold_warnings(tiny.threshold.record())[0]


@pytest.mark.parametrize("rule", RULES)
def test_a_training_continues_from_any_step_as_if_never_stopped(rule):
    settings = {"population": 20, "batch_size": 10, "steps": 3, "privacy": NOISE}
    settings |= {"federated": {}, "threshold": rule}
    whole = trainer_of(*rows_of(20), **settings)
    whole.run()
    state = None
    for _ in range(whole.mechanism.steps):
        resumed = trainer_of(*rows_of(20), **settings)
        if state:
            load_state_dict(resumed, state)
        resumed.step()
        state = {name: each.clone() for name, each in state_dict(resumed).items()}
    assert resumed.threshold.record() == whole.threshold.record()
    assert torch.equal(weights_of(resumed.model), weights_of(whole.model))


def test_clients_vote_lower_where_the_noise_would_drown_their_update():
    def mean_vote(relative_noise):
        return votes_of(relative_noise, threshold={"noise_limit": "none"}) @ BINS.log2() / 100

    assert mean_vote(0) - 2.1 < mean_vote(30) < mean_vote(0) - 1.5


def votes_of(relative_noise, rate=0.1, data=None, **keys):
    """The exact votes of 100 clients."""
    keys |= {"population": 100, "privacy": NOISE, "federated": {"local_learning_rate": rate}}
    trainer = trainer_of(*data or rows_of(100), **keys)
    return trainer.executor.votes(np.arange(100), trainer.stream, "threshold", relative_noise)


@pytest.mark.parametrize(
    ("keys", "gain"),
    [
        ({"steps": 100}, 10),
        ({"steps": 1600}, 40),
        ({"steps": 100, "learning_rate": 2, "momentum": 0.75}, 80),
        ({"steps": 100, "threshold": {"noise_limit": 33}}, 10),
    ],
)
def test_a_huge_local_rate_starts_where_the_noise_of_the_run_reaches_its_limit(keys, gain):
    # Each weight meets one row, so noise of deviation s raises a loss of 1 by about 2 s^2.
    rows = {"x": torch.eye(6).double().repeat(100, 1), "y": torch.ones(600).double()}
    data = rows, torch.arange(600) // 6
    limit = keys.get("threshold", {}).get("noise_limit", 3)
    highest = math.sqrt((limit - 1) / 2) / (gain * 0.01)
    for rate in (1e3, 1e5):
        votes = votes_of(0.01, rate, data, **keys)
        assert votes.sum() == 100
        assert highest / 2 < 2 ** (votes @ BINS.log2() / 100) < highest


def test_the_limit_on_noise_saves_a_training_with_a_huge_local_rate():
    def final_loss(**threshold):
        keys = {"steps": 30, "threshold": {"rule": "fixed"} | threshold}
        trainer = trained(federated={"local_learning_rate": 1000}, **keys)
        return trainer.threshold.record()["public_loss"][-1]

    assert final_loss() < final_loss(noise_limit="none") / 100


@pytest.mark.parametrize("keys", [{"rate": 0.01}, {"rate": 1e3, "optimizer": "adam"}])
def test_the_limit_on_noise_leaves_small_updates_and_an_adam_server_alone(keys):
    unlimited = votes_of(0.02, threshold={"noise_limit": "none"}, **keys)
    assert torch.equal(votes_of(0.02, **keys), unlimited)


def test_the_default_limit_on_noise_changes_no_key_of_a_paid_model():
    assert "noise_limit" not in Threshold().model_dump()
    assert Threshold(noise_limit="none").model_dump()["noise_limit"] is None


def test_the_public_loss_is_taken_without_dropout_which_training_keeps():
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(6, 1)).double()
    trainer = trained(steps=1, model=model, **FROZEN)
    assert model[0].training
    expected = squared_error(model.eval(), rows_of(20, seed=9)[0]).mean().item()
    assert trainer.threshold.record()["public_loss"] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("rule", ["dp_lac", "dp_clac"])
def test_a_negative_loss_leaves_the_threshold_alone_with_a_warning(rule, monkeypatch):
    monkeypatch.setattr(clients, "squared_error", lambda *given: squared_error(*given) - 5)
    record = trained(steps=9, clip_norm=1, threshold=rule).threshold.record()
    assert record["clip_norm"] == [1] * 10
    assert any("reached zero" in each for each in threshold_warnings(record))
