"""The sampled Gaussian mechanism: one object samples, adds the noise and prices it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.accounting import GaussianSteps, stages
from dplib.privacy.statement import Gaussian
from dplib.privacy.stream import SecretStream, UnitIds

_UNITS_AT_ONCE = 2048  # of a statistic, whose copies in float64 would otherwise fill the memory
_COINS_AT_ONCE = 2**16  # each takes some 60 bytes while it is drawn


@dataclass(frozen=True)
class GaussianSum:
    """A bounded, noised sum over units: of gradients, of votes, or of any other statistic.

    All Gaussian noise that protects a unit is added here. The guarantee holds if one unit moves the
    sum by at most `bound` in L2. A `noise_multiplier` of 0 means that there is no privacy.
    """

    bound: float
    noise_multiplier: float
    expected_batch_size: float = 1

    @property
    def noise_std(self) -> float:
        """The deviation of the noise on each entry. Without privacy, `bound` may be infinite."""
        return self.noise_multiplier * self.bound if self.noise_multiplier else 0.0

    def privatize(self, clipped_sum: dict[str, Tensor], stream: SecretStream) -> dict[str, Tensor]:
        """Return (clipped_sum + noise) / expected_batch_size, overwriting `clipped_sum`."""
        means = {name: total.contiguous() for name, total in clipped_sum.items()}
        if self.noise_multiplier:
            stream.add_noise_by_name(means, self.noise_std)
        if means:  # the divisor is never the drawn size, which is private
            torch._foreach_div_([*means.values()], self.expected_batch_size)
        return means

    def privatize_scalars(self, name: str, by_unit: Tensor, stream: SecretStream) -> float:
        """Clamp one number from each unit to the bound, sum, and privatize. NaN counts as zero."""
        total = by_unit.double().nan_to_num(nan=0.0).clamp(-self.bound, self.bound).sum()
        return float(self.privatize({name: total[None]}, stream)[name])

    def privatize_vectors(self, name: str, by_unit: Tensor, stream: SecretStream) -> Tensor:
        """Clip each unit's row to the bound, sum, and privatize. A non-finite row counts as 0."""
        total = torch.zeros(by_unit.shape[1], dtype=torch.float64)
        for some in by_unit.detach().split(_UNITS_AT_ONCE):
            vectors = some.cpu().double()
            norms = vectors.norm(dim=1, keepdim=True)
            clipped = (vectors / (norms / self.bound).clamp(min=1)).where(norms.isfinite(), 0)
            total += clipped.sum(0)
        return self.privatize({name: total}, stream)[name]

    def split(self, bound: float, share: float) -> tuple[Self, Self]:
        """Give a `share` of this sum's privacy to a second sum over the same units.

        Returns the two sums that replace this one. Their multipliers satisfy
        z_1^-2 + z_2^-2 = z^-2, so together they are one Gaussian mechanism with multiplier z.
        """
        _check_bound(bound)
        if not 0 < share < 1:
            raise InputError(f"a share of the privacy is {share}; it should be above 0 and below 1")
        z, whole = self.noise_multiplier, (1 - share) + share
        first, second = (z * math.sqrt(whole / part) for part in (1 - share, share))
        other = replace(self, bound=bound, noise_multiplier=second)
        return replace(self, noise_multiplier=first), other

    def entry(self, statistic: str, threshold_delta: float = 0.0) -> Gaussian:
        """Describe this sum, taken once over all units, for the ledger and the statement."""
        return Gaussian(
            sample_rate=1,
            steps=1,
            clip_norm=1,
            noise_multiplier=self.noise_multiplier,
            statistic=statistic,
            threshold_delta=threshold_delta,
        )


@dataclass(frozen=True, kw_only=True)
class SampledGaussian:
    """The steps of one training. Every field is public: none comes from the data.

    Each step samples the units once, and may noise several sums over them. Their bounds may follow
    anything that is public or already noised, since epsilon depends on the noise over the bound.
    A `noise_multiplier` of 0 is training without privacy, which has no `entries`.
    """

    sample_rate: float
    expected_batch_size: float
    steps: int
    clip_norm: float | None  # for the statement; None where it varies
    noise_multiplier: float
    noise_decay: float = 1.0  # the multiplier falls towards this share of itself, in stages

    sensitivity: ClassVar[int] = 1  # how many of its bounds a neighbour moves a sum by

    def __post_init__(self) -> None:
        if not 0 < self.expected_batch_size < math.inf:
            raise InputError(f"the batch size is {self.expected_batch_size}; it should be above 0")
        if self._stages and self.clip_norm is not None:
            _check_bound(self.clip_norm)

    @property
    def entries(self) -> tuple[Gaussian, ...]:
        """These steps as the ledger charges them and the statement lists them."""
        return tuple(Gaussian(**vars(stage), clip_norm=self.clip_norm) for stage in self._stages)

    def sample(self, unit_ids: UnitIds, stream: SecretStream) -> NDArray[np.intp]:
        """Return the positions of one step's units. Each unit joins by a coin of its own."""
        pieces = np.split(unit_ids, range(_COINS_AT_ONCE, len(unit_ids), _COINS_AT_ONCE))
        coins = [stream.unit_coins(each, self.sample_rate) for each in pieces]
        return np.flatnonzero(np.concatenate(coins))

    def sum_at(self, step: int, bound: float) -> GaussianSum:
        """Return the one sum that this step pays for. To noise two, `split` it."""
        if z := self.sensitivity * self._multiplier(step):
            _check_bound(bound)
        return GaussianSum(bound, z, self.expected_batch_size)

    @cached_property
    def _stages(self) -> list[GaussianSteps]:
        if self.noise_multiplier == 0:
            return []
        return stages(self.sample_rate, self.noise_multiplier, self.steps, self.noise_decay)

    def _multiplier(self, step: int) -> float:
        if not 0 <= step < self.steps:
            raise RuntimeError("the mechanism does not account for this step")
        for stage in self._stages:
            if (step := step - stage.steps) < 0:
                return stage.noise_multiplier
        return 0.0


class Spacing(NamedTuple):
    """The windows of one series. A neighbour changes at most one of those that are `apart`."""

    starts: range
    apart: int

    @property
    def tiles(self) -> float:
        """How many windows a step takes, on average."""
        return len(self.starts) / self.apart


@dataclass(frozen=True, kw_only=True)
class SpacedGaussian(SampledGaussian):
    """Steps over one series, in whose neighbour the readings of one span of time are replaced.

    Each step is a plain Gaussian mechanism whatever its offset, so no credit is taken for sampling.
    """

    spacing: Spacing

    sensitivity: ClassVar[int] = 2  # the one window's clipped part can turn round

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sample_rate != 1:
            raise RuntimeError("spaced windows are accounted without sampling")

    def sample(self, unit_ids: UnitIds, stream: SecretStream) -> NDArray[np.intp]:
        """Return the positions of one step's tiles: windows `apart`, from a random offset."""
        starts, apart = self.spacing
        # Windows that came and went with the readings would shift all the others.
        if not np.array_equal(unit_ids, np.arange(starts.start, starts.stop)):
            raise RuntimeError("the windows are not those of the declared period")
        offset = int(stream.unit_uniforms(np.zeros(1, np.int64), 1).item() * apart)
        return np.arange(offset, len(starts), apart)


def _check_bound(bound: float) -> None:
    if not 0 < bound < math.inf:
        raise InputError(f"clip_norm is {bound}; it should be finite and above 0")
