"""Training records that are already tensors, for `fit` and the audit."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.clipping import Batch, stand_in_like
from dplib.privacy.stream import UnitDraws


class TensorRecords:
    """Rows held in tensors. A unit that is sampled gives all of its rows."""

    def __init__(self, data: Batch, units: Tensor | None, stand_in: Batch | None = None) -> None:
        if not data or not all(isinstance(each, Tensor) and each.ndim for each in data.values()):
            raise InputError("data should be a dict of tensors, each with one row per record")
        rows = len(next(iter(data.values())))
        given = units.cpu() if isinstance(units, Tensor) else units
        owners = np.arange(rows) if given is None else np.asarray(given)
        if owners.dtype.kind not in "iu" or owners.ndim != 1:
            raise InputError("units should be one integer for each row; number the units first")
        if any(len(each) != rows for each in (owners, *data.values())):
            raise InputError("the tensors of data, and units, should all have as many rows")
        self.data, self._stand_in = data, stand_in
        self.order = owners.argsort(stable=True)
        ids, self.starts, self.counts = np.unique(
            owners[self.order], return_index=True, return_counts=True
        )
        self.unit_ids = ids.astype(np.int64)

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        counts = self.counts[chosen]
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        rows = torch.from_numpy(self.order[self.starts[chosen].repeat(counts) + within])
        batch = {key: column[rows] for key, column in self.data.items()}
        return batch, torch.from_numpy(chosen.repeat(counts))

    def stand_in(self) -> Batch:
        return self._stand_in or stand_in_like(self.data)
