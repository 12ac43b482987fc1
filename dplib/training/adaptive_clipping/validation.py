"""The loss on public records, which DP-LAC may read at no cost in privacy."""

from dataclasses import replace

import numpy as np
import torch

from dplib.privacy.clipping.objective import Objective as Loss
from dplib.privacy.clipping.ragged import lengths_of
from dplib.privacy.clipping.state import forgetting
from dplib.privacy.clipping.units import pack
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.objective import Records


class Validation:
    """The same rows and draws every time, and no dropout: the rule takes any dip for progress."""

    def __init__(self, loss: Loss, public: Records, units: int, microbatch_size: int) -> None:
        self._loss, self._stream = replace(loss, keeps_rows=True), SecretStream(b"validation")
        keys = self._stream.child("units").unit_uniforms(public.unit_ids, 1)[:, 0]
        chosen = np.sort(keys.numpy().argsort()[:units])
        draws = UnitDraws(self._stream.child("loss"), public.unit_ids[chosen])
        self._batch, owners = public.rows(chosen, draws)
        lengths = lengths_of(self._batch, loss.ragged)
        self._microbatches = pack(None, len(owners), microbatch_size, lengths)

    def __call__(self) -> float:
        """The mean loss of the model as it is now, over the rows where that is finite."""
        loss = self._loss
        # `forgetting` puts each module's `training` flag back.
        with forgetting(loss.model), self._stream.child("torch").seeding_torch(loss.device):
            loss.model.eval()
            batches = (loss.take(self._batch, each.rows) for each in self._microbatches)
            # With gradients, since a loss may take some of its own.
            losses = torch.cat([loss.losses(batch).detach() for batch in batches]).double()
        return float(losses[losses.isfinite()].mean())
