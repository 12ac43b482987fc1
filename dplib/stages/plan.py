"""Check params.yaml, and give each stage a small file that changes only when its settings do.

The files hold the keys that the user set, and no defaults, so that an upgrade trains nothing again.
Each is made by leaving keys out, so that a new key reruns a stage unless it is known not to matter.
"""

from functools import cache
from pathlib import Path
from typing import Any

from dplib import clock
from dplib.files import read_json, write_json
from dplib.own_code import code_of
from dplib.params.loading import Params, load_params
from dplib.stages.dependencies import CHOICES, given, in_order, training_settings
from dplib.stages.predict import PREDICT_PLAN
from dplib.stages.trained import keep_training
from dplib.workspace.paths import close_private_files, out
from dplib.workspace.sources import (
    CALENDAR,
    OWN_CODE,
    TO_PREDICT,
    check_links,
    check_side_files,
    content_digest,
    follows_calendar,
    is_unwatched,
    list_watched,
    signature,
    signatures_to_predict,
)
from dplib.workspace.stamp import read_stamp

LEDGER = "_ledger"  # in place of a data set's name, for a retry of `fingerprint`
_CHECKED = out("plan") / "params.json"
_AFTER_READING = {"split", "public", "public_records", "keep", "padding", "rotation"}
_FOR_RELEASE = {"unconfirmed", "paid_schema"}
_SCHEDULING = {"retrain", "warm_start", "release"}
_NOT_READING = {"extends", "population", "budget", "span", *_FOR_RELEASE}


def watch(name: str) -> None:
    """Note the state of a data set's files, or the date, so that `plan` runs if it has changed."""
    params = load_params()
    dataset = params.datasets.get(name)  # the list may be that of earlier settings
    state: object = dataset and signature(dataset)
    if name == OWN_CODE:
        workloads = sorted({experiment.workload for experiment in params.experiments.values()})
        state = {workload: code_of(workload) for workload in workloads}
    if name == TO_PREDICT:
        state = signatures_to_predict(params)
    elif name == CALENDAR:
        state = str(clock.today())
    write_json(out("watch") / f"{name}.json", state)


def plan() -> None:
    """Run before DVC versions data/, or clears the folder of any training."""
    params = load_params()
    check_links(params)
    check_side_files(params)
    close_private_files()
    list_watched(params)
    write_json(_CHECKED, given(params))
    for name in params.datasets:
        for stage, settings in reading_settings(params, name).items():
            _write(stage, name, settings)
    write_json(out("plan") / "fingerprint.json", in_order(_links(params)))
    write_json(PREDICT_PLAN, _predictions(params))
    for name, experiment in params.experiments.items():
        keep_training(name)
        dataset = params.datasets[experiment.dataset]
        _write("train", name, training_settings(params, name))
        described = given(dataset, exclude={"extends", "path", "budget", *_FOR_RELEASE})
        if code := code_of(experiment.workload):  # an edit must not reach `train`, which pays
            described["code"] = code
        described |= given(experiment, include=CHOICES)
        _write("evaluate", name, described | given(experiment, include={"evaluation"}))
        described |= given(dataset, include=_FOR_RELEASE)
        _write("release", name, described | given(experiment, include={"release", "require"}))


def planned() -> Params:
    """The settings that this stage checked, for the stages after it."""
    return Params.model_validate(read_json(_CHECKED))


def reading_settings(params: Params, name: str) -> dict[str, dict[str, Any]]:
    """What the `ingest` and `validate` stages of a data set depend on."""
    dataset = params.datasets[name]
    ingest = given(dataset, exclude=_NOT_READING | _AFTER_READING)
    if is_unwatched(dataset):
        ingest["files"] = signature(dataset)
    if retry_note(name).is_file():
        ingest["retry"] = read_json(retry_note(name))
    if erased := _erased_digest(params, name):
        ingest["erased"] = erased
    return {"ingest": ingest, "validate": given(dataset, exclude=_NOT_READING | {"path"})}


def _erased_digest(params: Params, name: str) -> str | None:
    if not read_stamp().erasure:
        return None
    from dplib.workspace.erasures import erased_units  # which loads polars

    return erased.digest if (erased := erased_units(params, name)) else None


def retry_note(name: str) -> Path:
    """A file whose change has a data set read again."""
    return out("watch") / f"{name}.retry"


def _links(params: Params) -> dict[str, Any]:
    """Which data each training reads, which no public file may overlap, and what is due again."""
    reads = {
        name: [experiment.dataset, experiment.reads_public(params.datasets[experiment.dataset])]
        for name, experiment in params.experiments.items()
    }
    private = {name: dataset.paths for name, dataset in params.datasets.items() if dataset.budget}
    scheduled = {
        name: [training_settings(params, name), given(experiment, include=_SCHEDULING)]
        for name, experiment in params.experiments.items()
        if experiment.dataset in private
    }
    return {
        "reads": reads,
        "private": private,
        "retrain": read_stamp().retrain,
        "scheduled": scheduled,
        "datasets": {name: given(params.datasets[name]) for name in private},
        "retry": retry_note(LEDGER).is_file() and read_json(retry_note(LEDGER)),
        "today": follows_calendar(params) and str(clock.today()),
    }


def _predictions(params: Params) -> dict[str, Any]:
    """For each file that the `predict` stage writes, all that it depends on but the release."""
    digest, requests = cache(content_digest), {}
    for name, experiment in params.experiments.items():
        dataset = params.datasets[experiment.dataset]
        for entry in (each.with_groups_of(dataset) for each in experiment.predict):
            is_own = entry.path == dataset.path  # whose spelling may be newer than the release's
            request = requests[(out("predict", name) / entry.output_name).as_posix()] = {
                "experiment": name,
                "path": entry.path,
                "options": entry.options,
                "format": dataset.format.model_dump(mode="json") if is_own else {},
                "files": digest(entry.path, dataset.sibling_files),
                "erased": _erased_digest(params, experiment.dataset),
                "code": [experiment.workload, code_of(experiment.workload)],
            }
            if paths := (*dataset.side_paths, *entry.side_paths):
                files = getattr(dataset, "side_files", ())
                request["covariates"] = [each.model_dump(mode="json") for each in files]
                request["files"] = [*map(digest, (entry.path, *paths))]
    return requests


def _write(stage: str, name: str, settings: dict[str, Any]) -> None:
    write_json(out("plan", stage) / f"{name}.json", in_order(settings))
