"""Exact losses and gradient norms, unit by unit. They are private, and never released."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dplib.privacy.clipping import ClippedSum


@dataclass
class History:
    """One entry for each unit of each step, without the unit's id.

    The columns are `step`, `loss`, and `norm/PART` for each part of the model, before clipping;
    and `kept`, the norm of the whole gradient after clipping over that before.
    """

    part_of: Callable[[str], str]
    pieces: dict[str, list[Tensor]] = field(default_factory=dict)

    def record(self, step: int, clipped: ClippedSum) -> None:
        """Add the units of one step."""
        norms = clipped.norms.cpu().double()  # (units, parameters)
        parts = [self.part_of(name) for name in clipped.gradients]
        columns = {"step": torch.full((len(norms),), step), "loss": clipped.losses.cpu().double()}
        before, after = norms.norm(dim=1), (norms * clipped.weights.cpu()).norm(dim=1)
        columns["kept"] = torch.where(before == 0, 1, after / before)
        for part in dict.fromkeys(parts):
            members = torch.tensor([each == part for each in parts])
            columns[f"norm/{part}"] = norms[:, members].norm(dim=1)
        for name, column in columns.items():
            self.pieces.setdefault(name, []).append(column)

    def columns(self) -> dict[str, Tensor]:
        """Each column, over all steps so far."""
        return {name: torch.cat(pieces) for name, pieces in self.pieces.items()}
