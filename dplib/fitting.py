"""Private training of any PyTorch model, from Python."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from torch import Tensor, nn

from dplib.errors import InputError
from dplib.params.loading import parse
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.clipping import Batch, LossFn, Ragged, Style
from dplib.privacy.statement import Statement
from dplib.release.folder import WEIGHTS
from dplib.release.loading import Release
from dplib.training.loop import Trainer
from dplib.training.objective import Objective
from dplib.training.planning import plan_mechanism
from dplib.training.tensors import TensorRecords
from dplib.training.weights import weights_bytes


def fit(
    model: nn.Module,
    loss_fn: LossFn,
    data: Batch,
    *,
    population: int,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    units: Tensor | None = None,
    unit_name: str | None = None,
    steps: int = 200,
    batch_size: int = 128,
    clip_norm: float = 1.0,
    clipping: Style | None = None,
    optimizer: str = "adam",
    learning_rate: float = 0.01,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    variance_floor: float = 0.1,
    muon: Mapping[str, Any] | None = None,
    ema: float = 0.0,
    microbatch_size: int = 256,
    device: str = "auto",
    autocast: bool = False,
    stand_in: Batch | None = None,
    ragged: Ragged | None = None,
    progress: bool = True,
) -> Release:
    """Train `model` in place, under (epsilon, delta)-DP for adding or removing one unit.

    `data` is a dict of tensors with one row per record, and `loss_fn(model, batch)` gives one loss
    per row. `units` numbers each row's owner; without it, a row is the unit. `population` is a
    round, public figure for the number of units: their exact count would itself be a leak.

    The guarantee needs each row to be prepared without looking at other units' rows (no fitted
    scaler, no discovered vocabulary), and the initial weights not to come from this data. No
    ledger sees this call, so add up the cost of repeated calls yourself. docs/python.md has each
    argument.
    """
    noise = {"epsilon": epsilon, "noise_multiplier": noise_multiplier, "delta": delta}
    privacy = parse(Privacy, noise, source="fit")
    optimisation = {
        "steps": steps,
        "batch_size": batch_size,
        "clip_norm": clip_norm,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "variance_floor": variance_floor,
        "muon": {} if muon is None else muon,
        "ema": ema,
    }
    if clipping is not None:
        optimisation["clipping"] = clipping
    training = parse(Training, optimisation, source="fit")
    speed = {"device": str(device), "microbatch_size": microbatch_size, "autocast": autocast}
    if not (population >= 1 and float(population).is_integer()):
        raise InputError(f"fit: population is {population}; give a round figure, like 1000")

    records = TensorRecords(data, units, stand_in, ragged)
    objective = Objective(model, loss_fn, records, ragged=ragged or {})
    mechanism = plan_mechanism(privacy, training, population)
    assert mechanism.entry
    Trainer(objective, mechanism, training, parse(Runtime, speed, source="fit")).run(progress)
    statement = Statement.of(
        [mechanism.entry],
        privacy.delta,
        unit=unit_name or ("record" if units is None else "unit"),
        population=population,
        files={WEIGHTS: sha256(weights_bytes(model)).hexdigest()},
    )
    return Release(model, statement)
