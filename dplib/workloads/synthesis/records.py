"""Training rows for the private loop: a unit's weeks, each with what came before it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.privacy.stream import SecretStream, UnitDraws, UnitIds
from dplib.workloads.common.series.layers import noise_levels
from dplib.workloads.synthesis.features import (
    MEMORY,
    STYLE,
    describe,
    describe_home,
    encode,
    style_of,
)
from dplib.workloads.synthesis.weeks import DAYS, AnyWeeks, Weeks

_MOST_SCORED = 24  # steps of each day, so that a step costs about the same at any frequency
_POWER = 1.3  # more rows near the clean end, where a home's standby is resolved
_STYLE_DRAWS = 16
_FIRST_WEEKS = 0.4  # the share of rows treated as a home's first week, in which its habits form

# For units at some positions: the typical level, and the (units, period) usual profile.
PopulationScale = Callable[[Tensor], tuple[float, Tensor]]


@dataclass(frozen=True)
class WeekRecords:
    """A unit that is sampled gives `per_unit` of its weeks, picked anew each time."""

    weeks: AnyWeeks
    per_unit: int
    population_scale: PopulationScale  # called at each step, as the statistics come later

    @property
    def unit_ids(self) -> UnitIds:
        return self.weeks.unit_ids

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        weeks, units = self.weeks, torch.from_numpy(chosen.repeat(self.per_unit))
        counts = weeks.counts[units]
        pick, memory, shift = draws.uniform("week", self.per_unit, 3).flatten(0, 1).T
        within, first = (pick * counts).long(), weeks.counts.cumsum(0)[units] - counts
        # The weeks before it stand for the home's first ones; they wrap round to its last.
        back = torch.arange(MEMORY + 1)
        rows = first[:, None] + (within[:, None] - back) % counts[:, None]
        wanted = ((memory - _FIRST_WEEKS) / (1 - _FIRST_WEEKS) * MEMORY).ceil()
        known = back[1:] <= torch.minimum(wanted, counts - 1)[:, None]
        typical, usual = self.population_scale(units)
        loads, observed = weeks.take(rows)
        loads = loads / typical
        home = describe_home(loads[:, 1:], known, loads[:, 0].mean((1, 2)), usual)

        # A unit's times are evenly spread, which steadies its gradient.
        time = (draws.uniform("time", 1) + torch.arange(self.per_unit)) / self.per_unit
        time, clean = time.flatten().float() ** _POWER, encode(loads[:, 0])
        style = style_of(clean)
        signal, noise = (level[:, None, None] for level in noise_levels(time))
        drawn = draws.normal("noise", self.per_unit, DAYS, weeks.period).flatten(0, 1).float()
        steps, conditions = describe(signal * clean + noise * drawn, time, home, style)
        batch = {"steps": steps, "v": signal * drawn - noise * clean}
        batch["observed"] = observed[:, 0].float()
        if weeks.period > _MOST_SCORED:
            slots = (torch.arange(_MOST_SCORED) + shift[:, None]) * weeks.period / _MOST_SCORED
            slots = slots.long().clamp(max=weeks.period - 1)
            own = torch.arange(len(units))[:, None]
            batch = {key: each[own, :, slots].transpose(1, 2) for key, each in batch.items()}
        batch = {key: each.contiguous() for key, each in batch.items()}
        batch |= {"conditions": conditions, "traits": home.traits, "style": style}
        offsets = draws.uniform("style time", self.per_unit, 1).flatten(0, 1).float()
        batch["times"] = (offsets + torch.arange(_STYLE_DRAWS)) / _STYLE_DRAWS
        drawn = draws.normal("style", self.per_unit, _STYLE_DRAWS, STYLE)
        return batch | {"style_noise": drawn.flatten(0, 1).float()}, units

    def example_batch(self) -> Batch:
        draws, period = UnitDraws(SecretStream(b"stand-in"), np.arange(4)), self.weeks.period
        made_up = Weeks.made(2 * draws.uniform("loads", 2, DAYS, period).float())
        records = WeekRecords(made_up, 1, lambda units: (1.0, torch.ones(len(units), period)))
        return records.rows(np.arange(4), draws)[0]
