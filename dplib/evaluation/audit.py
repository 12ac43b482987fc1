"""Run the real training loop on canaries, and see whether it leaks more than it claims.

Each canary is a unit whose gradient is far over the clip norm, on coordinates of its own. A fair
coin puts it in the data or not, and the auditor guesses the coins from the final weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, ndtr, ndtri
from scipy.stats import binom
from torch import Tensor, nn

from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.accounting import gaussian_epsilon
from dplib.privacy.clipping import Batch, Style
from dplib.privacy.statement import total_epsilon
from dplib.privacy.stream import SecretStream
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer

_GUESSED_SHARE = 0.1  # fixed beforehand: trying several would use up the 5% chance of error
_BLOCKS = 4  # a canary spreads over several, so that clipping them apart is audited too
_PULL = 10.0  # a canary's gradient in each of its coordinates; the clip norm is 1


@dataclass(frozen=True)
class Audit:
    """An audit's outcome. The bounds are lower bounds on epsilon, each at 95% confidence."""

    clipping: Style
    claimed_epsilon: float
    noise_multiplier: float
    canaries: int
    guesses: int
    correct: int
    approximate_dp_bound: float
    gaussian_dp_bound: float | None  # only without sampling, where the curve is Gaussian
    lower_bound: float
    verdict: Literal["consistent", "violated", "inconclusive"]


class _Rows(nn.Module):
    """A table that counts as a hidden matrix, which an `nn.Embedding` does not."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, 2))

    def forward(self, canary: Tensor) -> Tensor:
        return F.embedding(canary, self.weight)


class Canaries(nn.Module):
    """Canary i pulls on row i of each matrix, and on nothing else. The last two share a block."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(_Rows(count) for _ in range(_BLOCKS - 1))
        self.matrices.extend(
            nn.Embedding.from_pretrained(torch.zeros(count, 1), freeze=False) for _ in range(2)
        )

    def forward(self, canary: Tensor) -> Tensor:
        return torch.cat([matrix(canary) for matrix in self.matrices], 1).sum(1)


def audit(
    privacy: Privacy,
    canaries: int,
    clipping: Style,
    sample_rate: float = 1.0,
    steps: int = 1,
    key: bytes | None = None,
) -> Audit:
    """Audit one training. `key` makes the outcome repeatable, for tests."""
    stream = SecretStream(key)
    coins = stream.child("coins").unit_uniforms(np.arange(canaries), 1)[:, 0] < 0.5
    training = Training(
        steps=steps,
        batch_size=max(round(sample_rate * canaries), 1),
        clip_norm=1.0,
        clipping=clipping,
        optimizer="sgd",
        learning_rate=1.0,
        momentum=0.0,
        ema=0.0,
    )
    plan = plan_training(privacy, training, canaries)
    claim = total_epsilon(plan.mechanism.entries, privacy.delta).epsilon

    model, included = Canaries(canaries), coins.nonzero()[:, 0]
    objective = Objective(model, _loss, TensorRecords({"canary": included}, units=included))
    Trainer(objective, plan, Runtime(), stream.child("training")).run()

    with torch.no_grad():
        ranking = model.cpu()(torch.arange(canaries)).argsort()  # those pulled furthest come last
    each_way = max(round(_GUESSED_SHARE * canaries / 2), 1)
    guesses = 2 * each_way
    correct = int(coins[ranking[-each_way:]].sum() + (~coins[ranking[:each_way]]).sum())

    def bounds(correct: int) -> tuple[float, float | None]:
        counts = (canaries, guesses, correct, privacy.delta)
        gaussian = gaussian_dp_bound(*counts) if plan.mechanism.sample_rate == 1 else None
        return approximate_dp_bound(*counts), gaussian

    def deciding(correct: int) -> float:
        # One test decides, the stronger that applies: the larger of two would err twice as often.
        approximate, gaussian = bounds(correct)
        return approximate if gaussian is None else gaussian

    verdict: Literal["consistent", "violated", "inconclusive"] = "consistent"
    if deciding(correct) > claim:
        verdict = "violated"
    elif deciding(guesses) <= claim:  # not even perfect guesses could have refuted the claim
        verdict = "inconclusive"
    return Audit(
        clipping,
        claim,
        plan.mechanism.noise_multiplier,
        canaries,
        guesses,
        correct,
        *bounds(correct),
        deciding(correct),
        verdict,
    )


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return 1 - _PULL * model(batch["canary"])  # a loss near zero would be clipped in the slow loop


_ERROR = 0.05


def approximate_dp_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The (epsilon, delta) test of Steinke, Nasr and Jagielski (2023), valid for any mechanism.

    Of `guesses` guesses about `canaries` fair coins, `correct` were right. The bound is the largest
    epsilon under which that is too good to be chance, at 95% confidence.
    """

    def refuted(epsilon: float) -> bool:
        # Under the claim, the correct guesses are no more than those of randomised response.
        at_least = binom.sf(np.arange(correct, -1, -1) - 1, guesses, expit(epsilon))
        slack = np.max((at_least[1:] - at_least[0]) / np.arange(1, correct + 1), initial=0)
        return bool(at_least[0] + 2 * canaries * delta * slack < _ERROR)

    return _largest(refuted)


def gaussian_dp_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The f-DP test of Mahloujifar, Melis and Chaudhuri (2025), for a Gaussian trade-off curve."""

    def refuted(mu: float) -> bool:
        # Suppose the outcome had a 5% chance, and add up the right and wrong guesses this forces.
        right, wrong = _ERROR * correct / canaries, _ERROR * (guesses - correct) / canaries
        for count in range(correct - 1, -1, -1):
            forced = max(wrong, float(ndtr(ndtri(right) - mu)))
            if forced == wrong:
                break
            right, wrong = min(1.0, right + (forced - wrong) * count / (guesses - count)), forced
        return right + wrong > guesses / canaries

    mu = _largest(refuted)
    return gaussian_epsilon(mu, delta) if mu else 0.0


def _largest(refuted: Callable[[float], bool]) -> float:
    low, high = 0.0, 64.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if refuted(middle) else (low, middle)
    return low
