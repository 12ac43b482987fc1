"""Check params.yaml, and give each stage a small file that changes only when its settings do.

The files hold the keys that the user set, and no defaults, so that an upgrade trains nothing again.
Each is made by leaving keys out, so that a new key reruns a stage unless it is known not to matter.
"""

import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dplib.files import read_json, write_json
from dplib.params.loading import Params, load_params
from dplib.workspace.paths import DATA, out
from tasks.trained import SHAPING_THE_MODEL

_CHECKED = out("plan") / "params.json"
_AFTER_READING = {"split", "public", "public_records", "keep", "padding", "rotation"}
_NOT_TRAINING = {"dataset", "extends", "study", "runtime", "evaluation", "release", "require"}


def main() -> None:
    params = load_params()
    write_json(_CHECKED, _given(params))
    for name, dataset in params.datasets.items():
        if not all(Path(path).absolute().is_relative_to(DATA.absolute()) for path in dataset.paths):
            print(
                f"warning: {name} is outside {DATA}/, so DVC misses changes to it", file=sys.stderr
            )
        ignored = {"extends", "population", "budget"}
        _write("ingest", name, _given(dataset, exclude=ignored | _AFTER_READING))
        _write("validate", name, _given(dataset, exclude=ignored | {"path"}))
    write_json(out("plan") / "fingerprint.json", _sorted(_links(params)))
    for name, experiment in params.experiments.items():
        dataset = params.datasets[experiment.dataset]
        # The rest of a data set's keys reach training through the digest of its values.
        size = _given(dataset, include={"population": True, "split": {"test_fraction"}})
        size |= _given(dataset, include=SHAPING_THE_MODEL)
        training = _given(experiment, exclude=_NOT_TRAINING)
        _write("train", name, training | {key: value for key, value in size.items() if value})
        described = _given(dataset, exclude={"extends", "path", "budget"})
        _write("evaluate", name, described | _given(experiment, include={"evaluation"}))
        _write("release", name, described | _given(experiment, include={"release", "require"}))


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


def _given(settings: BaseModel, **selection: Any) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True, **selection)


def _write(stage: str, name: str, settings: dict[str, Any]) -> None:
    write_json(out("plan", stage) / f"{name}.json", _sorted(settings))


def _sorted(value: Any) -> Any:
    """Keys in one order, whatever order the user, or a later dplib, has them in."""
    return {key: _sorted(value[key]) for key in sorted(value)} if isinstance(value, dict) else value
