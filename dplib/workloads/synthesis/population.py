"""What the generator knows of the population as a whole. All of it comes from noised sums.

A week's level is its mean reading. Here it is the logarithm of that over the typical level, so the
same wide prior serves any population, in any unit of measure.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from dplib.training.objective import Statistic
from dplib.workloads.synthesis.measures import autocorrelation
from dplib.workloads.synthesis.weeks import MOST_BINS, AnyWeeks, Weeks, binned, unbinned

GRID = torch.linspace(-6, 5, 551, dtype=torch.float64)

_PRIOR_DEVIATION = 0.8
_COSINES = 6
_LARGEST = 12.0  # typical levels; the moment that holds the mean stops growing here
_NEWTON_STEPS = 20


def moments(log_levels: Tensor) -> Tensor:
    """(weeks, moments) of norm at most 1: cosines of a rank, and the level itself."""
    orders = torch.arange(1, _COSINES + 1).to(log_levels)
    rank = torch.sigmoid((log_levels[:, None] - 0.4) / 0.6)
    cosines = torch.cos(math.pi * orders * rank) / orders.sqrt()
    level = (log_levels.exp().clamp(max=_LARGEST)[:, None] - 1) / 4
    rows = torch.cat([cosines, level], 1) / 1.4
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1)


def prior() -> Tensor:
    """The chance of each point of GRID: log-normal, with a long tail of homes that stand empty."""
    chances = torch.exp(-0.5 * (GRID / _PRIOR_DEVIATION) ** 2)
    chances += 0.01 * torch.exp(0.5 * GRID) * (GRID < 0)
    return chances / chances.sum()


def tilted(means: Tensor, ridge: float) -> Tensor:
    """The chances nearest to the prior whose moments are near `means`: the more so, the less ridge.

    They are prior * exp(moments @ tilt), where the tilt minimises the convex dual.
    """
    rows, log_prior, means = moments(GRID), prior().log(), means.clamp(-1, 1)
    tilt, identity = torch.zeros_like(means), torch.eye(len(means)).to(means)
    lengths = 0.5 ** torch.arange(20).to(means)[:, None]
    for _ in range(_NEWTON_STEPS):
        chances = (log_prior + rows @ tilt).softmax(0)
        centred = rows - chances @ rows
        curvature = centred.T @ (chances[:, None] * centred) + ridge * identity
        step = torch.linalg.solve(curvature, chances @ rows - means + ridge * tilt)
        tried = tilt - lengths * step
        duals = (log_prior + tried @ rows.T).logsumexp(1) - tried @ means
        tilt = tried[(duals + ridge / 2 * tried.square().sum(1)).argmin()]
    return (log_prior + rows @ tilt).softmax(0)


def quantiles(chances: Tensor, shares: Tensor) -> Tensor:
    """The log level below which each share of the weeks lies."""
    places = torch.searchsorted(chances.cumsum(0), shares.to(chances).contiguous())
    return GRID[places.clamp(max=len(GRID) - 1)]


# In the order in which they are taken, with each one's share of the budget.
# Releases hold exactly these, so another needs a key in the workload's config.
SHARES = {
    "typical level and daily swing": 0.03,
    "spread of weekly levels": 0.13,
    "change of level from week to week": 0.01,
    "mean daily profile": 0.15,
    "daily peaks of small and of large homes": 0.03,
}
# The same under the config's `paid_texture`. The levels, the profile and the peaks gain more from
# larger shares than the training loses.
TEXTURED_SHARES = SHARES | {
    "spread of weekly levels": 0.2,
    "mean daily profile": 0.18,
    "daily peaks of small and of large homes": 0.1,
    "correlation of a reading with the next": 0.015,
    "resolution of the meters": 0.005,
}
TEXTURE = ("correlation", "resolution")  # the buffers that only `paid_texture` has

_SPAN = 5.0  # the typical level is sought from exp(-2 * _SPAN) of the cap up to the cap
_SWING_SPAN = 1.5  # a swing counts from exp(-1 - _SWING_SPAN) to exp(-1 + _SWING_SPAN) of its level
_RADIUS = 3.5  # typical swings, beyond which a week's profile is scaled down
_FEW = 30.0  # units; about as many as the noise of a usual budget drowns
_FITTING_ROUNDS = 3
_DAMPING = 0.05  # small and large homes overlap, so the noise would swing the two apart
_CARRIED = torch.linspace(0, 0.3, 16)  # shares of a reading that may run on into the next step
_RESOLUTIONS = 4  # powers of ten that are tried, below a third of the typical level


class Population(nn.Module):
    """Buffers alone. Each `_take` is given a noised sum, and has to survive any."""

    count: Tensor  # of the units with a week
    typical: Tensor  # the geometric mean of the levels, in the data's units
    swing: Tensor  # the typical deviation of a daily profile from its level, in typical levels
    chances: Tensor  # of each log level of `GRID`
    change: Tensor  # the mean distance between the log levels of one week and the next
    profile: Tensor  # the mean of `_deviations`
    peaks: Tensor  # the mean of `_peakedness`
    correlation: Tensor  # the mean of `_correlations`
    resolution: Tensor  # the power of ten in which most meters count, or 0 if there is none

    def __init__(self, period: int, cap: float, has_texture: bool = False) -> None:
        super().__init__()
        self.period, self.cap, self.has_texture = period, cap, has_texture
        initial = {
            "count": 0.0,
            "typical": cap * math.exp(-_SPAN),
            "swing": math.exp(-1),
            "chances": prior(),
            "change": 0.1,
            "profile": torch.zeros(min(period, MOST_BINS)),
            "peaks": torch.zeros(2),
        }
        initial |= dict.fromkeys(TEXTURE if has_texture else (), 0.0)
        for name, value in initial.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float32))

    def statistics(self, weeks: AnyWeeks) -> dict[str, Statistic]:
        """How each statistic is computed from weeks that are capped, and put to use."""
        steps = [
            (self._scale, self._take_scale),
            (self._spread, self._take_spread),
            (self._change, self._take_change),
            (self._profile, self._take_profile),
            (self._peaks, self._take_peaks),
        ]
        if self.has_texture:
            steps += [(self._correlation, self._take_correlation)]
            steps += [(self._resolution, self._take_resolution)]
        names = TEXTURED_SHARES if self.has_texture else SHARES
        return {
            name: Statistic(partial(weeks.gather, by_unit), take)
            for name, (by_unit, take) in zip(names, steps, strict=True)
        }

    def usual(self) -> Tensor:
        """(period,) the mean reading at each time of day, over that at any time."""
        mean = float(self.chances.cpu().double() @ GRID.exp())
        deviations = self.profile.cpu() * self._radius * self._trust / mean
        return unbinned((1 + deviations).clamp(0.1, 10), self.period)

    def draw_levels(self, ranks: Tensor, noise: Tensor) -> Tensor:
        """One week's level for homes at these normal ranks, given a normal draw for each.

        The levels are the paid distribution's quantiles, dealt out in the order of rank plus noise.
        """
        chances = self.chances.cpu().double()
        variance = chances @ (GRID - chances @ GRID).square()
        own = math.pi / 4 * float(self.change) ** 2 / max(float(variance), 1e-6)
        own = min(own, 1.0)  # the share of a level's variance that is the week's, not the home's
        order = (math.sqrt(1 - own) * ranks + math.sqrt(own) * noise).argsort().argsort()
        log_levels = quantiles(chances, (order + 0.5) / len(order))
        return (float(self.typical) * log_levels.exp()).clamp(max=self.cap).float()

    def fit(self, loads: Tensor, wanted: Tensor) -> Tensor:
        """Scale a crowd's (homes, DAYS, period) week to `wanted` levels, and the paid shape.

        The peaks are met by a power of the readings, and the profile by scaling what lies above
        standby. Each moves the other a little, so they take turns.
        """
        loads = self._smoothed(loads) if self.has_texture else loads
        loads, paid = self._at_levels(loads, wanted), self.profile.cpu()
        target = self._deviations(loads).mean(0).lerp(paid, self._trust)
        peaks = self._peakedness(loads).mean(0).lerp(self.peaks.cpu(), self._trust)
        for _ in range(_FITTING_ROUNDS):
            loads = self._at_levels(loads ** self._powers(loads, peaks)[:, None, None], wanted)
            floor = loads.amin((1, 2), keepdim=True)
            above = binned((loads - floor).mean((0, 1))) / float(self.typical)
            lacking = (target - self._deviations(loads).mean(0)) * self._radius
            # Neighbouring hours share what they lack, or the noise would show in every home.
            lacking = (lacking.roll(1) + 2 * lacking + lacking.roll(-1)) / 4
            gain = (1 + lacking / above.clamp(min=1e-6)).clamp(2 / 3, 3 / 2)
            loads = self._at_levels(floor + (loads - floor) * unbinned(gain, self.period), wanted)
        return loads

    def metered(self, loads: Tensor) -> Tensor:
        """(homes, DAYS, period) readings as the population's meters would show them.

        A meter rounds its running total, so no energy is lost however coarsely it counts.
        """
        if not (self.has_texture and self.resolution > 0):
            return loads
        step = 10.0 ** round(math.log10(self.resolution))  # which the buffer holds inexactly
        counts = (loads.flatten(1).double().cumsum(1) / step).round()
        readings = counts.diff(dim=1, prepend=torch.zeros_like(counts[:, :1])) * step
        return readings.to(loads).view_as(loads).clamp(max=self.cap)

    def _smoothed(self, loads: Tensor) -> Tensor:
        """Carry part of each reading into the next, if real ones are more correlated than these.

        Real loads rise at once and die away slowly, which a small denoiser does not learn well.
        """
        before = loads.flatten(1).roll(1, 1).view_as(loads)
        found = torch.stack([self._correlations(loads.lerp(before, k)).mean() for k in _CARRIED])
        target = found[0].lerp(self.correlation.cpu(), self._trust)
        return loads.lerp(before, _CARRIED[(found - target).abs().argmin()])

    def _powers(self, loads: Tensor, peaks: Tensor) -> Tensor:
        """One step of Newton's method: a peak's log ratio grows about as the power does."""
        sizes, heights = self._sizes(loads), self._heights(loads)
        slopes = sizes.T @ (sizes * heights[:, None]) / len(loads) + _DAMPING * torch.eye(2)
        step = torch.linalg.solve(slopes, peaks - self._peakedness(loads).mean(0))
        return 1 + (sizes @ step).clamp(-0.15, 0.15)

    def _at_levels(self, loads: Tensor, wanted: Tensor) -> Tensor:
        loads = loads + 1e-6 * wanted[:, None, None]  # so that a week of zeros can be scaled
        return (loads * (wanted / loads.mean((1, 2)))[:, None, None]).clamp(max=self.cap)

    @property
    def _radius(self) -> float:
        return _RADIUS * float(self.swing) * math.sqrt(len(self.profile))

    @property
    def _trust(self) -> float:
        return float(self.count**2 / (self.count**2 + _FEW**2))

    def _log_levels(self, weeks: Weeks) -> Tensor:
        log_levels = (weeks.levels.double() / float(self.typical)).log()
        return log_levels.clamp(GRID[0], GRID[-1])

    def _deviations(self, loads: Tensor) -> Tensor:
        """(weeks, bins) of norm at most 1. Synthetic weeks are cut alike, which undoes the bias."""
        profiles = binned(loads.mean(1)) / float(self.typical)
        rows = (profiles - profiles.mean(1, keepdim=True)) / self._radius
        return rows / rows.norm(dim=1, keepdim=True).clamp(min=1)

    def _sizes(self, loads: Tensor) -> Tensor:
        """(weeks, 2) of norm 1: how much a week counts as small, and as large."""
        log_levels = (loads.mean((1, 2)) / float(self.typical)).log().clamp(-1.5, 1.5)
        angle = (log_levels / 1.5 + 1) * math.pi / 4
        return torch.stack([angle.cos(), angle.sin()], 1)

    def _heights(self, loads: Tensor) -> Tensor:
        """The log of each week's mean daily peak over its level. It is mostly between 0 and 2."""
        ratios = (loads.amax(2).mean(1) / loads.mean((1, 2))).nan_to_num(1, 1)
        return ratios.clamp(min=1).log() / (math.log(self.period) / 3)

    def _peakedness(self, loads: Tensor) -> Tensor:
        """(weeks, 2) of norm at most 1."""
        return self._sizes(loads) * (self._heights(loads).clamp(max=2) - 1)[:, None]

    def _correlations(self, loads: Tensor) -> Tensor:
        """(weeks,) each one's autocorrelation after a step, with 0 to 1 stretched to -1 to 1."""
        return (2 * autocorrelation(loads, 1) - 1).nan_to_num(0).clamp(-1, 1).float()

    def _powers_of_ten(self) -> Tensor:
        """The resolutions that are tried, from the coarsest."""
        coarsest = math.floor(math.log10(float(self.typical) / 3))
        return 10.0 ** (coarsest - torch.arange(_RESOLUTIONS, dtype=torch.float64))

    def _scale(self, weeks: Weeks) -> Tensor:
        level = weeks.levels.clamp(min=self.cap * math.exp(-2 * _SPAN))
        swing = binned(weeks.loads.mean(1)).std(1, correction=0) / level
        columns = [
            torch.ones_like(level),
            (level / self.cap).log() / _SPAN + 1,
            ((swing.log() + 1) / _SWING_SPAN).clamp(-1, 1),
        ]
        return weeks.by_unit(torch.stack(columns, 1)) / math.sqrt(3)

    def _take_scale(self, total: Tensor) -> None:
        self.count.fill_(float((total[0] * math.sqrt(3)).clamp(1, 1e9)))
        level, swing = (self._trust * total[1:] * math.sqrt(3) / float(self.count)).clamp(-1, 1)
        self.typical.fill_(self.cap * math.exp(_SPAN * (level - 1)))
        self.swing.fill_(math.exp(_SWING_SPAN * swing - 1))

    def _spread(self, weeks: Weeks) -> Tensor:
        return weeks.by_unit(moments(self._log_levels(weeks)))

    def _take_spread(self, total: Tensor) -> None:
        count = float(self.count)
        ridge = _FEW / 10 / count  # with less, noise alone grows a tail of huge homes
        self.chances.copy_(tilted(total.double() / count, ridge))

    def _change(self, weeks: Weeks) -> Tensor:
        log_levels, followed = self._log_levels(weeks), weeks.followed
        distance = (log_levels[followed + 1] - log_levels[followed]).abs()
        mean, any_pair = weeks.by_unit(torch.stack([distance, distance * 0 + 1], 1), followed).T
        return torch.stack([(2 * mean).clamp(max=1), any_pair / 2], 1) / math.sqrt(1.25)

    def _take_change(self, total: Tensor) -> None:
        distance, count = (total * math.sqrt(1.25) * torch.tensor([0.5, 2])).tolist()
        # Where few units have two weeks, the mean falls back to a tenth.
        mean = (distance + 0.1 * _FEW) / (max(count, 0) + _FEW)
        self.change.fill_(min(max(mean, 0.02), 0.5))

    def _profile(self, weeks: Weeks) -> Tensor:
        return weeks.by_unit(self._deviations(weeks.loads))

    def _take_profile(self, total: Tensor) -> None:
        mean = (total - total.mean()) / float(self.count)
        self.profile.copy_(mean / mean.norm().clamp(min=1))

    def _peaks(self, weeks: Weeks) -> Tensor:
        return weeks.by_unit(self._peakedness(weeks.loads))

    def _take_peaks(self, total: Tensor) -> None:
        self.peaks.copy_((total / float(self.count)).clamp(-1, 1))

    def _correlation(self, weeks: Weeks) -> Tensor:
        return weeks.by_unit(self._correlations(weeks.loads)[:, None])

    def _take_correlation(self, total: Tensor) -> None:
        self.correlation.fill_(float((total[0] / float(self.count)).clamp(-1, 1)))

    def _resolution(self, weeks: Weeks) -> Tensor:
        """A unit's one vote: for the coarsest resolution that fits its readings, or for none."""
        loads = weeks.loads.flatten(1).double()
        counted = weeks.observed.flatten(1) & (loads > 0) & (loads < self.cap)
        columns = [counted.sum(1)]
        for step in self._powers_of_ten():
            counts = loads / step
            columns.append((counted & ((counts - counts.round().clamp(min=1)).abs() < 0.05)).sum(1))
        means = weeks.by_unit(torch.stack(columns, 1).double())
        fits = means[:, 1:] > 0.9 * means[:, :1]
        fits = torch.cat([fits, fits.new_ones(len(fits), 1)], 1)
        return (fits & (fits.cumsum(1) == 1)).float()

    def _take_resolution(self, total: Tensor) -> None:
        # A coarse meter's readings fit the finer resolutions too. Noise alone must not win a vote.
        votes = total[:_RESOLUTIONS].cpu()
        has_won = (votes.cumsum(0) > float(self.count) / 2) & (votes > 3 * _FEW)
        winners = self._powers_of_ten()[has_won]
        self.resolution.fill_(float(winners[0]) if len(winners) else 0.0)
