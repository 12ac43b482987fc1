"""Reserve budget, and train one experiment under the reservation."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dplib.errors import InputError
from dplib.evaluation.thresholds import threshold_warnings
from dplib.files import json_bytes, read_json, replace_folder
from dplib.params.gates import check_names
from dplib.privacy.clipping import keep_freed_memory
from dplib.privacy.ledger import Request
from dplib.privacy.stream import SecretStream
from dplib.release.loading import public_weights
from dplib.report.words import describe_training
from dplib.training.checkpoints import Checkpoints
from dplib.training.clients import SimulatedClients
from dplib.training.launch import as_one_command, launch
from dplib.training.loop import Trainer
from dplib.training.planning import Plan
from dplib.training.team import Team, as_bytes, as_tensor, torchrun_size
from dplib.training.weights import to_bytes
from dplib.training.workload import Sides, Workload
from dplib.workloads import workload_of
from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.ledgers import remember
from dplib.workspace.paths import cache_path, home, out
from dplib.workspace.planning import charged, fingerprints, plan_of, run_facts
from dplib.workspace.public import check_public, declare_budgets, unpaid_sources
from tasks.live import live_curves
from tasks.plan import planned
from tasks.trained import (
    BLOCKS,
    FORMAT_VERSION,
    HISTORY,
    INITIAL,
    RUN,
    THRESHOLD,
    WEIGHTS,
    Subject,
    repeat_folder,
)


def main(name: str) -> None:
    with as_one_command() as team:
        subject = Subject(planned(), name)
        processes = subject.experiment.runtime.processes
        if processes > 1 and not torchrun_size():
            launch(processes, ["-m", "tasks", "train", name])
        elif team.leads:
            _lead(subject, team)
        else:
            _follow(subject, team)


def _lead(subject: Subject, team: Team) -> None:
    """All that touches the ledger, the checkpoints or the outputs."""
    name, experiment, workload = subject.name, subject.experiment, _workload(subject)
    check_names(experiment.require, workload.metric_names(subject.dataset, experiment.evaluation))
    initial = experiment.init_from and public_weights(Path(experiment.init_from), workload.config())
    workload = workload.starting_from(initial or None)
    model = workload.trained(initial) if initial else workload.build()
    plan, digest = _plan(subject, workload, lambda: model), subject.data_digest()
    run = run_facts(subject.dataset, experiment, workload, plan) | {"data_digest": digest}

    ledger = open_ledger()
    checkpoints, account = Checkpoints(ledger), account_of(subject.params, experiment.dataset)
    check_public(subject.params, experiment.dataset)  # DVC does not see the ledger change
    ledger.declare(account)
    if sources := unpaid_sources(subject.params, experiment):
        declare_budgets(subject.params, ledger)
    repeats = fingerprints(name, _settings(name), plan, digest, workload.weights(model))
    requests = [Request(name, each, *charged(experiment, plan), sources) for each in repeats]
    # Now, so that a run that would overspend never reads the data.
    ledger.rehearse(account, requests, checkpoints.can_continue)

    job = _Job(subject, workload, plan, _agreed_sides(subject, team), team)
    _warn(name, [*plan.warnings(), *workload.check(model, job.sides)])

    files = {INITIAL: initial} if initial else {}
    for repeat, request in enumerate(requests):
        model = trainer = None  # two large ones may not fit
        model = workload.started(job.sides.get("public"))
        if team.size > 1:
            team.tell([{"weights": as_tensor(workload.weights(model))}] * (team.size - 1))
        key = f"paired:{experiment.seed}:{repeat}".encode() if experiment.paired else None
        trainer = job.trainer(model, key)
        leased, began = ledger.reserve(account, request, checkpoints.can_continue), time.time()
        remember(ledger)
        which = f", repeat {repeat + 1} of {len(requests)}" if len(requests) > 1 else ""
        spread = f", in {team.size} processes" if team.size > 1 else ""
        resumed = ", continuing from its checkpoint" if leased.checkpoint else ""
        print(f"{name}{which}: {describe_training(run)}{spread}{resumed}", file=sys.stderr)
        unwatched = nullcontext(lambda history: None)  # a run in MLflow is of the first repeat
        with unwatched if repeat else live_curves(name, leased.id, began) as show:
            weights_now = partial(workload.weights, model)
            weights = checkpoints.train(trainer, leased, weights_now, True, show)
        threshold = trainer.threshold.record()
        _warn(name, threshold_warnings(threshold))

        facts = {"id": leased.id, "repeats": len(requests), "began": began, "ended": time.time()}
        facts |= {"device": str(trainer.device), "clipping_path": trainer.clipper.path}
        own = {
            WEIGHTS: weights,
            HISTORY: to_bytes(trainer.history.columns()),
            BLOCKS: to_bytes(trainer.diagnostics()),
            THRESHOLD: json_bytes(threshold),
            RUN: json_bytes({"format_version": FORMAT_VERSION} | run | facts | _provenance()),
        }
        files |= {str(repeat_folder(repeat) / file): content for file, content in own.items()}
    replace_folder(out("train", name), files)


def _follow(subject: Subject, team: Team) -> None:
    """Process 0 sends each repeat's first weights, so that it alone pre-trains."""
    workload = _workload(subject)
    plan = _plan(subject, workload, workload.build)
    job = _Job(subject, workload, plan, _agreed_sides(subject, team), team)
    for _ in range(subject.experiment.repeats):
        job.trainer(workload.trained(as_bytes(team.listen()["weights"]))).run()


@dataclass(frozen=True)
class _Job:
    """What every process builds each repeat's trainer from."""

    subject: Subject
    workload: Workload[Any]
    plan: Plan
    sides: Sides
    team: Team

    def trainer(self, model: Any, key: bytes | None = None) -> Trainer:
        experiment, plan, sides = self.subject.experiment, self.plan, self.sides
        self.team.agree("pretrained model", model.module.state_dict().values())
        objective, public = self.workload.objective(model, sides["train"]), None
        if plan.federated and plan.federated.clients:
            split = (objective.records, objective.labels, plan.federated, experiment.seed)
            objective = replace(objective, records=SimulatedClients(*split), labels=None)
        # Other rules that move only plot the public loss.
        if (
            "public" in sides
            and experiment.privacy
            and (plan.federated or not plan.mechanism.clip_norm)
        ):
            try:
                public = self.workload.objective(model, sides["public"]).records
            except InputError as error:
                raise InputError(f"In the public records: {error}") from None
        stream = SecretStream(key) if key else None
        return Trainer(objective, plan, experiment.runtime, stream, public, self.team)


def _workload(subject: Subject) -> Workload[Any]:
    return workload_of(subject.dataset, subject.experiment).caching_in(cache_path())


def _plan(subject: Subject, workload: Workload[Any], model: Callable[[], Any]) -> Plan:
    def count_units() -> int:
        return len(workload.objective(model(), subject.sides()["train"]).records.unit_ids)

    return plan_of(subject.dataset, subject.experiment, workload, count_units)


def _settings(name: str) -> dict[str, Any]:
    return read_json(out("plan", "train") / f"{name}.json")


def _agreed_sides(subject: Subject, team: Team) -> Sides:
    team.agree("settings", [subject.name, _settings(subject.name)])
    team.agree("data", [subject.data_digest()])
    keep_freed_memory()
    return subject.sides()


def _warn(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {name}: {warning}", file=sys.stderr)


def _provenance() -> dict[str, str | None]:
    commit = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    found = subprocess.run(commit, cwd=home(), capture_output=True, text=True, check=False)
    return {
        "git_commit": found.stdout.strip() or None,
        "data_md5": YAML(typ="safe").load(Path("data.dvc"))["outs"][0].get("md5"),
        "dplib_version": version("dplib-pipeline"),
    }
