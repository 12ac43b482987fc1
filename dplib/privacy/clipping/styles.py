"""How a unit's norms become the weights of its gradients."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.clipping.blocks import Blocks
from dplib.privacy.clipping.norms import row_norms

Style = Literal["flat", "per_matrix", "automatic"]

# The stability constant of Bu et al., "Automatic Clipping" (NeurIPS 2023).
_AUTOMATIC_STABILITY = 0.01


@dataclass(frozen=True)
class Bound:
    """In every style, a unit's weighted gradients have a joint L2 norm of at most `clip_norm`."""

    clip_norm: float
    style: Style
    blocks: Blocks

    def __post_init__(self) -> None:
        if self.style not in get_args(Style):
            raise InputError(f"style is {self.style!r}; pick one of {', '.join(get_args(Style))}.")
        if not self.clip_norm > 0:
            raise InputError(f"clip_norm is {self.clip_norm}; pick a positive number.")
        if math.isinf(self.clip_norm) and self.style != "flat":
            raise InputError(f"clip_norm is inf; {self.style} clipping needs a finite one.")

    def weights(self, norms: Tensor) -> Tensor:
        """(units, parameters) weights for as many norms; zero for a unit with a non-finite one."""
        joint = row_norms(norms)[:, None]
        if self.style == "flat":
            weights = (self.clip_norm / joint).clamp(max=1)
        elif self.style == "per_matrix":
            share = self.clip_norm / math.sqrt(len(self.blocks.names))
            weights = (share / self.blocks.norms(norms)).clamp(max=1)[:, self.blocks.of_parameter]
        else:
            weights = self.clip_norm / (joint + _AUTOMATIC_STABILITY)
        return torch.where(joint.isfinite(), weights, 0).expand_as(norms)
