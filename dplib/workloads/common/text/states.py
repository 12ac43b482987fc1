"""The output of a backbone's frozen layers, and its cache on disk."""

import json
from array import array
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dplib.cache import Cache
from dplib.privacy.clipping import Batch
from dplib.workloads.common.text.backbone import (
    Backbone,
    collate,
    in_batches,
    lengths_and_positions,
)
from dplib.workloads.common.text.models import layer_stack
from dplib.workloads.common.text.template import Row
from dplib.workloads.common.text.tokens import on_device


class FrozenStates:
    """Caches `frozen_states` for each record, when it is first asked for.

    The file's name is a hash of the frozen weights and the config, so no other model reads it.
    With `alone`, each record has a pass of its own, so not even its rounding depends on another.
    """

    def __init__(
        self, backbone: Backbone, layers: int | None, folder: Path | None, alone: bool = False
    ) -> None:
        self._backbone, self._layers, self._alone = backbone, layers, alone
        self._width = backbone.network.config.hidden_size
        self.cache = Cache(folder, f"states-{'alone-' * alone}{_frozen_digest(backbone, layers)}")

    def batch(self, rows: Sequence[Row], device: torch.device) -> Batch:
        """Return the rows' states, padded with zeros. Missing ones are computed on `device`."""
        keys = [*map(self._key, rows)]
        blobs = self.cache.read(keys)
        if new := {key: row for key, row in zip(keys, rows, strict=True) if key not in blobs}:
            computed = dict(zip(new, self._compute([*new.values()], device), strict=True))
            self.cache.write(computed)
            blobs |= computed
        longest = max([2, *(len(row.tokens) for row in rows)]) if self._layers else 1
        states = np.zeros((len(rows), longest * self._width), dtype=np.float32)
        for padded, key in zip(states, keys, strict=True):
            own = np.frombuffer(blobs[key], dtype=np.float32)
            padded[: len(own)] = own
        shaped = torch.from_numpy(states).view(len(rows), longest, self._width)
        return {"states": shaped} | lengths_and_positions(rows)

    def apart(self, units: Sequence[Sequence[Row]], device: torch.device) -> list[Tensor]:
        """Return each unit's pooled states, of which not even the rounding depends on another unit.

        So they are computed in passes of their own, and kept apart from the states of `batch`.
        """
        keys = [sha256(b"unit:" + b"".join(map(self._key, rows))).digest() for rows in units]
        blobs, new = self.cache.read(keys), {}
        for key, rows in zip(keys, units, strict=True):
            if key not in blobs:
                states = torch.empty(len(rows), self._width)
                for numbers in in_batches(rows, device):
                    batch = on_device(collate([rows[number] for number in numbers]), device)
                    states[numbers] = frozen_states(self._backbone, None, batch)[:, 0].cpu()
                blobs[key] = new[key] = states.numpy().tobytes()
        self.cache.write(new)
        flat = (torch.frombuffer(bytearray(blobs[key]), dtype=torch.float32) for key in keys)
        return [each.view(-1, self._width).to(device) for each in flat]

    def _key(self, row: Row) -> bytes:
        position = 0 if self._layers else row.position
        return sha256(array("i", (*row.tokens, *row.types, position))).digest()

    def _compute(self, rows: list[Row], device: torch.device) -> list[bytes]:
        blobs = [b""] * len(rows)
        for numbers in [[n] for n in range(len(rows))] if self._alone else in_batches(rows, device):
            states = self._states([rows[number] for number in numbers], device).cpu().numpy()
            for number, own in zip(numbers, states, strict=True):
                blobs[number] = own[: len(rows[number].tokens)].tobytes()
        return blobs

    def _states(self, rows: list[Row], device: torch.device) -> Tensor:
        batch = on_device(collate(rows), device)
        return frozen_states(self._backbone.to(device), self._layers, batch)


def _frozen_digest(backbone: Backbone, layers: int | None) -> str:
    network = backbone.network
    config = {key: value for key, value in network.config.to_dict().items() if key[0] != "_"}
    form = [config, layers, backbone.mean and not layers]
    digest = sha256(json.dumps(form, sort_keys=True, default=str).encode())
    above = layer_stack(network)[1][layers:] if layers else torch.nn.ModuleList()
    unread = {id(weight) for weight in above.parameters()}
    for values in (*network.parameters(), *network.buffers()):
        if id(values) not in unread:
            digest.update(values.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class _StopForward(Exception):
    """Ends a forward pass early."""


@torch.no_grad()
def frozen_states(backbone: Backbone, layers: int | None, batch: Batch) -> Tensor:
    """Return (rows, positions, width) after that many layers, or the pooled state for None."""
    if layers is None:
        return backbone(batch)[:, None]
    outputs = []

    def stop(layer: Any, inputs: Any, output: Any) -> None:
        outputs.append(output if isinstance(output, Tensor) else output[0])
        raise _StopForward

    last = layer_stack(backbone.network)[1][layers - 1]
    with last.register_forward_hook(stop), suppress(_StopForward):
        backbone(batch)
    return outputs[0]
