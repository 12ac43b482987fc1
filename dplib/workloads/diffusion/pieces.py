"""Predict missing steps of many series at once, a horizon's worth of each at a time.

A stretch that is longer than a horizon is a chain of pieces. Each sample is then a path of its
own: a later piece is drawn given that path's earlier ones, so a long gap or forecast is a draw of
the whole stretch and not a row of separate guesses.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dplib.data.series.panel import Integers, Panel
from dplib.data.splits import unit_id
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.marginals import LEVELS, Marginals
from dplib.workloads.diffusion.metrics import quantile
from dplib.workloads.diffusion.windows import WindowShape, covariate_inputs, hide_steps

_PIECES_AT_ONCE = 512
_READINGS_AT_ONCE = 1_000_000  # in the windows of all the paths that are continued together
_WHOLE_BLOCK = 16  # rows; matrix products round those that are left over in another way
_STRATA = 16  # values that stand for one path's distribution, in the mixture over all paths


class Pieces(NamedTuple):
    """Steps to predict, with a row for each window. A chain's rows follow one another."""

    units: Integers
    starts: Integers  # of the windows
    steps: Integers  # (rows, horizon) in rising order, and then repeats of the last
    depths: Integers  # how many pieces of its chain come before each
    ends: Integers  # no reading at or after this step is used

    def take(self, rows: slice | Integers) -> "Pieces":
        return Pieces(*(each[rows] for each in self))

    @property
    def positions(self) -> Tensor:
        return torch.from_numpy(self.steps - self.starts[:, None])


class Answers(NamedTuple):
    """What is predicted for each piece. It is NaN where there is too little history."""

    asked: Tensor  # (rows, channels, horizon) the steps that have no reading
    mean: Tensor
    quantiles: Tensor  # (rows, channels, horizon, levels)
    paths: Tensor  # (rows, channels, horizon, samples), which may be NaN unless they are asked for


def last_readings(panel: Panel) -> Integers:
    """For each unit, the step after its last reading, or after its last row if it has none."""
    lengths = panel.lengths.copy()
    for unit in np.flatnonzero(np.isnan(panel.values[panel.offsets + lengths - 1]).all(1)).tolist():
        read = np.flatnonzero(np.isfinite(_series(panel, unit)).any(1))
        lengths[unit] = read[-1] + 1 if len(read) else lengths[unit]
    return panel.first_steps + lengths


def forecast_pieces(shape: WindowShape, units: Integers, origins: Integers, steps: int) -> Pieces:
    """For each unit, the `steps` steps from its origin on."""
    count = -(-steps // shape.horizon)
    depths, ends = np.tile(np.arange(count), len(units)), origins.repeat(count)
    ahead = np.minimum(depths[:, None] * shape.horizon + np.arange(shape.horizon), steps - 1)
    starts = ends + ahead[:, 0] - shape.context
    return Pieces(units.repeat(count), starts, ends[:, None] + ahead, depths, ends)


def gap_pieces(shape: WindowShape, panel: Panel) -> Pieces:
    """The missing steps between each unit's first row and its last."""
    rows = []
    for unit, (first, length) in enumerate(zip(panel.first_steps, panel.lengths, strict=True)):
        for depth, start, steps in _gaps_of(_series(panel, unit), shape):
            padded = steps[np.minimum(np.arange(shape.horizon), len(steps) - 1)]
            rows.append([unit, first + start, depth, first + length, *(first + padded)])
    table = np.array(rows, dtype=np.int64).reshape(-1, 4 + shape.horizon)
    return Pieces(table[:, 0], table[:, 1], table[:, 4:], table[:, 2], table[:, 3])


def _series(panel: Panel, unit: int) -> np.ndarray:
    return panel.values[panel.offsets[unit] :][: panel.lengths[unit]]


def _gaps_of(series: np.ndarray, shape: WindowShape) -> Iterator[tuple[int, int, Integers]]:
    """The depth, the window's start and the steps of each piece of a (steps, channels) series."""

    def around(steps: Integers) -> int:
        end = (steps[0] + steps[-1] + shape.length + 1) // 2
        return min(max(end, shape.length), len(series)) - shape.length

    missing = np.flatnonzero(np.isnan(series).any(1))
    begun = np.isfinite(series).argmax(0).max()  # every channel has had a reading by here
    earlier, later = np.split(missing, [np.searchsorted(missing, begun)])
    # These are filled backwards, since nothing comes before them.
    for depth, end in enumerate(range(len(earlier), 0, -shape.horizon)):
        steps = earlier[max(end - shape.horizon, 0) : end]
        yield depth, steps[0], steps
    short = later[:0]  # gaps that share a window
    for gap in np.split(later, np.flatnonzero(np.diff(later) > 1) + 1) if len(later) else ():
        is_far = len(short) and gap[-1] >= short[0] + shape.length // 2
        if len(short) and (is_far or len(short) + len(gap) > shape.horizon):
            yield 0, around(short), short
            short = later[:0]
        if len(gap) <= shape.horizon:
            short = np.append(short, gap)
            continue
        for depth, first in enumerate(range(0, len(gap), shape.horizon)):
            steps = gap[first : first + shape.horizon]
            sees_the_end = gap[-1] - steps[-1] < shape.length // 4
            yield depth, around(steps) if sees_the_end else steps[-1] + 1 - shape.length, steps
    if len(short):
        yield 0, around(short), short


def predict_pieces(
    forecaster: Forecaster,
    panel: Panel,
    pieces: Pieces,
    levels: Sequence[float],
    samples: int,
    with_paths: bool = False,
) -> Iterator[tuple[Pieces, Answers]]:
    """Yield the pieces in order, some whole chains at a time, each lot with its answers.

    A piece's random draws depend on its unit and its time alone, so no unit changes another's
    answers. Nothing is drawn that neither the quantiles nor a later piece needs.
    """
    firsts = np.flatnonzero(pieces.depths == 0)
    cuts = firsts[np.unique(firsts // _PIECES_AT_ONCE, return_index=True)[1]]
    for first, end in pairwise([*cuts, len(pieces.units)]):
        lot = pieces.take(slice(first, end))
        yield lot, _Chains(forecaster, panel, lot, levels, samples).answers(with_paths)


def has_enough(windows: Tensor, shape: WindowShape) -> Tensor:
    """(rows, channels, 1) whether a window has the readings that a prediction needs."""
    return windows.isfinite().sum(2, keepdim=True) >= min(shape.period, shape.context)


def normal_draws(name: str, step: int, *size: int) -> Tensor:
    """The same for the same series and time, and independent of those of any other."""
    generator = np.random.default_rng([unit_id(name) % 2**63, int(step) % 2**63])
    return torch.from_numpy(generator.standard_normal(size, dtype=np.float32))


class _Chains:
    """Answers the first piece of every chain, then the second, and so on."""

    def __init__(
        self,
        forecaster: Forecaster,
        panel: Panel,
        pieces: Pieces,
        levels: Sequence[float],
        samples: int,
    ) -> None:
        self.forecaster, self.panel, self.pieces = forecaster, panel, pieces
        self.shape, self.levels, self.samples = forecaster.shape, levels, samples
        size = (len(pieces.units), self.shape.channels, self.shape.horizon)
        self.asked = torch.zeros(size, dtype=torch.bool)
        self.mean = torch.full(size, torch.nan)
        self.quantiles = torch.full((*size, len(levels)), torch.nan)
        self.paths = torch.full((*size, samples), torch.nan)
        self._common: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def answers(self, with_paths: bool) -> Answers:
        depths = self.pieces.depths
        needs_paths = np.append(depths[1:] > 0, False) | with_paths
        for depth in range(depths.max() + 1):
            readings = self.shape.channels * self.shape.length * (self.samples if depth else 1)
            at_once = max(_READINGS_AT_ONCE // readings, 1)
            for draws in (False, True):
                rows = np.flatnonzero((depths == depth) & (needs_paths == draws))
                for first in range(0, len(rows), at_once):
                    self._answer(rows[first : first + at_once], depth, draws)
        return Answers(self.asked, self.mean, self.quantiles, self.paths)

    def _answer(self, rows: Integers, depth: int, draws: bool) -> None:
        windows = self._windows(rows, depth)
        pieces = self.pieces.take(rows)
        is_step = torch.from_numpy(np.diff(pieces.steps, prepend=pieces.steps[:, :1] - 1) > 0)
        missing = windows[:, 0].take_along_dim(pieces.positions[:, None], 2).isnan()
        self.asked[rows] = missing & is_step[:, None]
        wanted = self.asked[rows] & has_enough(windows[:, 0], self.shape)
        kept = wanted.flatten(1).any(1).nonzero()[:, 0].numpy()
        if not len(kept):
            return
        if self.forecaster.marginals and not (depth or draws):
            kept = np.resize(kept, len(kept) + -len(kept) % _WHOLE_BLOCK)
        rows, windows, wanted = rows[kept], windows[kept], wanted[kept]
        mean, quantiles, paths = self._predict(rows, windows, wanted, draws)
        self.mean[rows] = mean.where(wanted, torch.nan)
        self.quantiles[rows] = quantiles.where(wanted[..., None], torch.nan)
        if paths is not None:
            self.paths[rows] = paths.where(wanted[..., None], torch.nan)

    def _windows(self, rows: Integers, depth: int) -> Tensor:
        """(rows, paths, channels, length) readings, and each path's draws for earlier pieces."""
        pieces, length = self.pieces.take(rows), self.shape.length
        is_read = torch.from_numpy(
            pieces.starts[:, None] + np.arange(length) < pieces.ends[:, None]
        )
        windows = self.panel.windows(pieces.units, pieces.starts, length)
        windows = windows.where(is_read[:, None], torch.nan)[:, None]
        if not depth:
            return windows
        windows = windows.repeat(1, self.samples, 1, 1)
        for back in range(1, min(depth, length // self.shape.horizon + 1) + 1):
            positions = torch.from_numpy(self.pieces.steps[rows - back] - pieces.starts[:, None])
            is_inside = (positions >= 0) & (positions < length)
            row, channel, step = (self.asked[rows - back] & is_inside[:, None]).nonzero().T
            drawn = self.paths[rows - back][row, channel, step]
            windows[row, :, channel, positions[row, step]] = drawn
        return windows

    def _predict(
        self, rows: Integers, windows: Tensor, wanted: Tensor, draws: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The mean, the quantiles, and paths if they are needed, over all of a piece's windows."""
        forecaster, levels, copies = self.forecaster, self.levels, windows.shape[1]
        batch, paths = self._batch(self.pieces.take(rows), windows, wanted), None
        if forecaster.marginals:
            mean, quantiles = forecaster.quantiles(batch, LEVELS, 0, torch.Generator())
            quantiles = _mixture(Marginals(mean, quantiles), copies, levels)
            if draws:
                paths = self._draw(rows, batch)[1]
        elif draws or levels or forecaster.cost_of_mean[1]:
            mean, paths = self._draw(rows, batch)
            each = [quantile(paths, level)[..., None] for level in levels]
            quantiles = torch.cat([paths[..., :0], *each], 3)
        else:
            mean = forecaster.means(batch, torch.Generator())
            quantiles = torch.empty(*wanted.shape, 0)
        mean = mean.unflatten(0, (-1, copies)).mean(1)
        return mean, forecaster.floored(quantiles), paths

    def _batch(self, pieces: Pieces, windows: Tensor, wanted: Tensor) -> Batch:
        starts = torch.from_numpy(pieces.starts)
        shared = hide_steps(windows[:, 0], starts, pieces.positions) | {"wanted": wanted}
        shared |= covariate_inputs(self.panel, pieces.units, pieces.starts, self.shape.length)
        batch = {key: each.repeat_interleave(windows.shape[1], 0) for key, each in shared.items()}
        windows = windows.flatten(0, 1)  # channels that were read at these steps stay observed
        return batch | {"values": windows.nan_to_num(), "observed": windows.isfinite()}

    def _draw(self, rows: Integers, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean for each window, and (pieces, channels, horizon, samples) paths."""
        noise = torch.stack([self._noise(row) for row in rows.tolist()])
        by_window = noise.view(len(batch["wanted"]), -1, *noise.shape[2:])
        mean, paths = self.forecaster(batch, by_window.movedim(1, 3))
        return mean, paths.movedim(3, 1).reshape(noise.shape).movedim(1, 3)

    def _noise(self, row: int) -> Tensor:
        """(samples, channels, horizon) normal draws for a piece."""
        name, depth = self.panel.names[self.pieces.units[row]], self.pieces.depths[row]
        size = (self.samples, self.shape.channels, self.shape.horizon)
        if self.forecaster.marginals:
            return normal_draws(name, self.pieces.steps[row, 0], *size)
        # A release's sampled quantiles must stay as they were, so all chains have the same draws.
        # Each takes them in its own order, which keeps two units' paths apart.
        while len(self._common) <= depth:
            self._common.append(torch.randn(size, generator=self._generator))
        order = normal_draws(name, self.pieces.steps[row - depth, 0], self.samples).argsort()
        return self._common[depth][order]


def _mixture(marginals: Marginals, copies: int, levels: Sequence[float]) -> Tensor:
    """The quantiles of the mixture of each `copies` rows that follow one another."""
    if copies == 1 or not levels:
        return marginals.at(levels)[::copies]
    strata = (torch.arange(_STRATA * copies).view(_STRATA, copies).T + 0.5) / (_STRATA * copies)
    scores = torch.special.ndtri(strata).repeat(len(marginals.mean) // copies, 1)
    values = marginals.values_of(scores[:, None, None].expand(*marginals.mean.shape, -1))
    pooled = values.unflatten(0, (-1, copies)).movedim(1, 3).flatten(3).numpy()
    return torch.from_numpy(np.quantile(pooled, levels, axis=3)).float().movedim(0, 3)
