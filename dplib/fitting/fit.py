"""`fit`: a whole private training in one call."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dplib.errors import OUT_OF_MEMORY, InputError
from dplib.fitting.accounts import Account
from dplib.fitting.data import Units
from dplib.fitting.datasets import Collate
from dplib.fitting.padding import keeping_modes
from dplib.fitting.reservation import CheckpointFolder
from dplib.fitting.resuming import fingerprint, following, resuming
from dplib.fitting.run import Run, check_call
from dplib.optim.external import (
    TorchUpdater,
    check_optimizer,
    check_schedule,
    has_stepped,
    weights_of,
)
from dplib.optim.scheduled import ScheduledOptimizer
from dplib.privacy.clipping import Batch, Style
from dplib.release.loading import Release
from dplib.training.checkpoints import Checkpoints
from dplib.training.distributed.process_group import ProcessGroup, init_distributed, torchrun_size
from dplib.training.weights import weights_bytes

_OF_OUR_OPTIMIZERS = (
    "learning_rate",
    "schedule",
    "momentum",
    "weight_decay",
    "variance_floor",
    "muon",
)


class Progress(NamedTuple):
    """What `fit` tells its callback."""

    step: int  # the steps that have been taken
    steps: int  # and those of the whole training
    epoch: float
    loss: float  # the units' mean since the last call. It is exact, and so private


def fit(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    data: Any,
    *,
    population: int | None = None,
    delta: float | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    private: bool = True,
    account: Account | str | None = None,
    units: Units | None = None,
    unit_name: str | None = None,
    unrelated: Collection[str] = (),
    collate_fn: Collate | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    clip_norm: float | Literal["auto"] | None = None,
    threshold: str | Mapping[str, Any] | None = None,
    public_data: Batch | None = None,
    federated: Mapping[str, Any] | None = None,
    clipping: Style | None = None,
    freeze: str | None = None,
    optimizer: str | Optimizer = "adam",
    scheduler: LRScheduler | None = None,
    scheduler_interval: Literal["step", "epoch"] | None = None,
    learning_rate: float | None = None,
    schedule: str | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    variance_floor: float | None = None,
    muon: Mapping[str, Any] | None = None,
    ema: float = 0.0,
    callback: Callable[[Progress], object] | None = None,
    callback_every: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    microbatch_size: int | None = None,
    device: str = "auto",
    autocast: bool = False,
    stand_in: Any = None,
    ragged: Mapping[Any, Any] | None = None,
    progress: bool = True,
    processes: int | None = None,
) -> Release:
    """Train `model` in place, under (epsilon, delta)-DP for adding or removing one unit.

    The guarantee needs each row to be prepared without looking at other units' rows: no fitted
    scaler, and no discovered vocabulary. If the weights came from `fit` or `load`, the statement
    adds what they had cost; no other starting weights may come from this data. Without an
    `account`, add up the cost of separate models yourself.

    Args:
        model: Any module. It is clipped exactly, or refused with an `InputError`. It is trained on
            `device`, and comes back on the device that it was on.
        loss_fn: `loss_fn(model, batch)` returns one loss for each row.
        data: A dict of tensors with one row for each record; or a map-style `Dataset`, of which
            only the sampled items are read; or a `DataLoader`, whose sampler is never used.
        population: A round, public figure for the number of units. The exact count would leak.
        delta: The delta of this call, well below 1 / population.
        epsilon, noise_multiplier: What this call may cost, or else the noise itself. Give one.
        private: With False there is no clipping, no noise and no release. It checks a port.
        account: The `Account` to charge, or the name of a data set in the workspace's params.yaml.
        units: An integer for each row's owner. Without it, each row is a unit. A data set's ids
            may be text, and those of a Hugging Face data set the name of a column.
        unit_name: The statement's word for a unit, such as "household".
        unrelated: The ids of earlier statements of these weights that were about other people.
        collate_fn: Makes a batch of a data set's items. It is given one unit at a time.
        epochs, steps: How long to train; 200 steps by default. An epoch has
            `population / batch_size` steps, rounded up.
        batch_size: The expected number of units in a step: the `DataLoader`'s, or else 128.
        clip_norm: The bound on a unit's gradient (1 by default), or "auto" to find one privately.
        threshold: The rule that moves the clip norm: a name, or a dict like `training.threshold`.
        public_data: Rows like those of `data` that anyone may see, for the rule "dp_lac".
        federated: A dict like `federated` in params.yaml, which makes each unit a client.
        optimizer: The name of one of dplib's, or a new `torch.optim` optimiser of the model.
        scheduler, scheduler_interval: That optimiser's scheduler, and whether it is stepped after
            each "step", as by default, or each "epoch".
        clipping, freeze, learning_rate, schedule, momentum, weight_decay, variance_floor, muon,
            ema: As under `training` in params.yaml.
        callback, callback_every: `callback(progress)` is called after every so many steps, an epoch
            by default, and after the last. It gets the `step`, `steps`, `epoch` and exact `loss`.
        checkpoint: A folder. The same call then continues a training that stopped, at no new cost.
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
    arguments = dict(locals())  # most are read by name, by those whom they concern
    check_call(model, loss_fn)
    _check_options(arguments)
    own = None if isinstance(optimizer, str) else optimizer
    updater = partial(TorchUpdater, optimizer=own) if own else ScheduledOptimizer
    processes_of = nullcontext(ProcessGroup()) if processes == 1 else init_distributed()
    with _borrowing(model, own), processes_of as group:
        run = Run("fit", arguments, updater, group)
        trainer, epoch = run.trainer, run.settings.steps_per_epoch
        if scheduler is not None and isinstance(trainer.optimizer, TorchUpdater):
            trainer.optimizer.follow(scheduler, epoch if scheduler_interval == "epoch" else 1)
        has_checkpoints = checkpoint is not None and private
        group.assert_same("use of `checkpoint`", [has_checkpoints])
        is_kept = has_checkpoints and group.is_main
        folder = CheckpointFolder(checkpoint, run.account) if is_kept and checkpoint else None
        begun = folder.begun if folder else None
        if own and not (begun and begun.checkpoint):  # which replaces their state
            _check_are_new(own, scheduler, scheduler_interval, run)
        run.state(resumed=begun.id if begun else None)
        reservation = folder.reserve("fit", fingerprint(run), run.cost) if folder else None
        with (
            run.training(reservation) as note_values,
            resuming(run, reservation) as checkpoints,
            following(run) if has_checkpoints else nullcontext(),
        ):
            watch = _Watch(run, checkpoints, note_values, callback, callback_every or epoch)
            trainer.run(progress, watch.after_step)
            weights = weights_bytes(model) if checkpoints else None
            if checkpoints:
                checkpoints.save(weights)
    return run.release(weights)


class _Watch:
    """What follows each step: a checkpoint, and the callback, where they are due."""

    def __init__(
        self,
        run: Run,
        checkpoints: Checkpoints | None,
        note_values: Callable[[], None],
        callback: Callable[[Progress], object] | None,
        every: int,
    ) -> None:
        self._run, self._checkpoints, self._note_values = run, checkpoints, note_values
        self._callback, self._every = callback, every
        self._total, self._units = 0.0, 0

    def after_step(self) -> None:
        run, trainer = self._run, self._run.trainer
        losses = run.take_losses()
        self._total, self._units = self._total + float(losses.sum()), self._units + len(losses)
        step, steps = (
            trainer.steps_taken - len(trainer.plan.histograms),
            trainer.plan.training.steps,
        )
        if not (self._callback and step > 0 and (step % self._every == 0 or step == steps)):
            return self._checkpoints.save_if_due() if self._checkpoints else None
        if self._checkpoints:  # steps that the callback has seen must never be taken again
            self._checkpoints.save()
        self._note_values()
        loss = self._total / self._units if self._units else math.nan
        self._total, self._units = 0.0, 0
        with keeping_modes(run.model):
            self._callback(Progress(step, steps, step / run.settings.steps_per_epoch, loss))
        run.watch.check(has_steps_left=step < steps)


def _check_options(arguments: Mapping[str, Any]) -> None:
    """Refuse those arguments that only `fit` has, where they are of the wrong kind or clash."""
    optimizer, processes = arguments["optimizer"], arguments["processes"]
    if isinstance(optimizer, Optimizer):
        check_optimizer(optimizer, arguments["model"])
        for key in (key for key in _OF_OUR_OPTIMIZERS if arguments[key] is not None):
            raise InputError(
                f"`{key}` is for dplib's optimisers; set it on your own, and leave it out"
            )
    elif not isinstance(optimizer, str) or optimizer.lower() == "adamw":
        raise InputError(
            '`optimizer` should be the name of one of dplib\'s, like "adam", which decays weights '
            "as AdamW does; or a built one, like `torch.optim.AdamW(model.parameters())`"
        )
    elif arguments["scheduler"] is not None:
        raise InputError("`scheduler` needs its `torch.optim` optimiser in `optimizer`")
    if arguments["scheduler_interval"] not in (None, "step", "epoch"):
        raise InputError('`scheduler_interval` should be "step" or "epoch"')
    if not (arguments["callback"] is None or callable(arguments["callback"])):
        raise InputError("`callback` should be one function, which takes the training's progress")
    if not (
        (every := arguments["callback_every"]) is None or (isinstance(every, int) and every > 0)
    ):
        raise InputError("`callback_every` should be a positive number of steps")
    if (
        not isinstance(arguments["checkpoint"], str | os.PathLike | None)
        or arguments["checkpoint"] == ""
    ):
        raise InputError("`checkpoint` should be the path of a folder")
    if processes not in (None, 1, torchrun_size() or 1):
        raise InputError(
            f"processes is {processes}, and fit starts none itself; run your program with "
            f"`torchrun --standalone --nproc-per-node {processes}`, or leave `processes` out"
        )


def _check_are_new(
    optimizer: Optimizer, scheduler: LRScheduler | None, interval: str | None, run: Run
) -> None:
    if has_stepped(optimizer):
        raise InputError(
            "the optimiser has taken steps, and remembers gradients whose cost is unknown; build "
            "a new one"
        )
    if scheduler is not None:
        steps = run.settings.plan.training.steps
        ticks = steps // run.settings.steps_per_epoch if interval == "epoch" else steps
        check_schedule(scheduler, ticks, may_idle=interval is not None)


@contextmanager
def _borrowing(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """Put the model back on its own device afterwards, also after a refusal.

    Weights that the optimiser leaves alone are frozen meanwhile, or they would take up clip norm.
    """
    home = next((parameter.device for parameter in model.parameters()), None)
    moved = {*map(id, weights_of(optimizer) if optimizer else model.parameters())}
    idle = [each for each in model.parameters() if each.requires_grad and id(each) not in moved]
    try:
        for parameter in idle:
            parameter.requires_grad_(False)
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(f"fit: {OUT_OF_MEMORY.format(key='microbatch_size')}")
        raise
    finally:
        for parameter in idle:
            parameter.requires_grad_(True)
        if any(parameter.device != home for parameter in model.parameters()):
            model.to(home)
