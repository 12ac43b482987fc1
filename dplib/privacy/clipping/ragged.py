"""Tensors that are right-padded along dimension 1, and cut to their longest row."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dplib.errors import InputError

Ragged = Mapping[str, str]  # a padded key of the batch, and the key that has each row's length

_LEAST_WIDTH = 2  # a dimension of 1 broadcasts, so routes treat it apart


def check_ragged(batch: Mapping[str, Tensor], ragged: Ragged) -> None:
    """Refuse keys that are missing or of the wrong form. No value is read."""
    for key, length in ragged.items():
        for name in (key, length):
            if name not in batch:
                raise InputError(f"ragged names {name!r}, but the keys are {', '.join(batch)}.")
        if batch[key].dim() < 2:
            raise InputError(f"ragged names {key!r}, which has no second dimension to cut.")
        lengths = batch[length]
        if lengths.dim() != 1 or lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise InputError(f"batch[{length!r}] must hold one integer length for each row.")


def cut(batch: Mapping[str, Tensor], ragged: Ragged, rows: Tensor) -> dict[str, Tensor]:
    """A view of the whole batch, without the positions that are padding in all of `rows`."""
    narrow = dict(batch)
    for key, length in ragged.items():
        longest = int(batch[length][rows.to(batch[length].device)].max())
        narrow[key] = batch[key][:, : max(longest, _LEAST_WIDTH)]
    return narrow


def lengths_of(batch: Mapping[str, Tensor], ragged: Ragged) -> Tensor | None:
    """(rows, lengths), with one column for keys that share a length."""
    columns = [batch[length].cpu().long() for length in dict.fromkeys(ragged.values())]
    return torch.stack(columns, 1) if columns else None


def is_padding(values: Tensor, lengths: Tensor) -> Tensor:
    """(rows, width), true past each row's length."""
    return torch.arange(values.shape[1], device=values.device) >= lengths.to(values.device)[:, None]
