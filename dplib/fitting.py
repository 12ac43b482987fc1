"""Private training of any PyTorch model, from Python."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from hashlib import sha256
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.evaluation.thresholds import threshold_warnings
from dplib.params.federated import Federated
from dplib.params.loading import parse
from dplib.params.threshold import NO_RULE, needs_public_records
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.clipping import Batch, LossFn, Ragged, Style
from dplib.privacy.statement import NOT_COVERED, PUBLIC_RECORDS, Statement
from dplib.release.folder import WEIGHTS
from dplib.release.loading import Release
from dplib.training.loop import Trainer
from dplib.training.objective import Objective
from dplib.training.planning import plan_training
from dplib.training.team import Team, teamwork, torchrun_size
from dplib.training.tensors import TensorRecords
from dplib.training.weights import weights_bytes

_SLACK = 0.5  # public rows from elsewhere may be commonplace ones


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
    clip_norm: float | Literal["auto"] | None = None,
    threshold: str | Mapping[str, Any] | None = None,
    public_data: Batch | None = None,
    federated: Mapping[str, Any] | None = None,
    clipping: Style | None = None,
    freeze: str | None = None,
    optimizer: str = "adam",
    learning_rate: float | None = None,
    schedule: str | None = None,
    momentum: float | None = None,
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
    processes: int | None = None,
) -> Release:
    """Train `model` in place, under (epsilon, delta)-DP for adding or removing one unit.

    `data` is a dict of tensors with one row per record, and `loss_fn(model, batch)` gives one loss
    per row. `units` numbers each row's owner; without it, a row is the unit. `population` is a
    round, public figure for the number of units: their exact count would itself be a leak.

    The guarantee needs each row to be prepared without looking at other units' rows (no fitted
    scaler, no discovered vocabulary), and the initial weights not to come from this data. No
    ledger sees this call, so add up the cost of repeated calls yourself. docs/python.md has each
    argument.

    Under torchrun, every process makes the same call with all the data, and they train one model
    together. With `processes=1`, a process trains alone.
    """
    noise = {"epsilon": epsilon, "noise_multiplier": noise_multiplier, "delta": delta}
    privacy = parse(Privacy, noise, source="fit")
    optimisation = {
        "steps": steps,
        "batch_size": batch_size,
        "clip_norm": clip_norm,
        "threshold": threshold,
        "clipping": clipping,
        "freeze": freeze,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "schedule": schedule,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "variance_floor": variance_floor,
        "muon": muon,
        "ema": ema,
    }
    given = {key: value for key, value in optimisation.items() if value is not None}
    clients = None if federated is None else parse(Federated, federated, source="fit")
    training = parse(Training, given, source="fit").with_defaults(clip_norm=1.0).serving(clients)
    if training.has_unread_options:
        raise InputError(f"fit: {NO_RULE}")
    if clients and clients.clients:
        raise InputError("fit: each of `units` is a client; remove `clients` from `federated`")
    if training.rule(public_data is not None) == "dp_lac" and public_data is None:
        raise InputError(f"fit: {needs_public_records('pass it as `public_data`')}")
    speed = {"device": str(device), "microbatch_size": microbatch_size, "autocast": autocast}
    if not (population >= 1 and float(population).is_integer()):
        raise InputError(f"fit: population is {population}; give a round figure, like 1000")

    if processes not in (None, 1, torchrun_size() or 1):
        raise InputError(
            f"fit: processes is {processes}, and fit starts none itself; run your program with "
            f"`torchrun --standalone --nproc-per-node {processes}`, or leave `processes` out"
        )

    with nullcontext(Team()) if processes == 1 else teamwork() as team:
        records = TensorRecords(data, units, stand_in, ragged)
        grouping = (records.order, records.counts)
        team.agree("data", [*(data[key] for key in sorted(data)), *map(torch.from_numpy, grouping)])
        objective = Objective(model, loss_fn, records, ragged=ragged or {})
        public = None if public_data is None else _public_records(public_data, records, ragged)
        plan = plan_training(privacy, training, population, clients, public is not None)
        for warning in plan.warnings() if team.leads else ():
            warnings.warn(warning, stacklevel=2)
        runtime = parse(Runtime, speed, source="fit")
        trainer = Trainer(objective, plan, runtime, public=public, team=team)
        trainer.run(progress)
    for warning in threshold_warnings(trainer.threshold.record()) if team.leads else ():
        warnings.warn(warning, stacklevel=2)
    statement = Statement.of(
        plan.mechanism.entries,
        privacy.delta,
        unit=unit_name or ("record" if units is None else "unit"),
        population=population,
        files={WEIGHTS: sha256(weights_bytes(model)).hexdigest()},
        not_covered=(*NOT_COVERED, *[PUBLIC_RECORDS] * (plan.rule == "dp_lac")),
        **plan.facts(),
    )
    return Release(model, statement)


def _public_records(public: Batch, private: TensorRecords, ragged: Ragged | None) -> TensorRecords:
    records = TensorRecords(public, None, private.stand_in(), ragged)
    if public.keys() != private.data.keys() or not len(records.unit_ids):
        raise InputError("fit: public_data should have some rows, and the same keys as data")
    keys = sorted(public)
    copies, theirs = Counter(_row_hashes(private.data, keys)), set(_row_hashes(public, keys))
    # A stranger's row is new about as often as a private one is alone of its kind (Good-Turing).
    novelty = sum(count == 1 for count in copies.values()) / max(copies.total(), 1)
    if len(theirs - copies.keys()) < len(theirs) * (novelty - _SLACK):
        raise InputError(f"fit: {needs_public_records('pass other rows than those of `data`')}")
    return records


def _row_hashes(data: Batch, keys: list[str]) -> list[int]:
    columns = [data[key].detach().cpu().double().numpy() for key in keys]
    return [hash(tuple(cell.tobytes() for cell in row)) for row in zip(*columns, strict=True)]
