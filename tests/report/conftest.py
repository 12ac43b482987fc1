from contextlib import chdir
from functools import partial

import pytest

from dplib.stages.plan import planned
from dplib.stages.results import dataset_results, experiment_results
from tests.report.arms import made_up
from tests.support import stages
from tests.support.workloads import Case, note_rows, write_csv

CLASSES = {"low": "<b>low</b>", "high": "$high^{$"}
DATASET = {
    "kind": "text",
    "path": "data/records.csv",
    "input": "facts",
    "label": "urgency",
    "classes": [*CLASSES.values()],
    "public": True,
    "public_records": 20,
}
EXPERIMENT = {
    "workload": "classification",
    "repeats": 2,
    "model": {"pretrained": "none", "fresh": {"width": 8, "depth": 1}, "max_input_tokens": 16},
    "federated": {"clients": 20, "local_learning_rate": 0.5},
    "training": {"steps": 3, "batch_size": 6},
    "evaluation": {"attack_records": 0},
}


def write_labelled(path):
    rows = ([f"<i>{n} {row[1]}", CLASSES[row[3]]] for n, row in enumerate(note_rows(60)))
    write_csv(path, rows, "facts,urgency")


@pytest.fixture(scope="package")
def federated(tmp_path_factory):
    """The data sets and the one result of a classifier that DP-LAC trained twice."""
    case = Case(EXPERIMENT, DATASET, write_labelled)
    folder = stages.lay_out(tmp_path_factory.mktemp("federated"), case)
    stages.run(folder, "train", "diagnose", "evaluate", "release")
    with chdir(folder):
        return dataset_results(planned()), *experiment_results(planned())


@pytest.fixture
def made(federated):
    """A maker of arms with made-up groups and attacks."""
    return partial(made_up, federated[1])


@pytest.fixture
def undrawn(monkeypatch):
    """Pages without pictures, which take most of the time. It lists the plots on them."""
    plots = []
    monkeypatch.setattr("dplib.report.page.draw", lambda plot: plots.append(plot) or "")
    return plots
