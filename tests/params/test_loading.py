import re
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import ValidationError

from dplib.errors import InputError
from dplib.params.loading import Params, load_params
from dplib.params.training import Privacy
from dplib.workloads.diffusion.config import Windows

ROOT = Path(__file__).parents[2]
LEAST = """
datasets:
  homes:
    kind: series
    path: data/homes.csv.gz
    unit: meter_id
    time: timestamp
    values: [kwh]
    frequency: 1h
    population: 500
    budget: {epsilon: 10, delta: 1e-5}
experiments:
  main:
    dataset: homes
    workload: diffusion
    privacy: {epsilon: 3, delta: 1.0e-6}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "params.yaml").write_bytes(text.encode())
        return load_params(tmp_path / "params.yaml")

    return load


def test_the_least_params_are_enough_and_are_frozen(load):
    params = load(LEAST)
    assert params.datasets["homes"].budget.delta == 1e-5
    with pytest.raises(ValidationError):
        params.experiments["main"].privacy.epsilon = 30


def test_a_file_as_windows_saves_it_reads_the_same(load):
    assert load("\ufeff" + LEAST.replace("\n", "\r\n").replace("1h", "60 Min")) == load(LEAST)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_an_encoding_that_dvc_refuses_is_refused_here_too(tmp_path, encoding):
    (tmp_path / "params.yaml").write_bytes(f"# für alle{LEAST}".encode(encoding))
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_params(tmp_path / "params.yaml")


def test_choices_may_be_typed_in_any_case_and_column_names_keep_theirs(load):
    typed = LEAST.replace("series", "Series").replace("diffusion", "DIFFUSION")
    assert load(typed) == load(LEAST)
    assert load(LEAST.replace("meter_id", "Meter")).datasets["homes"].unit == "Meter"


@pytest.mark.parametrize("bad", [".nan", ".inf", "0", "-1", "true", "null", "nan", "lots"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("epsilon: 3", "epsilon: {}"),
        ("epsilon: 3", "noise_multiplier: {}"),
        ("delta: 1.0e-6", "delta: {}"),
        ("epsilon: 10", "epsilon: {}"),
        ("delta: 1e-5", "delta: {}"),
        ("population: 500", "population: {}"),
        ("workload: diffusion", "workload: diffusion\n    training:\n      clip_norm: {}"),
    ],
)
def test_unusable_privacy_settings_are_refused_by_name(load, old, new, bad):
    key = re.findall(r"(\w+): \{\}", new)[0]
    with pytest.raises(InputError, match=key):
        load(LEAST.replace(old, new.format(bad)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epsilon: 3", "epsilom: 3", "privacy: unknown key 'epsilom'; did you mean 'epsilon'"),
        ("experiments:", "Experiments:", "did you mean 'experiments'"),
        ("dataset: homes", "dataset: home", "did you mean 'homes'"),
        ("{epsilon: 3, delta: 1.0e-6}", "", "or the word none"),
        ("{epsilon: 3, delta: 1.0e-6}", "false", "or the word none"),
        ("    privacy: {epsilon: 3, delta: 1.0e-6}", "", "privacy is required"),
        ("epsilon: 3,", "epsilon: 3, noise_multiplier: 1,", "not both"),
        ("    budget: {epsilon: 10, delta: 1e-5}", "", "either a budget"),
        ("    unit: meter_id", "", "who is protected"),
        ("  main:", "  a/../b:", "a name has"),
        ("frequency: 1h", "frequency: 7h", "divide a day"),
        ("workload: diffusion", "workload: difusion", "did you mean 'diffusion'"),
        ("workload: diffusion", "workload: diffusion\n    windows: {horizon: 90min}", "multiple"),
        ("workload: diffusion", "workload: diffusion\n    extends: main", "circle"),
        ("population: 500", "population: 500\n    population: 5", "duplicate key"),
        ("    unit: meter_id", "    split: {train_end: 2024-01-01}", "train_end: DVC cannot read"),
        ("    kind", "\tkind", "not valid YAML in line 4.*spaces in place of tabs"),
        ("data/homes.csv.gz", '"C:\\Users\\homes.csv"', "line 5.*in place of backslashes"),
        ("data/homes.csv.gz", "*.csv", "line 5.*put quotes around"),
        ("[kwh]", "[2024-01-01]", "values.0: DVC cannot read"),
        ("[kwh]", "[2024-13-45]", "put quotes around dates"),
        ("[kwh]", "&all [*all]", "in place of YAML anchors"),
        ("[kwh]", "[kwh]\0", "control characters"),
        ("[kwh]", "[007]", "reads this as 7, and not as text"),
        ("  main:", "  2024:", "reads this as 2024, and not as text"),  # DVC would leave it out
        ("  main:", "  a; touch x:", "a name has"),
        ("population: 500", "population: 500\n    unconfirmed: [size]", "no key 'size'"),
        (LEAST, "", "two blocks"),
    ],
)
def test_a_mistake_is_named(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(LEAST.replace(old, new))


def test_an_arm_inherits_all_that_it_does_not_set(load):
    arms = """    training: {steps: 7, batch_size: 9}
  noisy: {extends: main, privacy: {noise_multiplier: 2}, training: {steps: 8}}
  twin: {extends: noisy, privacy: none}
"""
    params = load(LEAST + arms)
    _, noisy, twin = params.experiments.values()
    assert noisy.privacy == Privacy(noise_multiplier=2, delta=1e-6)
    assert (twin.privacy, twin.training.steps, twin.training.batch_size) == (None, 8, 9)
    assert Params.model_validate(params.model_dump(mode="json", exclude_unset=True)) == params


@pytest.mark.parametrize(
    ("minutes", "steps"), [(60, (168, 24, 1)), (15, (672, 96, 1)), (1440, (49, 7, 1))]
)
def test_windows_scale_with_the_frequency(minutes, steps):
    assert Windows().steps(timedelta(minutes=minutes)) == steps


@pytest.mark.parametrize("path", [ROOT / "params.yaml", *ROOT.glob("recipes/*.yaml")], ids=str)
def test_shipped_params_have_a_private_main_experiment(path):
    privacy = load_params(path).experiments["main"].privacy
    by_noise = path.stem in ("two-patch", "two-patch-study", "cifar10-study")  # as their paper is
    assert privacy.noise_multiplier if by_noise else privacy.epsilon <= 8
