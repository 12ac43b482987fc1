"""What an experiment's training will do and be charged: for the train stage, and `dplib plan`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dplib.errors import InputError
from dplib.ledger.budget import Cost
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.params.training import Privacy
from dplib.privacy.statement import (
    Gaussian,
    Laplace,
    check_delta,
    exact_sum,
    threshold_delta,
    total_epsilon,
)
from dplib.training.planning import Plan, plan_spaced, plan_training
from dplib.workloads.base import Workload

Entries = Sequence[Gaussian | Laplace]


def plan_of(
    dataset: BaseDataset,
    experiment: Experiment,
    workload: Workload[Any],
    count_units: Callable[[], int],
    schema: Entries = (),
) -> Plan:
    """The experiment's plan. Only public data without a `population` has its units counted."""
    if spacing := workload.spacing():
        return plan_spaced(experiment.privacy, experiment.training, spacing, dataset.has_public)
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
    else:
        units = count_units()
    return plan_training(
        _left_by(schema, experiment.privacy),
        experiment.training,
        units,
        federated,
        dataset.has_public,
        workload.statistics(),
        [each for each in schema if isinstance(each, Gaussian)],
    )


def run_facts(
    dataset: BaseDataset,
    experiment: Experiment,
    workload: Workload[Any],
    plan: Plan,
    schema: Entries = (),
) -> dict[str, Any]:
    """The part of run.json that follows from the settings."""
    cost = _cost(experiment, plan)
    if schema and plan.entries:
        cost = replace(cost, epsilon=total_epsilon([*plan.entries, *schema], cost.delta).epsilon)
    return {
        "mechanism": in_one_entry(plan.mechanism.entries) if plan.entries else None,
        "epsilon": cost.epsilon if plan.entries else None,
        "delta": cost.delta if plan.entries else None,
        "population": dataset.population,
        "public": dataset.public,
        "config": workload.config(),
        "training": experiment.training.model_dump(mode="json"),
        "federated": experiment.federated and experiment.federated.model_dump(),
        "method": plan.facts(),
        "paired": experiment.paired,
        "expected_batch_size": plan.mechanism.expected_batch_size,
    }


def charged(experiment: Experiment, plan: Plan) -> tuple[Cost, float | None]:
    """What each repeat is charged, and the epsilon of the metrics that has to fit beside it."""
    if not plan.entries or experiment.paired:  # whose noise anyone can redraw
        return Cost(), None
    return _cost(experiment, plan), experiment.release.metrics_epsilon


def _left_by(schema: Entries, privacy: Privacy | None) -> Privacy | None:
    """What a schema's count and thresholds leave to be shared among the Gaussian entries."""
    if not (schema and privacy):
        return privacy
    delta = exact_sum([privacy.delta, -threshold_delta(schema)])
    alone = total_epsilon(schema, privacy.delta).epsilon if delta > 0 else math.inf
    if alone >= (privacy.epsilon or math.inf):
        raise InputError(
            f"finding the data set's settings has cost epsilon {alone:.3g} at this delta, which "
            "leaves nothing to train on. Raise `privacy.epsilon` or `privacy.delta`; or give "
            "public values in place of those that `dplib init` found, and remove `paid_schema`"
        )
    counts = [-each.epsilon for each in schema if isinstance(each, Laplace)]
    epsilon = privacy.epsilon and exact_sum([privacy.epsilon, *counts])
    return privacy.model_copy(update={"epsilon": epsilon, "delta": delta})


def check_new_charge(dataset: BaseDataset, experiment: Experiment, plan: Plan) -> None:
    """Refuse a delta that would not hold. Studies of public data may try any noise."""
    if experiment.privacy and not (dataset.public or experiment.paired):
        check_delta(experiment.privacy.delta, dataset.protected_units, plan.entries, "privacy.")


def _cost(experiment: Experiment, plan: Plan) -> Cost:
    privacy = experiment.privacy
    return Cost.of_training(plan.entries, privacy.delta) if privacy else Cost()


def in_one_entry(entries: tuple[Gaussian, ...]) -> dict[str, Any]:
    """A training's steps for run.json. The statement lists each stage of falling noise."""
    whole = entries[0].model_dump() | {"steps": sum(each.steps for each in entries)}
    return whole | ({"last_noise_multiplier": entries[-1].noise_multiplier} if entries[1:] else {})
