"""Simulated homes as a panel, and what a model learns from them at no cost in privacy."""

from collections.abc import Callable
from datetime import timedelta
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dplib.cache import Cache
from dplib.data.series.panel import Panel
from dplib.data.simulated.homes import simulate_load
from dplib.data.simulated.towns import simulate_homes
from dplib.files import json_bytes
from dplib.training.weights import load_weights, weights_bytes

MONDAY = 4  # days from 1970-01-01 to the Monday on which simulated homes begin


def simulated_panel(
    homes: int, days: int, channels: int, frequency: timedelta, seed: int, of_towns: bool = False
) -> Panel:
    """In kWh for each step. Each channel is a home of its own."""
    size = homes * channels, days, frequency, seed
    load = simulate_homes(*size).load if of_towns else simulate_load(*size)
    lengths = np.full(homes, load.shape[1])
    return Panel(
        names=[str(number) for number in range(homes)],
        values=load.reshape(channels, -1).T.astype(np.float32),
        lengths=lengths,
        first_steps=np.full(homes, timedelta(days=MONDAY) // frequency),
        offsets=lengths.cumsum() - lengths,
    )


def learn_once(
    module: nn.Module, learn: Callable[[], None], settings: Any, folder: Path | None
) -> None:
    """Change a new `module` by `learn`, or as it did before under the same plain `settings`."""
    cache = Cache(folder, "simulated")
    described = json_bytes([version("dplib-pipeline"), settings])
    key = sha256(described + weights_bytes(module)).digest()
    if known := cache.read([key]):
        load_weights(module, known[key])
    else:
        learn()
        cache.write({key: weights_bytes(module)})
