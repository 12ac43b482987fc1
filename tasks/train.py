"""Reserve budget, and train one experiment under the reservation."""

import subprocess
import sys
import time
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dplib.files import json_bytes, replace_folder
from dplib.privacy.budget import Cost
from dplib.privacy.clipping import keep_freed_memory
from dplib.privacy.ledger import Request
from dplib.privacy.mechanism import SampledGaussian
from dplib.report.words import describe_training
from dplib.training.checkpoints import Checkpoints
from dplib.training.loop import Trainer
from dplib.training.planning import plan_mechanism
from dplib.training.weights import to_bytes
from dplib.training.workload import Workload
from dplib.workloads import workload_of
from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.paths import cache_path, home, out
from tasks.plan import planned
from tasks.trained import BLOCKS, FORMAT_VERSION, HISTORY, RUN, WEIGHTS, Subject, repeat_folder


def main(name: str) -> None:
    subject = Subject(planned(), name)
    experiment, privacy = subject.experiment, subject.experiment.privacy
    workload = workload_of(subject.dataset, experiment).caching_in(cache_path())
    model = workload.build()
    mechanism = _mechanism(subject, workload, model)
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
    # A checkpoint is continued only for the same experiment, settings, values and initial model.
    identity = sha256(json_bytes([name, run]) + workload.weights(model)).hexdigest()
    metrics_epsilon = experiment.release.metrics_epsilon if entry else None
    requests = [
        Request(name, f"{identity}:{repeat}", cost, metrics_epsilon)
        for repeat in range(experiment.repeats)
    ]
    # Now, so that a run that would overspend never reads the data.
    ledger.rehearse(account, requests, checkpoints.can_continue)

    keep_freed_memory()
    sides = subject.sides()
    for warning in workload.check(model, sides):
        print(f"warning: {name}: {warning}", file=sys.stderr)

    files: dict[str, bytes] = {}
    for repeat, request in enumerate(requests):
        model = workload.build() if repeat else model
        workload.start(model, sides.get("public"))
        objective = workload.objective(model, sides["train"])
        trainer = Trainer(objective, mechanism, experiment.training, experiment.runtime)
        leased, began = ledger.reserve(account, request, checkpoints.can_continue), time.time()
        which = f", repeat {repeat + 1} of {len(requests)}" if len(requests) > 1 else ""
        resumed = ", continuing from its checkpoint" if leased.checkpoint else ""
        print(f"{name}{which}: {describe_training(run)}{resumed}", file=sys.stderr)
        weights = checkpoints.train(trainer, leased, partial(workload.weights, model), True)

        facts = {"id": leased.id, "repeats": len(requests), "began": began, "ended": time.time()}
        facts |= {"device": str(trainer.device), "clipping_path": trainer.clipper.path}
        own = {
            WEIGHTS: weights,
            HISTORY: to_bytes(trainer.history.columns()),
            BLOCKS: to_bytes(trainer.diagnostics()),
            RUN: json_bytes({"format_version": FORMAT_VERSION} | run | facts | _provenance()),
        }
        files |= {str(repeat_folder(repeat) / file): content for file, content in own.items()}
    replace_folder(out("train", name), files)


def _mechanism(subject: Subject, workload: Workload[Any], model: Any) -> SampledGaussian:
    dataset, experiment = subject.dataset, subject.experiment
    if dataset.population:
        expected_units = dataset.population * dataset.training_share
    else:  # only public data may go without a population
        expected_units = len(workload.objective(model, subject.sides()["train"]).records.unit_ids)
    return plan_mechanism(experiment.privacy, experiment.training, expected_units)


def _provenance() -> dict[str, str | None]:
    commit = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    found = subprocess.run(commit, cwd=home(), capture_output=True, text=True, check=False)
    return {
        "git_commit": found.stdout.strip() or None,
        "data_md5": YAML(typ="safe").load(Path("data.dvc"))["outs"][0].get("md5"),
        "dplib_version": version("dplib-pipeline"),
    }
