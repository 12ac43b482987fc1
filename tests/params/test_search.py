"""What `search` may list, and what it leaves alone."""

import json

import pytest

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.params.recipes import Recipe
from dplib.params.search import candidates_of, with_candidate
from dplib.stages.dependencies import training_settings, with_defaults
from tests.support.workloads import WORKLOADS

RATE = "training.learning_rate"
SEARCH = {RATE: [0.1, 1]}


@pytest.fixture
def load(tmp_path):
    def load(params):
        (tmp_path / "params.yaml").write_text(json.dumps(params))
        return load_params(tmp_path / "params.yaml")

    return load


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"search": {"training.steps": [10, 20]}}, "training.steps cannot be searched"),
        ({"search": {"model.width": [4, 8]}}, "model.width cannot be searched"),
        ({"search": {"learning_rate": [1, 2]}}, f"did you mean '{RATE}'"),
        ({"search": {"training": {"ema": [0, 0.5]}}}, "like `training.ema`"),
        ({"search": [0.1, 1]}, "should be like"),
        ({"search": {RATE: 0.1}}, "two or more values"),
        ({"search": {RATE: [0.1, -1]}}, "greater than 0"),
        ({"search": {RATE: [1, 1.0]}}, "a value twice"),
        ({"search": {"training.clip_norm": [1, "auto"]}}, "should list numbers"),
        ({"search": {RATE: [*range(1, 10)], "training.ema": [0, 0.5]}}, "makes 18; list at most"),
        ({"search": SEARCH, "runtime": {"processes": 2}}, "remove `runtime.processes`"),
    ],
)
def test_a_search_that_cannot_run_is_refused_with_the_remedy(load, keys, said):
    with pytest.raises(InputError, match=said):
        load(WORKLOADS["table"].params(**keys))


def test_a_single_series_has_nobody_to_score_a_search(load):
    params = WORKLOADS["diffusion"].params(search=SEARCH, training={})
    series = {"kind": "series", "path": "a.csv", "time": "time", "values": ["kwh"], "public": True}
    with pytest.raises(InputError, match="a single series has none"):
        load(params | {"datasets": {"records": series}})


def test_an_arm_that_ends_the_search_has_the_keys_of_an_experiment_that_never_had_one(load):
    params = WORKLOADS["table"].params(search=SEARCH)
    params["experiments"] |= {
        "off": {"extends": "main", "search": "none"},
        "fixed": {"extends": "main", "training": {"learning_rate": 0.5}},
    }
    searching, plain = load(params), load(WORKLOADS["table"].params())
    for keys in (training_settings, with_defaults):
        assert keys(searching, "off") == keys(plain, "main") != keys(searching, "main")
        assert "search" not in keys(plain, "main") | keys(searching, "fixed")


def test_a_searched_key_counts_as_the_users_own_for_a_recipe(load):
    search = {"training.clip_norm": [1, 4]}
    experiment = load(WORKLOADS["table"].params(search=search)).experiments["main"]
    recipe = Recipe({"optimizer": "sgd", "clip_norm": 9}, tau=1)
    low, high = (
        recipe.fill(with_candidate(experiment.training, each), units=600, mu=1)
        for each in candidates_of(experiment.search)
    )
    assert (low.clip_norm, high.clip_norm, low.learning_rate / high.learning_rate) == (1, 4, 4)
