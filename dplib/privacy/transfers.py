"""Copies between the host and a device, made so that the host waits as seldom as it can.

A GPU works through a queue. Each read of a value makes the host wait until that queue is empty,
and the GPU then idles until the host has refilled it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without waiting. CUDA stages unpinned memory, so the source may be freed."""
    return values.to(device, non_blocking=values.is_cpu and not values.is_pinned())


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return small tensors on the host, after one wait for each device and dtype among them."""
    read = list(tensors)
    for places in grouped(range(len(read)), lambda place: (read[place].device, read[place].dtype)):
        if not read[places[0]].is_cpu:
            joined = torch.cat([read[place].reshape(-1) for place in places]).cpu()
            parts = joined.split([read[place].numel() for place in places])
            for place, part in zip(places, parts, strict=True):
                read[place] = part.view(read[place].shape)
    return read


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the items that share a key together, so that one operation can serve them all."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
