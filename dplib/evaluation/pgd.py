"""Projected gradient ascent on a model's input (Madry et al., ICLR 2018), and its curves."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dplib.privacy.clipping.gpu_guards import DifferentiableRNNs
from dplib.results.evaluation import (
    RADIUS_MULTIPLES,
    Attack,
    Curve,
    Estimate,
    MetricValues,
    Norm,
    Point,
    Robustness,
)
from dplib.results.metrics import Metric, attack_metrics

Box = tuple[Tensor, Tensor]

_STEP = 0.25  # of the radius


class AttackLoss(NamedTuple):
    """What each changed input does to the model."""

    loss: Tensor  # (rows,) whose gradient is followed
    value: Tensor  # (rows,) whose largest is kept; inf ends the attack on that row


Measure = Callable[[Tensor, Tensor], AttackLoss]  # of changed inputs, and which rows they stand for


@dataclass(frozen=True)
class Ball:
    """The inputs within `radius` of each row of `centre`, and between `low` and `high`."""

    centre: Tensor
    norm: Norm
    radius: float
    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, centre: Tensor, norm: Norm, radius: float, box: Box | None) -> Self:
        """An entry whose low bound is above its high one stays as it is."""
        bounds = box or (-math.inf, math.inf)
        low, high = (torch.as_tensor(bound).to(centre) for bound in bounds)
        low, high = (bound.where(low <= high, centre) for bound in (low, high))
        # A clean input outside the box is allowed too, or clamping could leave the ball.
        return cls(centre, norm, radius, low.minimum(centre), high.maximum(centre))

    def of(self, rows: Tensor) -> Self:
        """The ball of some rows."""
        return type(self)(
            self.centre[rows], self.norm, self.radius, self.low[rows], self.high[rows]
        )

    def steepest(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The direction of norm 1 that gains most. It wastes no length on the box's walls."""
        free = torch.where(gradient > 0, x < self.high, x > self.low)
        gradient = gradient.where(free & gradient.isfinite(), 0)
        return gradient.sign() if self.norm == "linf" else _normalized(gradient)

    def project(self, x: Tensor) -> Tensor:
        """Back into the ball, then into the box."""
        change = x - self.centre
        if self.norm == "linf":
            change = change.clamp(-self.radius, self.radius)
        else:
            change = change.renorm(2, 0, self.radius)
        return (self.centre + change).clamp(self.low, self.high)

    def random(self, generator: torch.Generator) -> Tensor:
        """A random change of the full size: a corner in l-infinity, a point of the sphere in l2."""
        direction = torch.randn(self.centre.shape, generator=generator).to(self.centre)
        return self.project(self.centre + self.radius * self.steepest(self.centre, direction))


def pgd_attack(
    measure: Measure, ball: Ball, steps: int, restarts: int, generator: torch.Generator
) -> Tensor:
    """Each row's largest `value` at any step of any start. The first start is the clean input."""
    step = ball.radius * max(_STEP, 1 / steps)  # a few steps still reach the edge
    worst = ball.centre.new_full((len(ball.centre),), -math.inf)
    for restart in range(restarts):
        rows = (worst < math.inf).nonzero()[:, 0]
        x = (ball.random(generator) if restart else ball.centre)[rows]
        for remaining in range(steps, -1, -1):
            if not len(rows):
                break
            with torch.set_grad_enabled(remaining > 0):
                loss, value = _measured(measure, x.requires_grad_(), rows)
                worst[rows] = worst[rows].fmax(value.detach().to(worst))
                if not remaining:
                    break
                [gradient] = torch.autograd.grad(loss.sum(), x)
            x, own, going = x.detach(), ball.of(rows), worst[rows] < math.inf
            x, rows = own.project(x + step * own.steepest(x, gradient))[going], rows[going]
    return worst


@torch.enable_grad()
def why_not_attackable(measure: Measure, x: Tensor) -> str | None:
    """Without a gradient the attack finds nothing, which must not pass for robustness."""
    x = x.clone().requires_grad_()
    try:
        loss, _ = _measured(measure, x, torch.arange(len(x), device=x.device))
        [gradient] = torch.autograd.grad(loss.sum(), x)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # its text could quote values
        return "the model cannot be differentiated with respect to its input"
    if not gradient.nan_to_num(0, 0, 0).any():
        return "the model's gradient with respect to its input is zero or not finite"
    return None


def _measured(measure: Measure, x: Tensor, rows: Tensor) -> AttackLoss:
    with nullcontext() if x.is_cpu else DifferentiableRNNs():
        return measure(x, rows)


def _normalized(x: Tensor) -> Tensor:
    flat = x.flatten(1).double()  # the square of a tiny gradient would round to zero
    return (flat / flat.norm(dim=1, keepdim=True)).nan_to_num().to(x).view_as(x)


def curve(norm: Norm, attack: Attack, radius: float, estimates: Iterable[Estimate]) -> Curve:
    """A curve from the estimate at each of `RADIUS_MULTIPLES`."""
    pairs = zip(RADIUS_MULTIPLES, estimates, strict=True)
    points = [Point(radius=multiple * radius, **dict(estimate)) for multiple, estimate in pairs]
    return Curve(norm=norm, attack=attack, radius=radius, points=points)


def headline(robustness: Robustness | None, metric: Metric) -> MetricValues:
    """The metric on the attacked records: as they are, and under PGD in each norm."""
    if robustness is None:
        return {}
    keys, curves = _keys(metric), (each for each in robustness.curves if each.attack == "pgd")
    attacked = {keys[each.norm]: each.at_radius.value for each in curves}
    return {keys["clean"]: robustness.clean.value} | attacked


def metric_names(metric: Metric, norms: Iterable[Norm]) -> set[str]:
    """The keys of `headline`, for a model that has a gradient."""
    return {_keys(metric)[each] for each in ("clean", *norms)}


def _keys(metric: Metric) -> dict[str, str]:
    clean, linf, l2 = attack_metrics(metric)
    return {"clean": clean.key, "linf": linf.key, "l2": l2.key}
