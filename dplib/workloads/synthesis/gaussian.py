"""The baseline that a statistician would build: log-normal weeks, from noised moments alone.

It has the generator's own statistics, a mean shape and a spectrum, and spends the same budget.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dplib.privacy.accounting import noise_for_share
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream
from dplib.workloads.base import Spent
from dplib.workloads.synthesis.features import decode, encode
from dplib.workloads.synthesis.population import SHARES, Population
from dplib.workloads.synthesis.weeks import DAYS, MOST_BINS, AnyWeeks, Weeks, binned, unbinned

_SHAPE_SHARE, _SPECTRUM_SHARE = 0.15, 0.25  # the generator's statistics divide the rest
_BANDS = 8


def gaussian_homes(
    train: AnyWeeks, cap: float, spent: Spent | None, homes: int, weeks: int, seed: int
) -> Tensor:
    """(homes, weeks, DAYS, period). Its noise follows from `seed`, so it is never released."""
    stream, period = SecretStream(f"gaussian:{seed}".encode()), train.period

    def total(name: str, share: float, by_unit: Tensor) -> Tensor:
        noise = noise_for_share(share, *spent) if spent else 0.0
        return GaussianSum(1, noise).privatize_vectors(name, by_unit, stream)

    population, rest = Population(period, cap), 1 - _SHAPE_SHARE - _SPECTRUM_SHARE
    for name, statistic in population.statistics(train).items():
        statistic.take(total(name, rest * SHARES[name] / sum(SHARES.values()), statistic.by_unit()))

    typical, bands = float(population.typical), _bands(period)

    def mean(name: str, share: float, of: Callable[[Tensor], Tensor], radius: float) -> Tensor:
        def by_unit(piece: Weeks) -> Tensor:
            return piece.by_unit(of(encode(piece.loads / typical)))

        noised = total(name, share, train.gather(by_unit) / radius)
        return noised.float() * radius / population.count

    def power(shapes: Tensor) -> Tensor:
        return torch.fft.fft((shapes - usual).flatten(1), norm="forward").abs().square() @ bands

    radius = min(period, MOST_BINS) ** 0.5
    profile = mean("shape", _SHAPE_SHARE, lambda shapes: binned(shapes.mean(1)), radius)
    usual = unbinned(profile, period)
    variances = mean("spectrum", _SPECTRUM_SHARE, power, radius=0.5).clamp(min=0)
    gains = (bands @ (variances / bands.sum(0).clamp(min=1)) * DAYS * period).sqrt()

    random, drawn = torch.Generator().manual_seed(seed), []
    ranks = torch.randn(homes, generator=random)
    for _ in range(weeks):
        white = torch.fft.fft(torch.randn(homes, DAYS * period, generator=random))
        shapes = usual + torch.fft.ifft(white * gains).real.view(homes, DAYS, period)
        levels = population.draw_levels(ranks, torch.randn(homes, generator=random))
        drawn.append(population.fit(decode(shapes, levels / typical) * typical, levels))
    return torch.stack(drawn, 1)


def _bands(period: int) -> Tensor:
    """(frequencies, bands) one-hot. A day's harmonics hold a home's habits, so they stand apart."""
    cycles = (torch.fft.fftfreq(DAYS * period) * DAYS * period).abs().round()
    band = (cycles.clamp(min=1).log() / cycles.max().log() * _BANDS).long().clamp(max=_BANDS - 1)
    return torch.nn.functional.one_hot(band + _BANDS * (cycles % DAYS == 0), 2 * _BANDS).float()
