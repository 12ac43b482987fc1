"""Reserve budget, and train one experiment under the reservation."""

import subprocess
import sys
import time
from dataclasses import astuple, replace
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dplib.errors import InputError
from dplib.evaluation.thresholds import threshold_warnings
from dplib.files import json_bytes, read_json, replace_folder
from dplib.params.experiments import Experiment
from dplib.params.gates import check_names
from dplib.privacy.budget import Cost
from dplib.privacy.clipping import keep_freed_memory
from dplib.privacy.ledger import Request
from dplib.privacy.statement import Gaussian
from dplib.privacy.stream import SecretStream
from dplib.release.loading import public_weights
from dplib.report.words import describe_training
from dplib.training.checkpoints import Checkpoints
from dplib.training.clients import SimulatedClients
from dplib.training.loop import Trainer
from dplib.training.planning import Plan, plan_training
from dplib.training.weights import to_bytes
from dplib.training.workload import Sides, Workload
from dplib.workloads import workload_of
from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.paths import cache_path, home, out
from dplib.workspace.public import check_public, declare_budgets, unpaid_sources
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
    subject = Subject(planned(), name)
    experiment, privacy = subject.experiment, subject.experiment.privacy
    workload = workload_of(subject.dataset, experiment).caching_in(cache_path())
    check_names(experiment.require, workload.metric_names(subject.dataset, experiment.evaluation))
    initial = experiment.init_from and public_weights(Path(experiment.init_from), workload.config())
    workload = workload.starting_from(initial or None)
    model = workload.trained(initial) if initial else workload.build()
    plan = _plan(subject, workload, model)
    entries = plan.entries
    cost = Cost.of_training(entries, privacy.delta) if privacy else Cost()
    run = {
        "mechanism": _in_one(plan.mechanism.entries) if entries else None,
        "epsilon": cost.epsilon if entries else None,
        "delta": cost.delta if entries else None,
        "population": subject.dataset.population,
        "public": subject.dataset.public,
        "config": workload.config(),
        "training": experiment.training.model_dump(mode="json"),
        "federated": experiment.federated and experiment.federated.model_dump(),
        "method": plan.facts(),
        "paired": experiment.paired,
        "expected_batch_size": plan.mechanism.expected_batch_size,
        "data_digest": subject.data_digest(),
    }

    ledger = open_ledger()
    checkpoints, account = Checkpoints(ledger), account_of(subject.params, experiment.dataset)
    check_public(subject.params, experiment.dataset)  # DVC does not see the ledger change
    ledger.declare(account)
    if sources := unpaid_sources(subject.params, experiment):
        declare_budgets(subject.params, ledger)
    # A checkpoint is continued only for the same experiment, settings, values and initial model.
    # The settings are those that the user set, so that a later dplib continues it too.
    settings = read_json(out("plan", "train") / f"{name}.json") | {"repeats": None}
    noise = [[*astuple(each.cost), each.clip_norm, plan.rule] for each in entries]
    described = json_bytes([name, sorted(settings.items()), noise, run["data_digest"]])
    identity = sha256(described + workload.weights(model)).hexdigest()
    protects = bool(entries) and not experiment.paired  # whose noise anyone can redraw
    charged = (cost, experiment.release.metrics_epsilon) if protects else (Cost(), None)
    requests = [
        Request(name, f"{identity}:{repeat}", *charged, sources)
        for repeat in range(experiment.repeats)
    ]
    # Now, so that a run that would overspend never reads the data.
    ledger.rehearse(account, requests, checkpoints.can_continue)

    keep_freed_memory()
    sides = subject.sides()
    _warn(name, [*plan.warnings(), *workload.check(model, sides)])

    files = {INITIAL: initial} if initial else {}
    for repeat, request in enumerate(requests):
        del model  # two large ones may not fit
        model = workload.started(sides.get("public"))
        key = f"paired:{experiment.seed}:{repeat}".encode() if experiment.paired else None
        trainer = _trainer(experiment, plan, workload, model, sides, key)
        leased, began = ledger.reserve(account, request, checkpoints.can_continue), time.time()
        which = f", repeat {repeat + 1} of {len(requests)}" if len(requests) > 1 else ""
        resumed = ", continuing from its checkpoint" if leased.checkpoint else ""
        print(f"{name}{which}: {describe_training(run)}{resumed}", file=sys.stderr)
        weights = checkpoints.train(trainer, leased, partial(workload.weights, model), True)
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


def _in_one(entries: tuple[Gaussian, ...]) -> dict[str, Any]:
    """For reading; the statement lists each stage of noise that falls."""
    whole = entries[0].model_dump() | {"steps": sum(each.steps for each in entries)}
    return whole | ({"last_noise_multiplier": entries[-1].noise_multiplier} if entries[1:] else {})


def _plan(subject: Subject, workload: Workload[Any], model: Any) -> Plan:
    dataset, experiment = subject.dataset, subject.experiment
    federated, units = experiment.federated, 0.0
    if federated and federated.clients:
        if workload.statistics():  # they are bounded for one record, and a client holds many
            raise InputError(
                "simulated clients cannot pay for statistics of the data; remove "
                "`federated.clients`, or give `model.scaling` a public `mean` and `deviation`"
            )
        units = federated.clients
    elif dataset.population:
        units = dataset.population * dataset.training_share
    else:  # only public data may go without a population
        units = len(workload.objective(model, subject.sides()["train"]).records.unit_ids)
    return plan_training(
        experiment.privacy,
        experiment.training,
        units,
        federated,
        dataset.has_public,
        workload.statistics(),
    )


def _trainer(
    experiment: Experiment,
    plan: Plan,
    workload: Workload[Any],
    model: Any,
    sides: Sides,
    key: bytes | None,
) -> Trainer:
    objective, public = workload.objective(model, sides["train"]), None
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
            public = workload.objective(model, sides["public"]).records
        except InputError as error:
            raise InputError(f"In the public records: {error}") from None
    return Trainer(objective, plan, experiment.runtime, SecretStream(key) if key else None, public)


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
