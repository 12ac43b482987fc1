"""Intervals from resampling whole units, since the rows of one unit are not independent."""

import numpy as np
from numpy.typing import NDArray

from dplib.results.evaluation import Estimate

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_RESAMPLES = 1000


class ClusterBootstrap:
    """One set of resamples. Figures computed on it are paired, so their ratios have intervals."""

    def __init__(self, clusters: Integers, seed: int) -> None:
        _, self.cluster_of_row = np.unique(clusters, return_inverse=True)
        self.clusters = int(self.cluster_of_row.max()) + 1
        chances = np.full(self.clusters, 1 / self.clusters)
        draws = np.random.default_rng(seed).multinomial(self.clusters, chances, _RESAMPLES)
        self.weights = np.vstack([np.ones(self.clusters), draws])

    def means(self, totals: Floats, counts: Floats) -> Floats:
        """sum(totals) / sum(counts) over rows: on the data as it is, then on each resample."""
        return self.sums(totals) / self.sums(counts)

    def estimate(self, replicates: Floats) -> Estimate:
        """The figure and its percentile interval, from `means` or a function of them."""
        value = float(replicates[0]) if np.isfinite(replicates[0]) else None
        if self.clusters == 1 or not np.isfinite(replicates).all():
            return Estimate(value=value, low=None, high=None)
        low, high = np.quantile(replicates[1:], [0.025, 0.975])
        return Estimate(value=value, low=float(low), high=float(high))

    def sums(self, by_row: Floats) -> Floats:
        """The sum over rows: on the data as it is, then on each resample."""
        return self.weights @ np.bincount(self.cluster_of_row, by_row, self.clusters)
