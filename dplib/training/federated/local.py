"""What a federated client does with the model that it receives: steps of SGD on its own rows."""

from collections.abc import Iterator
from itertools import count, islice
from math import ceil

import numpy as np
import torch
from torch import Tensor

from dplib.params.federated import Federated
from dplib.privacy.clipping import Client, Update
from dplib.privacy.stream import SecretStream


def train_locally(client: Client, settings: Federated, stream: SecretStream) -> Update:
    """The descent W - W_local, with the loss of W. `stream` is this client's own."""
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
    """Epoch after epoch, each in a new order."""
    for epoch in count():
        if size >= rows:
            yield None
        else:
            keys = stream.child(epoch).unit_uniforms(np.zeros(1, np.int64), rows)[0]
            yield from torch.argsort(keys).split(size)
