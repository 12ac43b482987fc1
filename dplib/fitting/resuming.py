"""Continues a call of `fit` from its checkpoint folder, so that one charge gives one model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dplib.fitting.reservation import Reservation
from dplib.fitting.run import Run
from dplib.optim.external import TorchUpdater
from dplib.optim.optimizers import prefixed, section
from dplib.training.checkpoints import Checkpoints, load_state_dict, state_dict
from dplib.training.distributed.process_group import as_bytes, digest


def fingerprint(run: Run) -> str:
    """A hash of all that a checkpoint leaves out, and that its training must keep."""
    assert run.statement
    plan, updater = run.settings.plan, run.trainer.optimizer
    earlier = [
        [each.id for each in some] for some in (run.statement.ancestors, run.statement.unrelated)
    ]
    parts: list[object] = [run.data.fingerprint(), run.unit, run.settings.population, earlier]
    parts += [each and each.model_dump_json() for each in (plan.training, plan.federated)]
    parts += [(name, each.shape) for name, each in run.watch.buffers().items()]
    for name, weight in run.model.named_parameters():
        parts += [name, weight.shape if weight.requires_grad else weight]
    if isinstance(updater, TorchUpdater):
        parts += updater.settings()
        with run.trainer.in_float32():  # now, so that a refusal comes before the charge
            updater.load_state_dict(updater.state_dict())
    return as_bytes(digest(parts)).hex()


@contextmanager
def resuming(run: Run, reservation: Reservation | None) -> Iterator[Checkpoints | None]:
    """Start from the last checkpoint, and go back to it if the training stops.

    The steps since then will be taken again with new noise, so the caller must not keep them.
    """
    if not reservation:
        yield None
        return
    checkpoints = reservation.checkpoints(
        lambda: state_dict(run.trainer) | prefixed("buffers", run.watch.buffers())
    )
    if state := checkpoints.load():
        _load(run, state)
    else:
        checkpoints.save()
    del state
    if reservation.leased.result:
        run.warn(["the checkpoint folder holds a finished training, so this is its model again"])
    try:
        yield checkpoints
    except BaseException:
        with torch.no_grad(), run.trainer.in_float32():  # in case no checkpoint can be read
            for weight in run.trainer.optimizer.weights.values():
                weight.fill_(math.nan)
        _load(run, checkpoints.load() or {})
        raise


@contextmanager
def following(run: Run) -> Iterator[None]:
    """Give every process the buffers of process 0. If the training stops, the others undo it."""
    run.group.broadcast(run.watch.buffers().values())
    moved = [*run.trainer.optimizer.weights.values(), *run.watch.buffers().values()]
    start = {} if run.group.is_main else {x: x.detach().to("cpu", copy=True) for x in moved}
    try:
        yield
    except BaseException:
        for tensor, values in start.items():
            tensor.detach().copy_(values)
        raise


def _load(run: Run, state: dict[str, Tensor]) -> None:
    load_state_dict(run.trainer, state)
    run.watch.keep_buffers(section(state, "buffers"))
