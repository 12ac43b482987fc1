"""Reserve budget, and train one experiment under the reservation."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from dplib.data import Splits
from dplib.data.kinds import reader_of
from dplib.errors import InputError
from dplib.evaluation.diagnostics import threshold_warnings
from dplib.files import json_bytes, keep_freed_memory, replace_folder, write_json
from dplib.ledger.charges import MECHANISMS, Charge
from dplib.ledger.ledger import Ledger
from dplib.own_code import Code, code_of
from dplib.params.search import candidates_of
from dplib.params.training import Runtime
from dplib.privacy.stream import SecretStream
from dplib.report.descriptions import describe_candidate, describe_training
from dplib.results.run import Hardware
from dplib.stages.decision import Decision
from dplib.stages.dependencies import training_settings
from dplib.stages.paid import Model, join_repeats, store_model
from dplib.stages.plan import planned
from dplib.stages.planning import Training, in_one_entry
from dplib.stages.public import ingested
from dplib.stages.trained import (
    BLOCKS,
    FORMAT_VERSION,
    HISTORY,
    INITIAL,
    RUN,
    THRESHOLD,
    WEIGHTS,
    ExperimentContext,
    put_back,
)
from dplib.stages.unreadable import NOTE, why_held_back
from dplib.training.checkpoints import train_reserved
from dplib.training.devices import gpu_name, resolve_device
from dplib.training.diagnostics import History
from dplib.training.distributed.process_group import (
    ProcessGroup,
    as_bytes,
    as_one_command,
    as_tensor,
    launch,
    torchrun_size,
)
from dplib.training.federated import SimulatedClients
from dplib.training.planning import Plan
from dplib.training.search import Attempt, Search, SearchPlan, search_reserved
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes
from dplib.workloads.base import Workload
from dplib.workspace.accounts import account_of
from dplib.workspace.dvc import git_output
from dplib.workspace.ledgers import open_to_charge, paid_schema, remember
from dplib.workspace.paths import cache_path, home, out
from dplib.workspace.stamp import read_stamp

# Given the experiment, the training's id and its start, it yields what to call after each step.
Watch = Callable[[str, str, float], AbstractContextManager[Callable[[History], None]]]


def _unwatched(*_: object) -> AbstractContextManager[Callable[[History], None]]:
    return nullcontext(lambda history: None)


def train(name: str, watch: Watch = _unwatched, lacks_gpu: bool = False) -> None:
    """Write out/train/NAME. A model that is paid for already is not trained again.

    `lacks_gpu` says that this is a GPU worker without a GPU, which run.json then records.
    """
    if why := why_held_back(name):
        put_back(name)
        write_json(out("train", name) / NOTE, why)
        return
    with as_one_command() as group:
        context = ExperimentContext(planned(), name)
        training = Training(context.params, name, lambda: context.splits()["train"], cache_path())
        processes = context.experiment.runtime.processes
        if context.experiment.search and group.size > 1:
            raise InputError("`search` runs in one process; start this training without torchrun")
        if processes > 1 and not torchrun_size():
            launch(processes, ["-m", "tasks", "train", name])
        elif group.is_main:
            _lead(context, training, group, watch, lacks_gpu)
        else:
            _follow(context, training, group)


def _lead(
    context: ExperimentContext,
    training: Training,
    group: ProcessGroup,
    watch: Watch,
    lacks_gpu: bool,
) -> None:
    """All that touches the ledger, the checkpoints or the outputs."""
    params, name, experiment = context.params, context.name, context.experiment
    code = code_of(experiment.workload)  # before it is imported, since it may be edited meanwhile
    ledger, account = open_to_charge(params), account_of(params, experiment.dataset)
    if schema := paid_schema(ledger, context.dataset, account):
        training.schema = schema.cost.mechanisms
    replaced = frozenset(context.replaced())
    digest, test_digest = context.present_digest(), context.test_digest()
    decision = Decision(training, account, digest, replaced, ingested, test_digest).as_begun(ledger)
    training = decision.training
    if group.size > 1:  # the others may have no ledger
        paid = {"schema": as_tensor(MECHANISMS.dump_json(tuple(training.schema)))}
        paid |= {"earlier defaults": as_tensor(b"yes")} if training.has_earlier_defaults else {}
        group.send([paid] * (group.size - 1))
    training.start_warm(ledger, context.parent())
    decision.declare(ledger)
    # Now, so that a run that would overspend never reads the data.
    trains = any(isinstance(each, Charge) for each in decision.dry_run(ledger.dry_run()))

    job = None
    if trains or group.size > 1:
        splits, runtime = _agreed_splits(context, group), training.experiment.runtime
        job = _Job(context, training.workload, training.plan, runtime, splits, group, lacks_gpu)
        job.workload.check_choices(experiment)
        _warn(name, [*training.plan.warnings(), *job.workload.check(training.model, job.splits)])
    models = []
    for repeat in range(experiment.repeats):
        if model := decision.paid(ledger, repeat):
            print(f"{_label(context, repeat)}: paid for already, at no new cost", file=sys.stderr)
        else:
            assert job, "the dry run found every repeat paid for"
            model = _train_once(job, decision, ledger, repeat, watch, code)
        models.append(model)
    if group.size > 1:
        group.send([{"over": as_tensor(b"over")}] * (group.size - 1))
    replace_folder(out("train", name), join_repeats(models))


def _train_once(
    job: "_Job", decision: Decision, ledger: Ledger, repeat: int, watch: Watch, code: Code
) -> Model:
    context, workload, group, training = job.context, job.workload, job.group, decision.training
    name, experiment = context.name, context.experiment
    run = training.facts | {
        "data_digest": decision.data_digest if repeat else context.data_digest()
    }
    asked = read_stamp().retrain.get(name, ())
    if succeeds := [each for each in context.replaced() if each not in asked]:
        run["succeeds"] = succeeds
    run |= {"parent": training.parent.model_dump(mode="json")} if training.parent else {}
    run |= {"schema": context.dataset.paid_schema} if training.schema else {}
    decision.free_model()  # two large ones may not fit
    model = workload.initial_model(job.splits.get("public"))
    if group.size > 1:
        group.send([{"weights": as_tensor(workload.weights(model))}] * (group.size - 1))
    key = f"paired:{experiment.seed}:{repeat}".encode() if experiment.paired else None
    search = None
    if isinstance(job.plan, SearchPlan):
        search = Search(job.plan, partial(job.attempt, workload.weights(model), key))
        del model
    else:
        trainer = job.trainer(model, key)
    leased, began = decision.reserve(ledger, repeat), time.time()
    remember(ledger)
    device = resolve_device(job.runtime.device) if search else trainer.device
    hardware = Hardware(device=str(device), gpu_name=gpu_name(device), lacked_gpu=job.lacks_gpu)
    spread = f", in {group.size} processes" if group.size > 1 else ""
    resumed = ", continuing from its checkpoint" if leased.checkpoint else ""
    print(
        f"{_label(context, repeat)}: {describe_training(training.run)}, "
        f"on {hardware.device_name}{spread}{resumed}",
        file=sys.stderr,
    )
    # A run in MLflow is of the first repeat.
    with (_unwatched if repeat else watch)(name, leased.id, began) as show:
        if search:
            weights, trainer = search_reserved(ledger, search, leased, show), search.attempt.trainer
            run |= _chosen(context, repeat, search)
        else:
            weights_now = partial(workload.weights, model)
            weights = train_reserved(ledger, trainer, leased, weights_now, show)
    threshold = trainer.threshold.record()
    _warn(name, threshold_warnings(threshold))

    facts = {"id": leased.id, "repeats": experiment.repeats, "began": began, "ended": time.time()}
    facts |= hardware.model_dump(exclude_defaults=True) | {"clipping_path": trainer.clipper.path}
    facts |= {"code": code} if code else {}
    trained_on = workload.trained_part(job.splits["train"])
    if period := reader_of(context.dataset).period(context.dataset, trained_on):
        facts["period"] = [each.isoformat() for each in period]
    files = {
        WEIGHTS: weights,
        HISTORY: to_bytes(trainer.history.columns()),
        BLOCKS: to_bytes(trainer.block_history.arrays()),
        THRESHOLD: json_bytes(threshold),
        RUN: json_bytes({"format_version": FORMAT_VERSION} | run | facts | _provenance()),
    } | ({INITIAL: training.initial} if training.initial else {})
    if leased.cost.mechanisms:
        store_model(ledger, leased, files)
    return files


def _chosen(context: ExperimentContext, repeat: int, search: Search) -> dict[str, Any]:
    """Say what a finished search chose, and return the keys of run.json that follow from it."""
    choice = search.choice(candidates_of(context.experiment.search))
    chosen = describe_candidate(choice.chosen)
    print(f"{_label(context, repeat)}: the search chose {chosen}", file=sys.stderr)
    final = search.plan.finals[search.winner]
    return {
        "choice": choice.model_dump(mode="json"),
        "training": final.training.model_dump(mode="json"),
        "mechanism": in_one_entry(final.mechanism.entries) if final.entries else None,
    }


def _follow(context: ExperimentContext, training: Training, group: ProcessGroup) -> None:
    """Process 0 sends the first weights of each repeat that it trains, so it alone pre-trains."""
    paid = group.recv()
    training.schema = MECHANISMS.validate_json(as_bytes(paid["schema"]))
    training.has_earlier_defaults = "earlier defaults" in paid
    splits, runtime = _agreed_splits(context, group), training.experiment.runtime
    job = _Job(context, training.unstarted, training.plan, runtime, splits, group)
    while "weights" in (message := group.recv()):
        job.trainer(job.workload.from_weights(as_bytes(message["weights"]))).run()


@dataclass(frozen=True)
class _Job:
    """What every process builds each repeat's trainer from."""

    context: ExperimentContext
    workload: Workload[Any]
    plan: Plan
    runtime: Runtime  # whose defaults suit the model that is trained
    splits: Splits
    group: ProcessGroup
    lacks_gpu: bool = False

    def trainer(self, model: Any, key: bytes | None = None) -> Trainer:
        experiment, plan, splits = self.context.experiment, self.plan, self.splits
        self.group.assert_same("pretrained model", model.module.state_dict().values())
        objective, public = self.workload.training_objective(model, splits["train"]), None
        if plan.federated and plan.federated.clients:
            split = (objective.records, objective.labels, plan.federated, experiment.seed)
            objective = replace(objective, records=SimulatedClients(*split), labels=None)
        # Other rules that move only plot the public loss.
        if (
            "public" in splits
            and experiment.privacy
            and (plan.federated or not plan.mechanism.clip_norm)
        ):
            try:
                public = self.workload.objective(model, splits["public"]).records
            except InputError as error:
                raise InputError(f"In the public records: {error}") from None
        stream = SecretStream(key) if key else None
        return Trainer(objective, plan, self.runtime, stream, public, self.group)

    def attempt(self, initial: bytes, key: bytes | None, plan: Plan, number: int) -> Attempt:
        """One trial of a search, or its final run, from the `initial` weights."""
        model = self.workload.from_weights(initial)
        trainer = replace(self, plan=plan).trainer(model, key and b"%b:%d" % (key, number))
        losses = partial(self.workload.service_losses, model, self.splits["test"], trainer.device)
        return Attempt(trainer, partial(self.workload.weights, model), losses)


def _label(context: ExperimentContext, repeat: int) -> str:
    repeats = context.experiment.repeats
    return f"{context.name}, repeat {repeat + 1} of {repeats}" if repeats > 1 else context.name


def _agreed_splits(context: ExperimentContext, group: ProcessGroup) -> Splits:
    group.assert_same("settings", [context.name, training_settings(context.params, context.name)])
    group.assert_same("code", [code_of(context.experiment.workload)])
    group.assert_same("data", [context.present_digest()])
    keep_freed_memory()
    return context.splits()


def _warn(name: str, warnings: list[str]) -> None:
    for warning in warnings:
        print(f"warning: {name}: {warning}", file=sys.stderr)


def _provenance() -> dict[str, str | None]:
    return {
        "git_commit": git_output("-C", str(home()), "rev-parse", "--verify", "HEAD") or None,
        "data_md5": YAML(typ="safe").load(Path("data.dvc"))["outs"][0].get("md5"),
        "dplib_version": version("dplib-pipeline"),
    }
