"""The classifiers of the shipped params.yaml, trained on the shipped samples."""

import pytest
from ruamel.yaml import YAML

from dplib.data.simulated import samples
from tests.manual import ROOT
from tests.support import stages


@pytest.mark.parametrize("name", ["digits", pytest.param("sorter", marks=pytest.mark.slow)])
def test_no_class_is_given_up(name, tmp_path, monkeypatch):
    shipped = YAML(typ="safe").load(ROOT / "params.yaml")
    experiment = shipped["experiments"][name]
    experiment["evaluation"] = {"attack_records": 0, "fairness": {"gradient_units": 0}}
    experiment["evaluation"] |= {"robustness": {"records": 0}} if name == "digits" else {}
    datasets = {experiment["dataset"]: shipped["datasets"][experiment["dataset"]]}
    monkeypatch.setattr(samples, "HOUSEHOLDS", 1)
    samples.write_samples(tmp_path / "data")
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    stages.prepare(tmp_path, {"datasets": datasets, "experiments": {"main": experiment}})
    stages.run(tmp_path, "train", "evaluate")
    metrics = stages.read(tmp_path, "out/evaluate/main/metrics.json")
    assert metrics["classes_never_right"] == 0
    assert metrics["worst_class_accuracy"] > 0.25
