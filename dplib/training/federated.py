"""Federated training: a client's local steps of SGD, and simulated clients for public data."""

from collections.abc import Iterator
from itertools import count, islice
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.params.training import Federated
from dplib.privacy.clipping import Batch, Client, Update
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.objective import Records, ranges


def train_locally(client: Client, settings: Federated, stream: SecretStream) -> Update:
    """Return W - W_local, with the loss at W. `stream` is this client's own."""
    rows, size = len(client.rows), settings.local_batch_size or len(client.rows)
    steps = settings.local_steps or (settings.local_epochs or 1) * ceil(rows / size)
    descent: dict[str, Tensor] = {}
    losses = []
    for among in islice(_minibatches(rows, size, stream), steps):
        loss, gradient = client.gradient(descent, among)
        if not loss.isfinite():
            return Update(loss, {})  # which counts as zero
        losses.append(loss)
        for name, values in gradient.items():
            descent[name] = descent.get(name, 0) + settings.local_learning_rate * values
    received = losses[0] if size >= rows else losses[0].new_tensor(client.loss({}))
    return Update(received, descent)


def _minibatches(rows: int, size: int, stream: SecretStream) -> Iterator[Tensor | None]:
    """Yield the rows of each local step, in a new order every epoch. None means all rows."""
    for epoch in count():
        if size >= rows:
            yield None
        else:
            keys = stream.child(epoch).unit_uniforms(np.zeros(1, np.int64), rows)[0]
            yield from torch.argsort(keys).split(size)


class SimulatedClients:
    """The units of `records` dealt out among clients. A client that gets none never takes part."""

    def __init__(
        self, records: Records, labels: NDArray[np.int64] | None, settings: Federated, seed: int
    ) -> None:
        self._records = records
        # Hashes of each record's id, so that no record changes where another goes.
        hashes = SecretStream(f"clients:{seed}".encode()).unit_uniforms(records.unit_ids, 2)
        pick, priority = hashes.numpy().T
        owners = _deal(pick, labels, settings, np.random.default_rng(seed))
        self._order = np.lexsort((priority, owners))
        self.unit_ids, self._starts, counts = np.unique(
            owners[self._order], return_index=True, return_counts=True
        )
        self._counts = np.minimum(counts, settings.records_per_client or len(owners))

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        counts = self._counts[chosen]
        members, clients = self._order[ranges(self._starts[chosen], counts)], chosen.repeat(counts)
        order = members.argsort()
        members, clients = members[order], clients[order]
        own_draws = UnitDraws(draws.stream, self._records.unit_ids[members])
        batch, units = self._records.rows(members, own_draws)
        return batch, torch.from_numpy(clients[members.searchsorted(units.numpy())])

    def example_batch(self) -> Batch:
        return self._records.example_batch()


def _deal(
    pick: NDArray[np.float64],
    labels: NDArray[np.int64] | None,
    settings: Federated,
    random: np.random.Generator,
) -> NDArray[np.int64]:
    """Each record's client, drawn in proportion to the clients' appetite for its class.

    With labels, a client's appetites are a Dirichlet draw over the classes (Hsu et al. 2019).
    Without, the clients' sizes are one Dirichlet draw.
    """
    assert settings.clients
    if labels is None:
        labels = np.zeros(len(pick), np.int64)
        appetite = random.dirichlet([settings.dirichlet_alpha] * settings.clients)[:, None]
    else:
        appetite = random.dirichlet(
            [settings.dirichlet_alpha] * (labels.max() + 1), settings.clients
        )
    owners = np.empty(len(pick), np.int64)
    for label, edges in enumerate(appetite.cumsum(0).T):
        owners[labels == label] = edges.searchsorted(pick[labels == label] * edges[-1])
    return owners
