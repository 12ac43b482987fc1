"""Federated experiments through the real stages, and the settings that are refused."""

import json

import pytest

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.release.folder import verify
from tests.support import stages
from tests.support.workloads import WORKLOADS, every_workload

METERS = WORKLOADS["diffusion"]


@every_workload
def test_any_workload_trains_in_rounds_that_the_ledger_and_statement_agree_on(case, tmp_path):
    training = {"steps": 8, "batch_size": 6, "threshold": "dynamic"}
    params = case.params(federated={"local_steps": 2}, training=training)
    params["datasets"]["records"]["population"] = 6  # no sampling, which is quick to account for
    stages.run(stages.lay_out(tmp_path, case, params, units=12), "train", "diagnose", "release")
    statement, epsilon = verify(tmp_path / "release/main")
    assert (statement.threshold_rule, statement.histogram_steps) == ("dynamic", 1)
    assert statement.federation.server == "trusted"
    assert any("server" in line for line in statement.not_covered)
    rounds = [each.steps for each in statement.mechanisms if not each.statistic]
    assert (len(rounds), sum(rounds)) == (8, 9)
    assert (
        epsilon == statement.epsilon == stages.read(tmp_path, "out/train/main/run.json")["epsilon"]
    )
    [course] = stages.read(tmp_path, "out/diagnose/main/thresholds.json")
    assert course["clip_norm"][-1] == pytest.approx(0.3 * course["clip_norm"][0])


def test_simulated_clients_are_the_unit_for_as_long_as_the_data_is_public(tmp_path):
    case = WORKLOADS["classification"]
    params = case.params(federated={"clients": 10}, training={"steps": 2, "batch_size": 5})
    dataset = params["datasets"]["records"]
    budget, _ = dataset.pop("budget"), dataset.pop("unit")
    dataset |= {"public": True}
    stages.run(stages.lay_out(tmp_path, case, params), "train", "release")
    statement, _ = verify(tmp_path / "release/main")
    assert (statement.unit, statement.population) == ("client", 10)
    assert statement.mechanisms[0].sample_rate == 0.5

    dataset |= {"public": False, "budget": budget}
    del params["experiments"]["main"]["federated"]
    with pytest.raises(InputError, match="another unit"):
        stages.run(stages.prepare(tmp_path, params), "release")


def loaded(folder, arm=None, **keys):
    params = METERS.params(**keys)
    params["experiments"]["arm"] = {"extends": "main"} | (arm or {})
    (folder / "params.yaml").write_text(json.dumps(params))
    return load_params(folder / "params.yaml").experiments["arm"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training": {"threshold": "dp_lac"}}, r"declared public.*public_path.*dp_clac"),
        ({"federated": {"clients": 9}}, "each `unit` of the data set is a client"),
        ({"federated": {"rounds": 9}}, "training.steps"),
        ({"federated": {"local_steps": 2, "local_epochs": 2}}, "not both"),
        ({"federated": None}, "federated is empty"),
        ({"training": {"threshold": {"quantile": 0.9}}}, "no rule reads them"),
        ({"training": {"threshold": "automatic", "clipping": "flat"}}, "way of clipping"),
        ({"privacy": "none", "federated": {}, "training": {"keep_clipping": True}}, "a number"),
    ],
)
def test_settings_that_would_be_ignored_or_unsafe_are_refused(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, **keys)


def test_private_records_are_never_dealt_out_among_made_up_clients(tmp_path):
    params = WORKLOADS["classification"].params(federated={"clients": 10})
    del params["datasets"]["records"]["unit"]
    with pytest.raises(InputError, match="protects nobody"):
        stages.prepare(tmp_path, params)


def test_an_arm_keeps_the_rule_that_it_does_not_name(tmp_path):
    arm = {"training": {"threshold": {"quantile": 0.8}}, "federated": "none"}
    experiment = loaded(tmp_path, arm=arm, federated={}, training={"threshold": "quantile"})
    assert (experiment.training.threshold.rule, experiment.federated) == ("quantile", None)
