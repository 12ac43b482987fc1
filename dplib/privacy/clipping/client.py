"""One unit alone with the model, as a federated client is: it may move the weights as it likes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.clipping.loop import mean_gradient
from dplib.privacy.clipping.objective import Batch, Objective
from dplib.privacy.clipping.state import forgetting


class Update(NamedTuple):
    """A loss, and a tensor for each parameter that it used: a gradient, or a whole descent."""

    loss: Tensor
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Client:
    """A view of one unit's rows. The weights are the server's again after every call.

    A loss that cannot be computed at moved weights is NaN.
    """

    objective: Objective
    batch: Batch
    rows: Tensor  # positions in the batch
    unit: int  # as the batch's `units` has it
    microbatch_size: int | None  # the most rows that the model sees at a time

    def gradient(self, descent: Mapping[str, Tensor], among: Tensor | None = None) -> Update:
        """Of the mean loss at W - descent, over the client's rows or those numbered `among`."""
        rows = self.rows if among is None else self.rows[among]
        with self._moved(descent):
            return Update(*mean_gradient(self.objective, self.batch, rows, self.microbatch_size))
        return Update(torch.tensor(math.nan, device=self.objective.device), {})

    def loss(self, descent: Mapping[str, Tensor]) -> float:
        """The mean loss at W - descent."""
        objective, pieces = self.objective, self.rows.split(self.microbatch_size or len(self.rows))
        with self._moved(descent):  # with gradients, since a loss may take some of its own
            losses = (objective.losses(objective.take(self.batch, each)) for each in pieces)
            return sum(float(each.detach().sum()) for each in losses) / len(self.rows)
        return math.nan

    @contextmanager
    def _moved(self, descent: Mapping[str, Tensor]) -> Iterator[None]:
        """The server's tensors are set aside and never written to, so no rounding stays.

        A unit's own descent is not clipped, and may take the weights to where the loss raises an
        error. That ends the block alone: a training that stopped there would reveal the unit.
        """
        parameters = self.objective.parameters
        received = {name: parameters[name].data for name in descent}
        try:
            for name, weight in received.items():
                parameters[name].data = (weight - descent[name]).to(weight.dtype)
            with forgetting(self.objective.model):
                yield
        except (ValueError, RuntimeError, ArithmeticError, IndexError) as error:
            if not descent or isinstance(error, InputError | torch.OutOfMemoryError):
                raise
        finally:
            for name, weight in received.items():
                parameters[name].data = weight
