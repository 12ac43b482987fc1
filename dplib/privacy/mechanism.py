"""The sampled Gaussian mechanism: one object samples, adds the noise and prices it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.accounting import GaussianSteps
from dplib.privacy.statement import Gaussian
from dplib.privacy.stream import SecretStream, UnitIds


@dataclass(frozen=True, kw_only=True)
class SampledGaussian:
    """The steps of one training. Every field is public: none comes from the data.

    The guarantee holds if one unit moves each sum given to `privatize` by at most `clip_norm`.
    A `noise_multiplier` of 0 is training without privacy, which has no `entry`.
    """

    sample_rate: float
    expected_batch_size: float
    steps: int
    clip_norm: float
    noise_multiplier: float

    def __post_init__(self) -> None:
        if not 0 < self.expected_batch_size < math.inf:
            raise InputError(f"the batch size is {self.expected_batch_size}; it should be above 0")
        if self.noise_multiplier != 0:
            GaussianSteps(self.sample_rate, self.noise_multiplier, self.steps)  # checks the three
            if not 0 < self.clip_norm < math.inf:
                raise InputError(f"clip_norm is {self.clip_norm}; it should be finite and above 0")

    @property
    def entry(self) -> Gaussian | None:
        """These steps as the ledger charges them and the statement lists them."""
        if self.noise_multiplier == 0:
            return None
        return Gaussian(
            sample_rate=self.sample_rate,
            noise_multiplier=self.noise_multiplier,
            steps=self.steps,
            clip_norm=self.clip_norm,
        )

    def sample(self, unit_ids: UnitIds, stream: SecretStream) -> NDArray[np.intp]:
        """The positions of the units in one step: each joins by a coin of its own."""
        return np.flatnonzero(stream.unit_uniforms(unit_ids, 1).numpy() < self.sample_rate)

    def privatize(self, clipped_sum: dict[str, Tensor], stream: SecretStream) -> dict[str, Tensor]:
        """(clipped_sum + noise) / expected_batch_size. It overwrites `clipped_sum`."""
        gradients = {name: total.contiguous() for name, total in clipped_sum.items()}
        for name, gradient in gradients.items():
            if self.noise_multiplier:
                stream.child(name).add_noise(gradient, self.noise_multiplier * self.clip_norm)
            gradient /= self.expected_batch_size  # never the drawn size, which is private
        return gradients
