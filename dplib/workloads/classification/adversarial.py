"""How many records a classifier still gets right when each may be changed a little."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dplib.evaluation.bootstrap import ClusterBootstrap, Floats, Integers
from dplib.evaluation.pgd import AttackLoss, Ball, Box, curve, pgd_attack, why_not_attackable
from dplib.results.evaluation import RADIUS_MULTIPLES, Attack, Estimate, Norm, Robustness
from dplib.workloads.classification.config import ArrayAttackSettings
from dplib.workloads.classification.results import ACCURACY

_VALUES_AT_ONCE = 100_000  # of the inputs; a backward pass holds every layer's activations


def margin_loss(model: nn.Module, labels: Tensor, x: Tensor, rows: Tensor) -> AttackLoss:
    """The log-odds against the label. Their gradient points where the cross-entropy's does, and
    does not round to zero for a confident model.
    """
    logits, true = model(x), labels[rows, None]
    odds = logits.scatter(1, true, -math.inf).logsumexp(1) - logits.gather(1, true)[:, 0]
    return AttackLoss(odds, odds.where(logits.argmax(1) == true[:, 0], math.inf))


def attack(
    model: nn.Module,
    x: Tensor,
    labels: Tensor,
    correct: Tensor,
    units: Integers,
    box: Box | None,
    settings: ArrayAttackSettings,
    seed: int,
) -> tuple[Robustness, Floats | None]:
    """The curves, and which records withstood l-infinity PGD at `radius`."""
    resampled, generator = ClusterBootstrap(units, seed), torch.Generator().manual_seed(seed)
    at_once = max(_VALUES_AT_ONCE // x[0].numel(), 1)
    measure = partial(margin_loss, model, labels)

    def accuracy(right: Tensor) -> Estimate:
        return resampled.estimate(resampled.means(_floats(right), np.ones(len(right))))

    def survivors(right: Tensor, norm: Norm, radius: float, steps: int, restarts: int) -> Tensor:
        left = right.clone()
        for rows in right.nonzero()[:, 0].split(at_once):
            ball = Ball.around(x[rows], norm, radius, box)
            own = partial(margin_loss, model, labels[rows])
            left[rows] = pgd_attack(own, ball, steps, restarts, generator) < math.inf
        return left

    reason = why_not_attackable(measure, x[:at_once])
    found = Robustness(
        metric=ACCURACY.key, records=len(x), clean=accuracy(correct), curves=[], reason=reason
    )
    if reason:
        return found, None
    radii: dict[Norm, float] = {"linf": settings.radius, "l2": settings.l2_radius}
    withstood = {}
    for norm, radius in radii.items():
        # What fooled the model at a smaller radius, or in one step, is open to PGD too.
        fgsm = pgd = correct
        right: dict[Attack, list[Tensor]] = {"fgsm": [], "pgd": []}
        for multiple in RADIUS_MULTIPLES:
            fgsm = survivors(fgsm, norm, multiple * radius, steps=1, restarts=1)
            pgd = survivors(pgd & fgsm, norm, multiple * radius, settings.steps, settings.restarts)
            right["fgsm"].append(fgsm)
            right["pgd"].append(pgd)
        found.curves += [curve(norm, name, radius, map(accuracy, right[name])) for name in right]
        withstood[norm] = right["pgd"][RADIUS_MULTIPLES.index(1)]
    return found, _floats(withstood["linf"])


def _floats(mask: Tensor) -> Floats:
    return mask.cpu().double().numpy()
