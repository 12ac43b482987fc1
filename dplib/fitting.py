"""Private training of any PyTorch model, from Python."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from dplib.errors import OUT_OF_MEMORY, InputError
from dplib.evaluation.diagnostics import threshold_warnings
from dplib.params.fields import parse
from dplib.params.training import (
    NO_RULE,
    Federated,
    Privacy,
    Runtime,
    Training,
    needs_public_records,
)
from dplib.privacy.clipping import Batch, LossFn, Ragged, Style
from dplib.privacy.statement import NOT_COVERED, PUBLIC_RECORDS, Statement, chained, check_delta
from dplib.release.folder import WEIGHTS, not_finite
from dplib.release.lineage import lineage_of, training_of
from dplib.release.loading import Release
from dplib.training.distributed.process_group import ProcessGroup, init_distributed, torchrun_size
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes, weights_bytes

_SLACK = 0.5  # public rows from elsewhere may be commonplace ones
_HASHED_AT_ONCE = 256  # rows
_MICROBATCH_SIZE = 256  # on a CPU
# By a statement's id, hashes of its rows and of their units. They are private, so never stored.
_GROUPINGS: dict[str, tuple[bytes, bytes]] = {}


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
    unrelated: Collection[str] = (),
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
    microbatch_size: int | None = None,
    device: str = "auto",
    autocast: bool = False,
    stand_in: Batch | None = None,
    ragged: Ragged | None = None,
    progress: bool = True,
    processes: int | None = None,
) -> Release:
    """Train `model` in place, under (epsilon, delta)-DP for adding or removing one unit.

    The guarantee needs each row to be prepared without looking at other units' rows: no fitted
    scaler, and no discovered vocabulary. If the weights came from `fit` or `load`, the statement
    adds what they had cost; no other starting weights may come from this data. No ledger sees this
    call, so add up the cost of separate models yourself.

    Args:
        model: Any module. It is clipped exactly, or refused with an `InputError`. It is trained on
            `device`, and comes back on the device that it was on.
        loss_fn: `loss_fn(model, batch)` returns one loss for each row.
        data: A dict of tensors with one row for each record.
        population: A round, public figure for the number of units. The exact count would leak.
        delta: The delta of this call, well below 1 / population.
        epsilon, noise_multiplier: What this call may cost, or else the noise itself. Give one.
        units: An integer for each row's owner. Without it, each row is a unit.
        unit_name: The statement's word for a unit, such as "household".
        unrelated: The ids of earlier statements of these weights that were about other people.
        steps, batch_size: The number of updates, and the expected number of units in each.
        clip_norm: The bound on a unit's gradient (1 by default), or "auto" to find one privately.
        threshold: The rule that moves the clip norm: a name, or a dict like `training.threshold`.
        public_data: Rows like those of `data` that anyone may see, for the rule "dp_lac".
        federated: A dict like `federated` in params.yaml, which makes each unit a client.
        clipping, freeze, optimizer, learning_rate, schedule, momentum, weight_decay,
            variance_floor, muon, ema: As under `training` in params.yaml.
        microbatch_size, device, autocast: As under `runtime`. They do not change epsilon.
        stand_in, ragged: An example batch, and the keys that are padded; see `Clipper`.
        progress: Whether to show a progress bar.
        processes: Under torchrun, every process makes the same call with all the data, and they
            train one model. With 1, this process trains alone.

    Example:
        >>> data = {"x": torch.randn(1000, 4), "y": torch.randn(1000, 1)}
        >>> def loss_fn(model, batch):
        ...     return (model(batch["x"]) - batch["y"]).square()
        >>> settings = {"population": 1000, "epsilon": 3, "delta": 1e-5, "steps": 5}
        >>> model, statement = fit(nn.Linear(4, 1), loss_fn, data, **settings, progress=False)
        >>> round(statement.epsilon, 1), statement.unit
        (3.0, 'record')
    """
    arguments = dict(locals())  # those that `Training` has a key for are passed on by name
    noise = {"epsilon": epsilon, "noise_multiplier": noise_multiplier, "delta": delta}
    privacy = parse(Privacy, noise, source="fit")
    given = {key: arguments[key] for key in Training.model_fields if arguments.get(key) is not None}
    clients = None if federated is None else parse(Federated, federated, source="fit")
    training = parse(Training, given, source="fit").with_defaults(clip_norm=1.0).serving(clients)
    if training.has_unread_options:
        raise InputError(f"fit: {NO_RULE}")
    if clients and clients.clients:
        raise InputError("fit: each of `units` is a client; remove `clients` from `federated`")
    if training.rule(public_data is not None) == "dp_lac" and public_data is None:
        raise InputError(f"fit: {needs_public_records('pass it as `public_data`')}")
    speed = {"device": str(device), "autocast": autocast}
    speed |= {} if microbatch_size is None else {"microbatch_size": microbatch_size}
    if not (population >= 1 and float(population).is_integer()):
        raise InputError(f"fit: population is {population}; give a round figure, like 1000")

    if processes not in (None, 1, torchrun_size() or 1):
        raise InputError(
            f"fit: processes is {processes}, and fit starts none itself; run your program with "
            f"`torchrun --standalone --nproc-per-node {processes}`, or leave `processes` out"
        )

    processes_of = nullcontext(ProcessGroup()) if processes == 1 else init_distributed()
    with _borrowing(model), processes_of as group:
        records = TensorRecords(data, units, stand_in, ragged)
        grouping = map(torch.from_numpy, (records.order, records.counts))
        group.assert_same("data", [*(data[key] for key in sorted(data)), *grouping])
        objective = Objective(model, loss_fn, records, ragged=ragged or {})
        public = None if public_data is None else _public_records(public_data, records, ragged)
        plan = plan_training(privacy, training, population, clients, public is not None)
        check_delta(privacy.delta, population, plan.entries)
        alone = Statement.of(
            plan.entries,
            privacy.delta,
            unit=unit_name or ("record" if units is None else "unit"),
            population=population,
            not_covered=(*NOT_COVERED, *[PUBLIC_RECORDS] * (plan.rule == "dp_lac")),
            **plan.facts(),
        )
        runtime = parse(Runtime, speed, source="fit")
        runtime = runtime.with_defaults(microbatch_size=_MICROBATCH_SIZE)
        trainer = Trainer(objective, plan, runtime, public=public, group=group)
        _check_start(model)
        statement = chained(alone, lineage_of(model), unrelated)
        group.assert_same("earlier trainings of the model", [statement.epsilon, statement.delta])
        _check_same_units(statement, records)
        for warning in [*plan.warnings(), *_chain_warnings(statement)] if group.is_main else ():
            warnings.warn(warning, stacklevel=2)
        with training_of(model, statement):
            trainer.run(progress)
    weights = weights_bytes(model)
    if broken := not_finite(weights):
        raise InputError(
            f"fit: the training left {broken[0]!r} not finite, so there is no release; build a new "
            "model, and lower `learning_rate`"
        )
    for warning in threshold_warnings(trainer.threshold.record()) if group.is_main else ():
        warnings.warn(warning, stacklevel=2)
    files = {WEIGHTS: sha256(weights).hexdigest()}
    return Release(model, statement.model_copy(update={"files": files}))


@contextmanager
def _borrowing(model: nn.Module) -> Iterator[None]:
    """Put the model back on its own device afterwards, also after a refusal."""
    home = next((parameter.device for parameter in model.parameters()), None)
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(f"fit: {OUT_OF_MEMORY.format(key='microbatch_size')}")
        raise
    finally:
        if any(parameter.device != home for parameter in model.parameters()):
            model.to(home)


def _check_start(model: nn.Module) -> None:
    """Refuse non-finite weights now, so that no privacy is spent on a model with no release."""
    for name, values in model.state_dict().items():
        suspect = not values.isfinite().all()
        if suspect and not_finite(to_bytes({name: values})):
            raise InputError(
                f"fit: {name!r} is not finite, and such weights are never released; build a new "
                "model or, if it is a constant, register that buffer with `persistent=False`"
            )


def _check_same_units(statement: Statement, records: TensorRecords) -> None:
    """Refuse rows that an earlier `fit` grouped otherwise under the same unit's name."""
    # All is sorted by content, so neither the order of the rows nor the units' numbers matter.
    hashes = np.array(_row_hashes(records.data, sorted(records.data)), np.int64)
    by_unit = hashes[records.order].tolist()
    spans = zip(records.starts.tolist(), records.counts.tolist(), strict=True)
    each = [hash(tuple(sorted(by_unit[start : start + count]))) for start, count in spans]
    rows, units = (sha256(np.sort(part).tobytes()).digest() for part in (hashes, each))
    for earlier in statement.ancestors:
        their_rows, their_units = _GROUPINGS.get(earlier.id, (None, None))
        if their_rows == rows and their_units != units:
            raise InputError(
                "fit: these weights were trained on the same rows with other `units`, and that "
                "cost is unknown for these; pass the same `units`, or build a new model"
            )
    _GROUPINGS[statement.id] = rows, units


def _chain_warnings(statement: Statement) -> list[str]:
    if not statement.own:
        return []
    return [
        f"these weights were trained before, so this call's epsilon of {statement.own.epsilon:g} "
        f"brings theirs to {statement.epsilon:g}, at delta {statement.delta:g}; to start afresh, "
        "build a new model"
    ]


def _public_records(public: Batch, private: TensorRecords, ragged: Ragged | None) -> TensorRecords:
    records = TensorRecords(public, None, private.example_batch(), ragged)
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
    hashes: list[int] = []
    # In parts, since a copy of all the images in float64 may not fit in memory.
    for parts in zip(*(data[key].detach().split(_HASHED_AT_ONCE) for key in keys), strict=True):
        columns = [
            part.cpu().to(torch.complex128 if part.is_complex() else torch.float64).numpy()
            for part in parts
        ]
        hashes += (
            hash(tuple(cell.tobytes() for cell in row)) for row in zip(*columns, strict=True)
        )
    return hashes
