"""Reserve budget, and train one experiment under the reservation."""

import subprocess
import sys
import time
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from ruamel.yaml import YAML

from dplib.files import json_bytes, replace_folder
from dplib.privacy.budget import Cost
from dplib.privacy.clipping import keep_freed_memory
from dplib.privacy.ledger import Request
from dplib.privacy.mechanism import SampledGaussian
from dplib.report.words import describe_training
from dplib.series.evaluation import check_scorable
from dplib.series.workload import SeriesWorkload
from dplib.training.checkpoints import Checkpoints
from dplib.training.loop import Trainer
from dplib.training.planning import plan_mechanism
from dplib.training.weights import to_bytes, weights_bytes
from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.paths import home, out
from tasks.plan import planned
from tasks.trained import FORMAT_VERSION, HISTORY, RUN, WEIGHTS, Subject


def main(name: str) -> None:
    subject = Subject(planned(), name)
    experiment, privacy = subject.experiment, subject.experiment.privacy
    workload = SeriesWorkload.of(subject.dataset, experiment)
    mechanism = _mechanism(subject, workload)
    entry = mechanism.entry
    cost = Cost.of_training(entry, privacy.delta) if entry and privacy else Cost()
    run = {
        "mechanism": entry and entry.model_dump(),
        "epsilon": cost.epsilon if entry else None,
        "delta": cost.delta if entry else None,
        "population": subject.dataset.population,
        "config": workload.config(),
        "training": experiment.training.model_dump(mode="json"),
        "expected_batch_size": mechanism.expected_batch_size,
        "data_digest": subject.data_digest(),
    }

    ledger = open_ledger()
    checkpoints, account = Checkpoints(ledger), account_of(subject.params, experiment.dataset)
    ledger.declare(account)
    model = workload.build()
    # A checkpoint is continued only for the same experiment, settings, values and initial model.
    fingerprint = sha256(json_bytes([name, run]) + weights_bytes(model.module)).hexdigest()
    request = Request(
        name, fingerprint, cost, experiment.release.metrics_epsilon if entry else None
    )
    reserve = partial(ledger.reserve, account, request, checkpoints.can_continue)
    reserve(trial=True)  # so that a run that would overspend never reads the data

    keep_freed_memory()
    train = subject.panel("train")
    objective = workload.objective(model, train)
    check_scorable(workload.shape, train, subject.panel("test"))
    trainer = Trainer(objective, mechanism, experiment.training, experiment.runtime)

    leased, began = reserve(), time.time()
    resumed = ", continuing from its checkpoint" if leased.checkpoint else ""
    print(f"{name}: {describe_training(run)}{resumed}", file=sys.stderr)
    weights = checkpoints.train(trainer, leased, progress=True)
    run |= {"format_version": FORMAT_VERSION, "id": leased.id, "began": began, "ended": time.time()}
    run |= {"device": str(trainer.device), "clipping_path": trainer.clipper.path, **_provenance()}
    files = {WEIGHTS: weights, HISTORY: to_bytes(trainer.history.columns()), RUN: json_bytes(run)}
    replace_folder(out("train", name), files)


def _mechanism(subject: Subject, workload: SeriesWorkload) -> SampledGaussian:
    dataset, experiment = subject.dataset, subject.experiment
    if dataset.population:
        expected_units = dataset.population * (1 - dataset.split.test_fraction)
    else:  # only public data may go without a population
        expected_units = len(workload.records(subject.panel("train")).unit_ids)
    return plan_mechanism(experiment.privacy, experiment.training, expected_units)


def _provenance() -> dict[str, str | None]:
    commit = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    found = subprocess.run(commit, cwd=home(), capture_output=True, text=True, check=False)
    return {
        "git_commit": found.stdout.strip() or None,
        "data_md5": YAML(typ="safe").load(Path("data.dvc"))["outs"][0].get("md5"),
        "dplib_version": version("dplib-pipeline"),
    }
