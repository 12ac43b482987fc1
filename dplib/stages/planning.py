"""What an experiment's training will do and be charged: for the train stage, and `dplib plan`."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dplib.errors import InputError
from dplib.ledger.budget import Cost
from dplib.ledger.ledger import Ledger
from dplib.params.experiments import Experiment, check_names
from dplib.params.search import Candidate, candidates_of, with_candidate
from dplib.params.training import Privacy
from dplib.params.training import Training as TrainingSettings
from dplib.privacy.statement import (
    Gaussian,
    Laplace,
    Statement,
    check_delta,
    exact_sum,
    threshold_delta,
    total_epsilon,
)
from dplib.registry import workload_from, workload_of
from dplib.results.run import RunFacts
from dplib.stages.dependencies import with_recipe
from dplib.stages.paid import paid_model
from dplib.stages.trained import RUN, WEIGHTS, NamedExperiment

if TYPE_CHECKING:
    from dplib.training.planning import Plan
    from dplib.training.search import SearchPlan
    from dplib.workloads.base import Workload

Entries = Sequence[Gaussian | Laplace]


@dataclass
class Training(NamedExperiment):
    """What an experiment's settings come to. Imports wait, since a paid model needs no torch."""

    training_split: Callable[[], Any]  # read only to count public data
    cache: Path | None = None
    schema: Entries = ()  # those that paid for its data set's settings
    parent: Statement | None = None  # of the release from which it starts warm
    has_earlier_defaults: bool = False  # those of the dplib that began it; see `Decision.as_begun`

    @property
    def experiment(self) -> Experiment:
        experiment = super().experiment
        return experiment.with_earlier_defaults() if self.has_earlier_defaults else experiment

    def start_warm(self, ledger: Ledger, parent: Statement | None) -> None:
        """Begin at the weights that the ledger has for this release, if it has the same model."""
        if parent is None:
            return
        if not (model := paid_model(ledger, ledger.find(parent.id))):
            raise InputError(
                f"the ledger {ledger} lacks the model that {self.name} is to start from; bring "
                "it back with `dvc pull`, or remove `warm_start`"
            )
        trained = workload_from(json.loads(model[RUN])["config"])  # perhaps under other defaults
        if trained.form() == self.unstarted.form():
            self.parent, vars(self)["initial"] = parent, model[WEIGHTS]

    @cached_property
    def unstarted(self) -> "Workload[Any]":
        """The workload, without the weights of any `init_from`."""
        workload = workload_of(self.dataset, self.experiment)
        measured = workload.metric_names(self.dataset, self.experiment.evaluation)
        check_names(self.experiment.require, measured)
        # A client's local steps magnify rounding, which must then not depend on another client.
        federated = self.experiment.federated
        alone = bool(federated and not (federated.is_one_gradient or federated.clients))
        return workload.with_cache(self.cache, alone) if self.cache else workload

    @cached_property
    def initial(self) -> bytes | None:
        """The weights of the release in `init_from`, or of a warm start."""
        from dplib.release.loading import public_weights

        start = self.experiment.init_from
        return public_weights(Path(start), self.unstarted.config()) if start else None

    @cached_property
    def workload(self) -> "Workload[Any]":
        return self.unstarted.with_initial_weights(self.initial)

    @cached_property
    def model(self) -> Any:
        """The model before any pre-training."""
        return self.workload.from_weights(self.initial) if self.initial else self.workload.build()

    @cached_property
    def units(self) -> float:
        """How many units train. Only public data without a `population` has them counted."""
        federated = self.experiment.federated
        return federated.clients if federated and federated.clients else self._dataset_units

    @property
    def _dataset_units(self) -> float:
        """The same in the data set's own units, of which a simulated client holds many."""
        dataset, workload = self.dataset, self.unstarted
        if dataset.population:
            return dataset.population * dataset.training_share
        # Not with `model`, whose start an earlier experiment may have yet to release.
        return len(workload.objective(workload.build(), self.training_split()).records.unit_ids)

    @cached_property
    def settings(self) -> TrainingSettings:
        """The experiment's `training` with all its defaults, and any search's first candidate."""
        return self.settings_of(candidates_of(self.experiment.search)[0])

    def settings_of(self, candidate: Candidate) -> TrainingSettings:
        """A candidate's `training`, with the defaults that follow from public figures."""
        training = with_candidate(self.experiment.training, candidate)
        if self.has_earlier_defaults or self.unstarted.spacing():
            return training
        return with_recipe(self.params, self.name, training, self.units)

    @cached_property
    def plan(self) -> "Plan":
        """What will be sampled, clipped and noised."""
        from dplib.training.planning import plan_spaced, plan_training

        dataset, experiment, workload = self.dataset, self.experiment, self.unstarted
        if spacing := workload.spacing():
            return plan_spaced(experiment.privacy, self.settings, spacing, dataset.has_public)
        federated = experiment.federated
        # Statistics are bounded for one record, and a simulated client holds many.
        if federated and federated.clients and workload.statistics():
            raise InputError(
                "simulated clients cannot pay for statistics of the data; remove "
                "`federated.clients`, or give `model.scaling` a public `mean` and `deviation`"
            )
        if experiment.search:
            return self._search_plan()
        return plan_training(
            _left_by(self.schema, experiment.privacy),
            self.settings,
            self.units,
            federated,
            dataset.has_public,
            workload.statistics(),
            [each for each in self.schema if isinstance(each, Gaussian)],
        )

    def _search_plan(self) -> "SearchPlan":
        from dplib.training.search import plan_search

        # Nothing public gives the size of a test file, so it is taken to be the usual fifth.
        share, federated = self.dataset.training_share, self.experiment.federated
        units = self._dataset_units if federated and federated.clients else self.units
        return plan_search(
            _left_by(self.schema, self.experiment.privacy),
            [*map(self.settings_of, candidates_of(self.experiment.search))],
            self.units,
            units * ((1 - share) / share or 0.25),
            self.dataset.has_public,
            self.unstarted.statistics(),
            [each for each in self.schema if isinstance(each, Gaussian)],
            self.experiment.federated,
        )

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The part of run.json that follows from the settings."""
        experiment, plan, cost = self.experiment, self.plan, self._cost()
        if self.schema and plan.entries:
            total = total_epsilon([*plan.entries, *self.schema], cost.delta)
            cost = replace(cost, epsilon=total.epsilon)
        if parent := self.parent:  # whose trainings the weights have been through
            epsilon, delta = (
                exact_sum([getattr(each, key) for each in (cost, parent)])
                for key in ("epsilon", "delta")
            )
            cost = replace(cost, epsilon=epsilon, delta=delta)
        return {
            "mechanism": in_one_entry(plan.mechanism.entries) if plan.entries else None,
            "epsilon": cost.epsilon if plan.entries else None,
            "delta": cost.delta if plan.entries else None,
            "population": self.dataset.population,
            "public": self.dataset.public,
            "config": self.unstarted.config(),
            "training": self.settings.model_dump(mode="json"),
            "federated": experiment.federated and experiment.federated.model_dump(),
            "method": plan.facts(),
            "paired": experiment.paired,
            "expected_batch_size": plan.mechanism.expected_batch_size,
        } | self._search_facts()

    def _search_facts(self) -> dict[str, Any]:
        if not self.experiment.search:
            return {}
        plan = cast("SearchPlan", self.plan)
        return {"search": plan.search_facts(candidates_of(self.experiment.search))}

    @property
    def run(self) -> RunFacts:
        """The same facts, for reading."""
        return RunFacts.model_validate(self.facts)

    def charged(self) -> tuple[Cost, float | None]:
        """What each repeat is charged, and the epsilon of the metrics that has to fit beside it."""
        if not self.plan.entries or self.experiment.paired:  # whose noise anyone can redraw
            return Cost(), None
        return self._cost(), self.experiment.release.metrics_epsilon

    def check_new_charge(self) -> None:
        """Refuse a delta that would not hold. Studies of public data may try any noise."""
        privacy, dataset = self.experiment.privacy, self.dataset
        if privacy and not (dataset.public or self.experiment.paired):
            check_delta(privacy.delta, dataset.protected_units, self.plan.entries, "privacy.")

    def _cost(self) -> Cost:
        privacy = self.experiment.privacy
        return Cost.of_training(self.plan.entries, privacy.delta) if privacy else Cost()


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


def in_one_entry(entries: tuple[Gaussian, ...]) -> dict[str, Any]:
    """A training's steps for run.json. The statement lists each stage of falling noise."""
    whole = entries[0].model_dump() | {"steps": sum(each.steps for each in entries)}
    return whole | ({"last_noise_multiplier": entries[-1].noise_multiplier} if entries[1:] else {})
