"""Whether a new model passes its gates, and whether it replaces the model in service.

Anyone can see whether a release appears. So both rest on noised sums over the held-out units, which
are drawn once and stored. A gate that cannot be noised is judged on its exact figure, and the
statement then says so.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from dplib.errors import InputError
from dplib.files import read_json
from dplib.ledger.budget import BudgetError, Cost
from dplib.ledger.charges import Charge
from dplib.params.experiments import Gate, failures
from dplib.privacy.accounting import noise_for_share, round_up
from dplib.privacy.statement import GATED, Gaussian, Statement
from dplib.registry import workload_from
from dplib.release.folder import altered_files, read_settings, read_statement, write_release
from dplib.stages.held_out import UNIT_SPREAD, HeldOut, answer_of
from dplib.stages.paid import paid_model
from dplib.stages.public import declare_budgets
from dplib.stages.trained import INITIAL, WEIGHTS
from dplib.startup import shareable_files
from dplib.workspace.paths import RELEASES, out

_GATES, _PROMOTION = "gates", "promotion"
_GATE_DRAWS = 2  # for one model: its first gates, and one change that needs other sums
_SHARE = 1 / 6  # of the training's privacy, for each draw. All three stay well within its epsilon
_LEAST_NOISE = 0.002  # for each held-out unit. With many units, no more precision is needed
_WIDEST_MARGIN = 0.25  # of a figure's range. With fewer units, a noised gate is a toss of a coin
_DEVIATIONS, _TOLERANCE = 3.0, 0.01  # a model is clearly worse beyond both


@dataclass
class Promotion(HeldOut):
    """The decisions on one paid training."""

    training: Charge

    def failed_gates(self) -> list[str]:
        """A line for each gate that is not passed."""
        gates = self.experiment.require
        limits = sha256(repr(sorted(gates.items())).encode()).hexdigest()
        passed = f"passed:{self.training.id}:{limits}{self._choices if gates else ''}"
        if not gates or self.ledger.latest(self.account, {passed}):  # on the data of that day
            return []
        noised = self._noised_figures(gates)
        if exact := {name: gate for name, gate in gates.items() if name not in noised}:
            self.ledger.add_keys(self.training, [self._gated_key])
        lines = failures({name: gates[name] for name in noised}, noised)
        lines = [f"with noise, {line}" for line in lines] + exact_failures(self.name, exact)
        if not lines and self.account.budget:
            self.ledger.add_keys(self.training, [passed])
        return lines

    def is_gated_exactly(self) -> bool:
        """Whether an exact figure has ever had a say in this model's release."""
        stated = self._serving
        was = stated and stated.id == self.training.id and GATED in stated.not_covered
        return bool(was or self.ledger.latest(self.account, {self._gated_key}))

    def why_not(self) -> str | None:
        """Why the model in service stays, if this one is clearly worse."""
        is_serving = self._serving and self._serving.id == self.training.id
        if is_serving or self.experiment.release.promote == "always":
            return None
        made = self.ledger.checks(_PROMOTION, self.training.id)
        answer = answer_of(made[0]) if made else self._compare()
        if not answer or answer["excess"] <= answer["threshold"]:
            return None
        if not self._serving:
            self._put_back(answer)
        return (
            f"it is clearly worse than the model of {answer['incumbent']['created'][:10]}. "
            f"With noise, the held-out units' loss is {answer['excess']:.2f} higher, and "
            f"{answer['threshold']:.2f} is allowed. To release it all the same, set "
            "`release.promote: always`"
        )

    def entries(self) -> list[Gaussian]:
        """All that was drawn to decide on this model."""
        made = (
            c for kind in (_GATES, _PROMOTION) for c in self.ledger.checks(kind, self.training.id)
        )
        return [entry for c in made for entry in c.cost.mechanisms if isinstance(entry, Gaussian)]

    def _noised_figures(self, gates: Mapping[str, Gate]) -> dict[str, float]:
        margin = 2 * self._noise / max(self.dataset.held_out_units, 1)
        if margin > _WIDEST_MARGIN or not self.account.split or self.is_gated_exactly():
            return {}
        workload = self.workload()
        names = gates.keys() & workload.noised_gates(self.experiment.evaluation)
        caps = {name: self._cap(name, gates[name]) for name in sorted(names)}
        keys = {name: f"{name} up to {cap:g}{self._choices}" for name, cap in caps.items()}
        made = self.ledger.checks(_GATES, self.training.id)
        means = {key: mean for each in made for key, mean in answer_of(each).items()}
        may_draw = len(made) < _GATE_DRAWS and self._are_apart()
        if (new := [name for name in keys if keys[name] not in means]) and may_draw:
            model = workload.from_weights(self.weights())
            scores = workload.unit_scores(model, self.splits()["test"], self.device, 1.0)
            shares = {keys[n]: (scores[n].values / caps[n]) ** _power(n) for n in new}
            fingerprint = f"{_GATES}:{self.training.id}:{len(made)}"
            with suppress(BudgetError):
                means |= self.draw(fingerprint, self._cost(_GATES), lambda sums: sums.means(shares))
        return {n: caps[n] * means[keys[n]] ** (1 / _power(n)) for n in keys if keys[n] in means}

    def _cap(self, name: str, gate: Gate) -> float:
        """The most that a unit counts for. It is round, so a small change needs no new draw."""
        limit = max(gate.at_least or 0, gate.at_most or 0)
        if self.experiment.metrics[name].is_share or not limit:
            return 1.0
        return 2.0 ** math.ceil(math.log2(limit) + 2 / _power(name))

    def _incumbent(self) -> Charge | None:
        """The training that this one has to match. Going back to an earlier one needs no test."""
        stated = self._serving
        if not (stated and self._are_apart()):
            return None
        earlier = self.ledger.balance(self.account).charges
        ids = [each.id for each in earlier]
        if self.training.id not in ids or stated.id not in ids[: ids.index(self.training.id)]:
            return None
        found = earlier[ids.index(stated.id)]
        return found if found.unit == self.training.unit and not stated.public_data else None

    def close(self) -> None:
        """Note that the model has been judged once."""
        self.ledger.add_keys(self.training, [self._judged_key])

    def _are_apart(self) -> bool:
        """Whether the units that are held out now can have had no part in the training."""
        if not self.training.side or self.training.side != self.account.side(is_held_out=False):
            return False
        if self.dataset.unit:
            return True
        # A record's side follows from its cells, which may differ in a later export. Whether they
        # do is private, so no later run draws.
        is_first = not self.ledger.latest(self.account, {self._judged_key})
        return is_first and self.present_digest() == self.data_digest()

    def _put_back(self, verdict: Mapping[str, Any]) -> None:
        """Write again the release that this model failed to replace, as in a new clone."""
        stated = Statement.model_validate(verdict["incumbent"])
        incumbent = self.ledger.find(stated.id)
        files = paid_model(self.ledger, incumbent)
        is_anothers = verdict["experiment"] in self.params.experiments.keys() - {self.name}
        if is_anothers or not (incumbent and files):
            return
        if self.ledger.has_sources(incumbent):
            declare_budgets(self.params, self.ledger)
            self.ledger.check_sources(incumbent)
        workload = workload_from(verdict["config"]).with_initial_weights(files.get(INITIAL))
        model_files, _ = workload.export(files[WEIGHTS])
        with shareable_files():  # with the config as it was, which a new export might not give
            write_release(RELEASES / self.name, model_files, verdict["config"], stated)

    def _compare(self) -> dict[str, Any] | None:
        if not ((incumbent := self._incumbent()) and self._serving):
            return None
        if altered_files(RELEASES / self.name, self._serving):  # which can serve nobody
            return None
        units = self.dataset.held_out_units
        deviation = math.hypot(self._noise, UNIT_SPREAD * math.sqrt(units)) / units
        if (threshold := _DEVIATIONS * deviation + _TOLERANCE) >= 0.5:  # too few units to tell
            return None
        old, new = self.opened(incumbent), self.opened(self.training)
        if not (old and new) or old[0].task() != new[0].task():
            return None
        excess = self.losses(*new) - self.losses(*old)
        facts = {"threshold": threshold, "incumbent": self._serving.model_dump(mode="json")}
        facts |= {"experiment": self.name, "config": read_settings(RELEASES / self.name)}
        with suppress(BudgetError):
            return dict(
                self.draw(
                    f"{_PROMOTION}:{self.training.id}:{incumbent.id}",
                    self._cost(_PROMOTION),
                    lambda sums: {"excess": sums.total(excess, 1) / units} | facts,
                )
            )
        return None

    def _cost(self, purpose: str) -> Cost:
        return Cost.of_check(purpose, self._noise, float(f"{self.training.cost.delta / 10:.3g}"))

    @cached_property
    def _noise(self) -> float:
        noise = noise_for_share(_SHARE, self.training.cost.epsilon, self.training.cost.delta)
        if not self.dataset.unit and (limit := self.ledger.balance(self.account).limit):
            # A record may change sides between exports. The ledger's total for the training side
            # still covers it, provided that a model's draws cost less than its training.
            cost, scores = self.training.cost, self.training.cost.scores or Cost()
            for order in (rule.order for rule in limit.rules):
                draws = (_GATE_DRAWS + 1) * order / 2
                room = cost.divergence(order) - scores.divergence(order)  # a search drew those
                noise = max(noise, math.sqrt(draws / room))
        return round_up(max(noise, _LEAST_NOISE * self.dataset.held_out_units), digits=3)

    @cached_property
    def _choices(self) -> str:
        """A suffix for keys, since a figure of other labels says nothing of those released now."""
        choices = self.workload().choices()
        return choices and f" at {choices}"

    @cached_property
    def _serving(self) -> Statement | None:
        with suppress(InputError):
            return read_statement(RELEASES / self.name)
        return None

    @property
    def _judged_key(self) -> str:
        return f"judged:{self.training.id}"

    @property
    def _gated_key(self) -> str:
        return f"gated:{self.training.id}"


def exact_failures(name: str, gates: Mapping[str, Gate]) -> list[str]:
    """A line for each gate that the exact figures of the evaluation do not pass."""
    return failures(gates, read_json(out("evaluate", name) / "metrics.json")) if gates else []


def _power(metric: str) -> int:
    """A root of a mean of squares is noised in its squares."""
    return 2 if metric == "rmse" else 1
