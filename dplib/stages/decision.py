"""Whether an experiment gets a paid model, continues a training, or is charged for a new one.

The `train` stage and `dplib plan` both ask here, the latter with a trial of the ledger.
"""

from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from dplib.errors import InputError
from dplib.files import json_bytes
from dplib.ledger.accounts import Account
from dplib.ledger.budget import BudgetError, Cost
from dplib.ledger.charges import Charge, Request
from dplib.ledger.ledger import Ledger
from dplib.registry import workload_from
from dplib.results.run import RunFacts
from dplib.stages.dependencies import training_settings
from dplib.stages.paid import (
    PRESENT_DEFAULTS,
    Model,
    given_key,
    has_earlier_defaults,
    paid_model,
    resolved_key,
    standing_keys,
)
from dplib.stages.planning import Training
from dplib.stages.public import Ingested, check_public, declare_budgets, unpaid_sources
from dplib.stages.trained import INITIAL, RUN, check_code, parse_run


@dataclass
class Decision:
    """A training of this data, on this account."""

    training: Training
    account: Account
    data_digest: str
    replaces: frozenset[str]  # the paid models whose time is up, or that `dplib retrain` replaces
    ingested: Ingested
    test_digest: str  # of the held-out units, who score a search
    has_start: bool = True  # False in a preview, while `init_from` is yet to be released

    @cached_property
    def sources(self) -> frozenset[str]:
        """What it reads unpaid."""
        return unpaid_sources(self.training.params, self.training.experiment, self.ingested)

    def declare(self, ledger: Ledger) -> None:
        """Tell the ledger of the budgets that bear on this training."""
        ledger.declare(self.account)
        if self.sources:
            declare_budgets(self.training.params, ledger, self.ingested)

    def as_begun(self, ledger: Ledger) -> "Decision":
        """The same under an earlier dplib's defaults, if it has to finish what that dplib began.

        That is a training to continue, or more repeats or a twin of one. A training that replaces
        another takes the present defaults. Call this before `Training.start_warm`.
        """
        repeats = range(self.training.experiment.repeats)
        found = [ledger.latest(self.account, self._given_keys(repeat)) for repeat in repeats]
        begun = [each for each in found if each and each.id not in self.replaces]
        if len(begun) == len(found) and all(paid_model(ledger, each) for each in begun):
            return self
        earlier = replace(self, training=replace(self.training, has_earlier_defaults=True))
        first = next(iter(begun), None) if any(found) else self._found_by_facts(ledger, earlier)
        of_arm = self._given_keys(0, self.training.params.private_arm(self.training.name))
        first = first or ledger.latest(self.account, of_arm, self.replaces)
        if not (first and has_earlier_defaults(ledger, self.account, first)):
            return self
        # One that the present defaults came to may have had those values spelt out.
        cost, _ = earlier.training.charged()
        is_its_own = first.cost == cost or not cost.mechanisms
        # A copy, since what `earlier` has computed knows of no warm start.
        return replace(earlier, training=replace(earlier.training)) if is_its_own else self

    def paid(self, ledger: Ledger, repeat: int) -> Model | None:
        """A repeat's model, if it is paid for and finished."""
        given = self._given_keys(repeat)
        if model := paid_model(ledger, ledger.latest(self.account, given, self.replaces)):
            return model
        self._adopt(ledger, repeat)
        charge = ledger.latest(self.account, self._keys(repeat), self.replaces)
        if charge and (model := paid_model(ledger, charge)):
            ledger.take_over(self.account, charge, given)
            return model
        return None

    def reserve(self, ledger: Ledger, repeat: int, is_trial: bool = False) -> Charge:
        """Lease the reservation of a repeat that is not `paid`, or else charge for one."""
        keys, training = self._keys(repeat), self.training
        # Where there is nothing to continue, a trial can spare building the model.
        latest = ledger.latest(self.account, keys, self.replaces)
        is_new = is_trial and not latest
        fingerprint = "" if is_new or not self.has_start else self._fingerprint(repeat)
        cost, metrics_epsilon = training.charged()
        self._refuse_windows(ledger, keys, cost)
        request = Request(
            training.name, keys, fingerprint, cost, metrics_epsilon, self.sources, self.replaces
        )
        if not training.has_earlier_defaults:
            request = replace(request, labels=frozenset({PRESENT_DEFAULTS}))
        if not latest:
            training.check_new_charge()
        leased = ledger.reserve(self.account, request)
        if is_trial and latest and leased.id != latest.id:  # which could not be continued
            training.check_new_charge()
        return leased

    def dry_run(self, scratch: Ledger) -> list[Model | Charge]:
        """Each repeat's paid model or reservation. If any is refused, none is reserved."""
        outcomes: list[Model | Charge] = []
        repeats = self.training.experiment.repeats
        # DVC does not see the ledger change.
        check_public(self.training.params, self.training.experiment.dataset, self.ingested, scratch)
        with scratch.store.transaction():
            self.declare(scratch)
            for repeat in range(repeats):
                try:
                    outcomes.append(
                        self.paid(scratch, repeat) or self.reserve(scratch, repeat, True)
                    )
                except BudgetError as error:
                    if not repeat:
                        raise
                    raise BudgetError(
                        f"each repeat is charged, and the budget has room for {repeat} of "
                        f"{repeats}; lower `repeats`. After those, {error}"
                    ) from None
            self._check_one_start(outcomes)
            self._check_one_design(outcomes)
            for model in (each for each in outcomes if not isinstance(each, Charge)):
                check_code(self.training.name, parse_run(self.training.name, model[RUN]))
        return outcomes

    def closed(self, ledger: Ledger) -> list[str]:
        """The ids of the finished trainings that stand in the way of a new one, lost ones too."""
        found = []
        for repeat in range(self.training.experiment.repeats):
            charge = ledger.latest(self.account, self._given_keys(repeat), self.replaces)
            found.append(charge or ledger.latest(self.account, self._keys(repeat), self.replaces))
        return [charge.id for charge in found if charge and charge.result]

    def free_model(self) -> None:
        """Let go of the initial model, of which only the weights are needed from here on."""
        _ = self._weights
        vars(self.training).pop("model", None)

    def _found_by_facts(self, ledger: Ledger, earlier: "Decision") -> Charge | None:
        """An earlier dplib's training of this very model and data, which lacks the given keys."""
        charges = ledger.balance(self.account).charges
        present = {each.id for each in ledger.trainings(self.account, {PRESENT_DEFAULTS})}
        kinds = ("training", "non-private")
        costs = [c.cost for c in charges if c.cost.kind in kinds and c.id not in present]
        if not (costs and self.has_start):
            return None
        with suppress(InputError):  # settings that no earlier dplib could train
            if not (self.training.dataset.population or self.training.unstarted.spacing()):
                # Counting them for `earlier` could download the earlier default model.
                vars(earlier.training)["units"] = self.training.units
            if earlier.training.charged()[0] in costs:
                earlier._adopt(ledger, 0)
                return ledger.latest(self.account, {earlier._resolved_key(0)}, self.replaces)
        return None

    def _check_one_start(self, outcomes: list[Model | Charge]) -> None:
        """Repeats are evaluated against one start, and `init_from` may have been trained again."""
        starts = {each.get(INITIAL) for each in outcomes if not isinstance(each, Charge)}
        if self.has_start and any(isinstance(each, Charge) for each in outcomes):
            starts.add(self.training.initial)
        if len(starts) > 1:
            raise InputError(
                "the release in `init_from` has changed since its first repeats were paid for; "
                f"lower `repeats`, or run `dplib retrain {self.training.name}` to train all anew"
            )

    def _check_one_design(self, outcomes: list[Model | Charge]) -> None:
        """Repeats are opened as one model, and the paid ones may have had other defaults."""
        name, paid = self.training.name, [o for o in outcomes if not isinstance(o, Charge)]
        runs: list[RunFacts] = [parse_run(name, each[RUN]) for each in paid]
        if len(paid) < len(outcomes):
            runs.append(self.training.run)
        elif all(run.config == runs[0].config for run in runs):  # which needs no torch
            return
        if any(_design(run) != _design(runs[0]) for run in runs[1:]):
            raise InputError(
                f"some repeats of {name} were paid for under an earlier dplib's defaults, and the "
                "others would have another model or other steps; lower `repeats`, or run "
                f"`dplib retrain {name}` to train all anew. Nothing was charged."
            )

    def _refuse_windows(self, ledger: Ledger, keys: frozenset[str], cost: Cost) -> None:
        """On private data a window is the unit only of trainings that are paid for already."""
        if cost.mechanisms and (problem := self.training.dataset.unit_problem):
            found = ledger.latest(self.account, keys, self.replaces)
            if not (found and found.cost == cost):
                raise InputError(f"{self.training.name} {problem} Nothing was charged.")

    def _given_keys(self, repeat: int, of_arm: str | None = None) -> frozenset[str]:
        """The keys that need no model to be built."""
        params, name, digest = self.training.params, of_arm or self.training.name, self.data_digest
        standing = standing_keys(params, name, digest, repeat, self.training.has_earlier_defaults)
        return standing | {given_key(training_settings(params, name), digest, repeat)}

    def _resolved_key(self, repeat: int) -> str:
        run = self.training.facts | {"data_digest": self.data_digest}
        return resolved_key(run, self.training.initial, repeat)

    def _keys(self, repeat: int) -> frozenset[str]:
        return self._given_keys(repeat) | (
            {self._resolved_key(repeat)} if self.has_start else set()
        )

    def _fingerprint(self, repeat: int) -> str:
        """A checkpoint is continued only with the same noise, values and initial model."""
        # Sums over different held-out units could not be compared.
        scored_on = [self.test_digest] if self.training.experiment.search else []
        return f"{self._hash([self._noise, self.data_digest, *scored_on])}:{repeat}"

    def _adopt(self, ledger: Ledger, repeat: int) -> None:
        """Give its keys to a training of a ledger of format 4, whose fingerprint held them."""
        given = training_settings(self.training.params, self.training.name)
        settings = sorted({**given, "repeats": None}.items())
        for charge in ledger.without_keys(self.account) if self.has_start else ():
            if charge.fingerprint.endswith(f":{repeat}") and (
                charge.cost.mechanisms or not charge.result
            ):
                was = self._hash([charge.experiment, settings, self._noise, self.data_digest])
                if charge.fingerprint == f"{was}:{repeat}":
                    ledger.add_keys(charge, self._keys(repeat), self._fingerprint(repeat))

    @property
    def _noise(self) -> list[list[Any]]:
        plan = self.training.plan
        return [[*astuple(each.cost), each.clip_norm, plan.rule] for each in plan.entries]

    def _hash(self, facts: list[Any]) -> str:
        return sha256(json_bytes(facts) + self._weights).hexdigest()

    @cached_property
    def _weights(self) -> bytes:
        return self.training.workload.weights(self.training.model)


def _design(run: RunFacts) -> object:
    """A training's model and steps. A stored config may leave out what is now spelt out."""
    steps = run.mechanism and (run.mechanism.steps, run.mechanism.sample_rate)
    return workload_from(run.config).config() | {"data": None}, steps
