import json

from dplib.params.loading import load_params
from dplib.workspace.layout import _leave_out_text
from tests.support.workloads import METERS, NOTES


def test_every_text_data_set_is_left_out_with_its_experiments_and_their_arms(tmp_path):
    experiments = {
        "main": {"dataset": "homes", "workload": "diffusion", "privacy": "none"},
        "twin": {"extends": "main"},
        "write": {"dataset": "a", "workload": "generation", "privacy": "none"},
        "arm": {"extends": "write"},
        "other": {"extends": "arm", "dataset": "b"},
    }
    datasets = {"a": NOTES, "homes": METERS, "b": NOTES}
    path = tmp_path / "params.yaml"
    path.write_text(json.dumps({"datasets": datasets, "experiments": experiments}))
    _leave_out_text(path)
    left = load_params(path)
    assert ([*left.datasets], [*left.experiments]) == (["homes"], ["main", "twin"])
