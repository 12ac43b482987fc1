"""The sampled Gaussian mechanism: one object samples, adds the noise and prices it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.accounting import GaussianSteps, stages
from dplib.privacy.statement import Gaussian
from dplib.privacy.stream import SecretStream, UnitIds


class Query(NamedTuple):
    """A sum over one step's units, which a unit moves by at most `bound` in L2."""

    bound: float
    share: float = 1.0  # of the step's privacy, beside the other sums over the same units


@dataclass(frozen=True)
class GaussianSum:
    """The noise for one query. The guarantee holds if one unit moves the sum by at most `bound`."""

    bound: float
    noise_multiplier: float
    expected_batch_size: float

    @property
    def noise_std(self) -> float:
        """Of each entry of the sum. Without privacy the bound is infinite, and there is none."""
        return self.noise_multiplier * self.bound if self.noise_multiplier else 0.0

    def privatize(self, clipped_sum: dict[str, Tensor], stream: SecretStream) -> dict[str, Tensor]:
        """(clipped_sum + noise) / expected_batch_size. It overwrites `clipped_sum`."""
        means = {name: total.contiguous() for name, total in clipped_sum.items()}
        for name, mean in means.items():
            if self.noise_multiplier:
                stream.child(name).add_noise(mean, self.noise_std)
            mean /= self.expected_batch_size  # never the drawn size, which is private
        return means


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
        """The positions of the units in one step: each joins by a coin of its own."""
        return np.flatnonzero(stream.unit_coins(unit_ids, self.sample_rate))

    def answer(self, step: int, queries: Sequence[Query]) -> list[GaussianSum]:
        """The noise for all the sums of one step, which together are one Gaussian mechanism.

        Their multipliers z_i have sum(z_i^-2) = z^-2, where z is the step's own.
        """
        z, whole = self.sensitivity * self._multiplier(step), sum(query.share for query in queries)
        for query in queries if z else ():
            _check_bound(query.bound)
            if not 0 < query.share < math.inf:
                raise InputError(f"a share of the privacy is {query.share}; it should be above 0")
        return [
            GaussianSum(bound, z * math.sqrt(whole / share), self.expected_batch_size)
            for bound, share in queries
        ]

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
    """The windows of one series. Of those that are `apart`, a neighbour changes at most one."""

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
        """The positions of one step's tiles: windows that are `apart`, from a random offset."""
        starts, apart = self.spacing
        # Windows that came and went with the readings would shift all the others.
        if not np.array_equal(unit_ids, np.arange(starts.start, starts.stop)):
            raise RuntimeError("the windows are not those of the declared period")
        offset = int(stream.unit_uniforms(np.zeros(1, np.int64), 1).item() * apart)
        return np.arange(offset, len(starts), apart)


@dataclass(frozen=True)
class NoisyStatistic:
    """One noised sum over every unit, of a vector that is clipped to norm 1: a paid statistic."""

    statistic: str
    noise_multiplier: float  # 0 without privacy

    @property
    def entries(self) -> tuple[Gaussian, ...]:
        """This sum as the ledger charges it and the statement lists it."""
        entry = Gaussian(sample_rate=1, steps=1, clip_norm=1, **vars(self))
        return (entry,) if self.noise_multiplier else ()

    def total(self, by_unit: Tensor, stream: SecretStream) -> Tensor:
        """From (units, size) vectors. One that is not finite counts as zero."""
        vectors = by_unit.detach().cpu().double()
        norms = vectors.norm(dim=1, keepdim=True)
        clipped = (vectors / norms.clamp(min=1)).where(norms.isfinite(), 0)
        noise = GaussianSum(bound=1, noise_multiplier=self.noise_multiplier, expected_batch_size=1)
        return noise.privatize({self.statistic: clipped.sum(0)}, stream)[self.statistic]


def _check_bound(bound: float) -> None:
    if not 0 < bound < math.inf:
        raise InputError(f"clip_norm is {bound}; it should be finite and above 0")
