"""A paid search: a noisier trial of each candidate, a noised score for each, and then a final run.

The sample rate, steps and noise of every part are fixed before the first step, and only settings
that epsilon does not depend on follow the scores. So all the parts are accounted as one training.
The scores are counted in that epsilon too, so it holds for a unit on either side of the split, and
for one that is on both.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.optim.optimizers import prefixed, section
from dplib.params.search import Candidate
from dplib.params.training import Federated, Privacy, Training
from dplib.privacy.accounting import (
    LEAST_EPSILON,
    account,
    calibrate,
    gaussian_epsilon,
    gaussian_mu,
    round_up,
)
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.statement import SCORES, TRIALS, Choice, Gaussian, Trial
from dplib.privacy.stream import SecretStream
from dplib.training.checkpoints import Checkpoints, load_state_dict, state_dict
from dplib.training.diagnostics import History
from dplib.training.planning import Plan, plan_training
from dplib.training.trainer import Trainer

_TRIALS_SHARE = 0.1  # of the training's squared mu, for all the trials together
_SCORES_SHARE = (0.005, 0.1)  # the least and the most. Between them, it buys `_WANTED_ERROR`
_WANTED_ERROR = 0.002  # the deviation of the noise on a score
_HALF = 0.5  # a loss from 0 to 1 is summed less this, which halves the noise that it needs


@dataclass(frozen=True, kw_only=True)
class SearchPlan(Plan):
    """A final run with its trials. The fields of `Plan` hold what is so for every candidate."""

    finals: tuple[Plan, ...]  # for each candidate, the final run that follows if it wins
    trial_noise_multiplier: float
    scoring: GaussianSum  # of each trial's losses, and of the count of held-out units
    held_out_units: float  # a public figure

    @property
    def rate_factor(self) -> float:
        """A trial's learning rate over its candidate's.

        SGD's best rate falls as the noise rises. Adam and Muon divide by the noise themselves.
        """
        if self.training.optimizer != "sgd" or not self.trial_noise_multiplier:
            return 1.0
        return self.mechanism.noise_multiplier / self.trial_noise_multiplier

    def trial(self, number: int) -> Plan:
        """The plan of one candidate's trial."""
        final = self.finals[number]
        rate = final.training.learning_rate * self.rate_factor
        return replace(
            final,
            mechanism=replace(final.mechanism, noise_multiplier=self.trial_noise_multiplier),
            training=final.training.model_copy(update={"learning_rate": rate}),
        )

    @property
    def entries(self) -> tuple[Gaussian, ...]:
        """The final run and its statistics, the steps of all the trials, and their scores."""
        if not self.trial_noise_multiplier:
            return ()
        size = len(self.finals)
        stages = replace(self.mechanism, noise_multiplier=self.trial_noise_multiplier).entries
        trials = (
            s.model_copy(update={"steps": size * s.steps, "statistic": TRIALS}) for s in stages
        )
        scores = self.scoring.entry(SCORES).model_copy(update={"steps": size + 1})
        return (*super().entries, *trials, scores)

    def warnings(self) -> list[str]:
        return self.trial(0).warnings()

    def search_facts(self, candidates: Sequence[Candidate]) -> dict[str, Any]:
        """What run.json says of the search before it has run."""
        return {
            "candidates": [*candidates],
            "trial_noise_multiplier": self.trial_noise_multiplier,
            "trial_rate_factor": round(self.rate_factor, 6),
            "score_error": round_up(self.scoring.noise_std / self.held_out_units, digits=2),
        }


def plan_search(
    privacy: Privacy | None,
    candidates: Sequence[Training],
    expected_units: float,
    held_out_units: float,
    has_public: bool = False,
    statistics: Mapping[str, float] | None = None,
    beside: Sequence[Gaussian] = (),
    federated: Federated | None = None,
) -> SearchPlan:
    """Plan a search among `candidates`, as `plan_training` plans one training.

    With an epsilon in `privacy`, all of it costs that epsilon. A given noise multiplier is the
    final run's, and the trials add to its cost.
    """

    def plan(training: Training, privacy: Privacy | None, *paid: Gaussian) -> Plan:
        return plan_training(
            privacy, training, expected_units, federated, has_public, statistics, paid
        )

    def search(privacy: Privacy | None, trial_noise: float, score_noise: float) -> SearchPlan:
        finals = [replace(plan(each, privacy), statistics=alone.statistics) for each in candidates]
        shared = {replace(each.mechanism, clip_norm=None) for each in finals}
        if len(shared) > 1 or any(each.rule != alone.rule for each in finals):
            raise RuntimeError("the candidates differ in what is accounted")
        first = finals[0]
        if any(each.mechanism != first.mechanism for each in finals):  # in their clip norms
            first = replace(first, mechanism=shared.pop())
        return SearchPlan(
            **vars(first),
            finals=tuple(finals),
            trial_noise_multiplier=trial_noise,
            scoring=GaussianSum(_HALF, score_noise),
            held_out_units=held_out_units,
        )

    alone = plan(candidates[0], privacy, *beside)  # as it would be without a search
    if privacy is None:
        return search(None, 0.0, 0.0)
    noises = _search_noise(alone, privacy.delta, len(candidates), held_out_units)

    def at(noise_multiplier: float) -> SearchPlan:
        return search(Privacy(noise_multiplier=noise_multiplier, delta=privacy.delta), *noises)

    draft = at(alone.mechanism.noise_multiplier)
    if privacy.noise_multiplier:
        return draft
    searching = [each for each in draft.entries if each.statistic in (TRIALS, SCORES)]
    return at(plan(candidates[0], privacy, *searching, *beside).mechanism.noise_multiplier)


def _search_noise(alone: Plan, delta: float, size: int, held_out: float) -> tuple[float, float]:
    """The multipliers of the trials and of the scores, as shares of what `alone`'s steps cost."""
    steps = alone.mechanism
    epsilon = account([each.cost for each in steps.entries], delta).epsilon
    mu = gaussian_mu(max(epsilon, LEAST_EPSILON), delta)
    of_trials = max(gaussian_epsilon(mu * math.sqrt(_TRIALS_SHARE), delta), LEAST_EPSILON / 2)
    trial = calibrate(of_trials, delta, steps.sample_rate, size * steps.steps, steps.noise_decay)
    most, least = (math.sqrt((size + 1) / share) / mu for share in _SCORES_SHARE)
    score = min(max(_WANTED_ERROR * held_out / _HALF, least), most)
    return trial, round_up(score, digits=4)


class Attempt(NamedTuple):
    """One training of a new model from the search's initial weights."""

    trainer: Trainer
    weights: Callable[[], bytes]
    held_out_losses: Callable[[], NDArray[np.float64]]  # one for each unit, from its data alone


class Search:
    """The trials and the final run. `start` is given each one's plan and number, in turn."""

    def __init__(self, plan: SearchPlan, start: Callable[[Plan, int], Attempt]) -> None:
        self.plan, self._start = plan, start
        self.sums: list[float] = []  # noised, of the finished trials. Infinity if one diverged
        self.count = math.nan  # of the held-out units, noised
        self.totals: dict[str, Tensor] = {}  # the paid statistics, which all attempts share
        self._begin()  # now, so that the trainer's checks come before the charge

    @property
    def is_trial(self) -> bool:
        """Whether the present attempt is a trial, and not the final run."""
        return len(self.sums) < len(self.plan.finals)

    @property
    def winner(self) -> int:
        """The number of the candidate with the lowest noised score."""
        return int(np.argmin(self.sums))

    def advance(self) -> None:
        """Score the trial that has just ended, and begin the next attempt."""
        trainer, scoring, stream = self.attempt.trainer, self.plan.scoring, SecretStream()
        total = math.inf
        # The weights are noised already, so whether they are finite may be seen.
        if all(weight.isfinite().all() for weight in trainer.optimizer.weights.values()):
            losses = torch.from_numpy(self.attempt.held_out_losses()).nan_to_num(nan=1.0)
            total = scoring.privatize_scalars("score", losses - _HALF, stream)
            if math.isnan(self.count):
                halves = torch.full_like(losses, _HALF)
                self.count = scoring.privatize_scalars("count", halves, stream) / _HALF
        self.sums.append(total)
        self.totals = trainer.totals
        del trainer, self.attempt  # two large models may not fit
        self._begin()

    def choice(self, candidates: Sequence[Candidate]) -> Choice:
        """Each candidate's mean loss and the winner, all from noised sums."""
        count = self.count if self.count > 1 else 1.0
        trials = (
            Trial(
                settings=settings,
                score=round(min(max(total / count + _HALF, 0.0), 1.0), 5),
                diverged=total == math.inf,
            )
            for settings, total in zip(candidates, self.sums, strict=True)
        )
        margin = round_up(min(2 * self.plan.scoring.noise_std / count, 1.0), digits=2)
        return Choice(chosen=candidates[self.winner], trials=tuple(trials), margin=margin)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that has been noised so far, with the present attempt's progress."""
        trainer = self.attempt.trainer
        figures = torch.tensor([self.count, *self.sums], dtype=torch.float64)
        state = {"search": figures} | prefixed("statistics", trainer.totals)
        return state | (state_dict(trainer) if trainer.steps_taken else {})

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Have a new search continue from a `state_dict`."""
        self.count, *self.sums = state["search"].tolist()
        self.totals = section(state, "statistics")
        del self.attempt
        self._begin()
        if "steps_taken" in state:
            load_state_dict(self.attempt.trainer, state)

    def _begin(self) -> None:
        number = len(self.sums)
        plan = self.plan.trial(number) if self.is_trial else self.plan.finals[self.winner]
        self.attempt = self._start(plan, number)
        self.attempt.trainer.totals.update(self.totals)


def search_reserved(
    ledger: Ledger, search: Search, leased: Charge, watch: Callable[[History], None]
) -> bytes:
    """Finish the search, close its reservation, and only then return the final run's weights.

    Nothing of the scores is shown before that, since an unfinished search may have to begin again.
    """
    checkpoints = Checkpoints(ledger, leased, search.state_dict)
    if state := checkpoints.load():
        search.load_state_dict(state)
    while search.is_trial:
        label = f"Trial {len(search.sums) + 1} of {len(search.plan.finals)}"
        search.attempt.trainer.run(True, checkpoints.save_if_due, label)
        search.advance()
        checkpoints.save()
    return checkpoints.finish(search.attempt.trainer, search.attempt.weights, watch)
