"""Check params.yaml, and give each stage a small file that changes only when its settings do.

The files hold the keys that the user set, and no defaults, so that an upgrade trains nothing again.
Each is made by leaving keys out, so that a new key reruns a stage unless it is known not to matter.
"""

import sys
from pathlib import Path
from typing import Any

from dplib.files import read_json, write_json
from dplib.params.loading import Params, load_params
from dplib.workspace.dependencies import given, in_order, training_settings
from dplib.workspace.paths import DATA, out

_CHECKED = out("plan") / "params.json"
_AFTER_READING = {"split", "public", "public_records", "keep", "padding", "rotation"}


def main() -> None:
    params = load_params()
    write_json(_CHECKED, given(params))
    for name, dataset in params.datasets.items():
        if not all(Path(path).absolute().is_relative_to(DATA.absolute()) for path in dataset.paths):
            print(
                f"warning: {name} is outside {DATA}/, so DVC misses changes to it", file=sys.stderr
            )
        ignored = {"extends", "population", "budget", "unconfirmed"}
        _write("ingest", name, given(dataset, exclude=ignored | _AFTER_READING))
        _write("validate", name, given(dataset, exclude=ignored | {"path"}))
    write_json(out("plan") / "fingerprint.json", in_order(_links(params)))
    for name, experiment in params.experiments.items():
        dataset = params.datasets[experiment.dataset]
        _write("train", name, training_settings(params, name))
        described = given(dataset, exclude={"extends", "path", "budget", "unconfirmed"})
        _write("evaluate", name, described | given(experiment, include={"evaluation"}))
        described |= given(dataset, include={"unconfirmed"})
        _write("release", name, described | given(experiment, include={"release", "require"}))


def planned() -> Params:
    """The settings that this stage checked, for the stages after it."""
    return Params.model_validate(read_json(_CHECKED))


def _links(params: Params) -> dict[str, Any]:
    """Which data each training reads, and which data no public file may overlap."""
    reads = {
        name: [experiment.dataset, experiment.reads_public(params.datasets[experiment.dataset])]
        for name, experiment in params.experiments.items()
    }
    private = {name: dataset.paths for name, dataset in params.datasets.items() if dataset.budget}
    return {"reads": reads, "private": private}


def _write(stage: str, name: str, settings: dict[str, Any]) -> None:
    write_json(out("plan", stage) / f"{name}.json", in_order(settings))
