"""The forecast error when each reading of the history may be off by a little."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dplib.data.series.panel import Panel
from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.evaluation.pgd import AttackLoss, Ball, curve, pgd_attack, why_not_attackable
from dplib.privacy.clipping import Batch
from dplib.results.evaluation import RADIUS_MULTIPLES, Estimate, Robustness
from dplib.workloads.diffusion.backtests import SCORABLE_AMONG, spread_windows
from dplib.workloads.diffusion.config import HistoryAttackSettings, SeriesEvaluation
from dplib.workloads.diffusion.evaluation import squared_errors
from dplib.workloads.diffusion.features import window_scale
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.results import RMSE
from dplib.workloads.diffusion.windows import without_target

_VALUES_AT_ONCE = 200_000  # of the windows; a backward pass holds every layer's activations


@dataclass(frozen=True)
class HistoryAttack:
    """Windows whose observed readings are changed, in units of each one's standard deviation."""

    forecaster: Forecaster
    batch: Batch  # with the `noise` that every forecast starts from
    scale: Tensor

    def ball(self, radius: float) -> Ball:
        """A missing reading stays missing, and none goes below the least that the data may hold."""
        values, observed = self.batch["values"], self.batch["observed"]
        low = (self.forecaster.floor - values) / window_scale(values, observed)[1]
        box = low.where(observed, 0), torch.where(observed, math.inf, 0)
        return Ball.around(torch.zeros_like(values), "linf", radius, box)

    def attack_loss(self, change: Tensor, rows: Tensor) -> AttackLoss:
        """Each window's squared error. The loss has no floor, at which its gradient would end."""
        batch = {key: tensor[rows] for key, tensor in self.batch.items()}
        _, deviation = window_scale(batch["values"], batch["observed"])
        asked = without_target(batch) | {"values": batch["values"] + deviation * change}
        mean = self.forecaster.predict(asked, batch["noise"], self.forecaster.cost_of_mean[1]).mean
        floored = mean.clamp(min=self.forecaster.floor)
        return AttackLoss(*(squared_errors(point, batch, self.scale) for point in (mean, floored)))

    @torch.no_grad()
    def errors(self, change: Tensor) -> Tensor:
        """Each window's squared error after one change."""
        return self.attack_loss(change, torch.arange(len(change))).value.cpu()

    def worst(self, radius: float, settings: HistoryAttackSettings, rng: torch.Generator) -> Tensor:
        """Each window's largest squared error that PGD finds."""
        ball = self.ball(radius)
        return pgd_attack(self.attack_loss, ball, settings.steps, settings.restarts, rng).cpu()


def attack(
    forecaster: Forecaster,
    test: Panel,
    scale: Tensor,
    settings: SeriesEvaluation,
    since: int | None = None,
) -> Robustness | None:
    """The RMSE under the worst change that PGD finds, and under a random one of the same size."""
    limits, device = settings.robustness, forecaster.device
    if not limits.records:
        return None
    generator, scale = torch.Generator().manual_seed(settings.seed), scale.to(device)
    # More are drawn than are attacked, since those with few readings are dropped.
    drawn = max(limits.records, SCORABLE_AMONG)
    batch, _, clusters = spread_windows(test, forecaster.shape, "forecast", drawn, generator, since)
    samples, _ = forecaster.cost_of_mean
    batch["noise"] = torch.randn(*batch["wanted"].shape, samples, generator=generator)
    chosen = torch.randperm(len(clusters), generator=generator)[: limits.records]
    pieces = [
        HistoryAttack(forecaster, {key: batch[key][rows].to(device) for key in batch}, scale)
        for rows in chosen.split(max(_VALUES_AT_ONCE // batch["values"][0].numel(), 1))
    ]
    resampled = ClusterBootstrap(clusters[chosen.numpy()], settings.seed)
    readings = batch["wanted"][chosen].sum((1, 2)).double().numpy()

    def rmse(errors: Tensor) -> Estimate:
        return resampled.estimate(np.sqrt(resampled.means(errors.numpy(), readings)))

    worst = torch.cat([each.errors(each.ball(0).centre) for each in pieces])
    # At a random point, since the deviation of a flat history has no derivative.
    start = pieces[0].ball(limits.radius).random(generator)
    reason = why_not_attackable(pieces[0].attack_loss, start)
    found = Robustness(
        metric=RMSE.key, records=len(chosen), clean=rmse(worst), curves=[], reason=reason
    )
    if reason:
        return found
    by_pgd, by_chance = [], []
    for radius in (multiple * limits.radius for multiple in RADIUS_MULTIPLES):
        random = torch.cat([each.errors(each.ball(radius).random(generator)) for each in pieces])
        ascended = torch.cat([each.worst(radius, limits, generator) for each in pieces])
        worst = worst.fmax(random).fmax(ascended)  # a smaller change is open to the attack too
        by_pgd.append(rmse(worst))
        by_chance.append(rmse(random))
    found.curves = [
        curve("linf", "pgd", limits.radius, by_pgd),
        curve("linf", "random", limits.radius, by_chance),
    ]
    return found
