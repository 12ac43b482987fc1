"""Training without noise on public or simulated records, which costs no privacy."""

import torch
from rich.console import Console
from rich.progress import track

from dplib.optim.scheduled import ScheduledOptimizer
from dplib.params.training import Runtime, Training
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.objective import Objective
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer

_ROWS_AT_ONCE = 512


def pretrain(objective: Objective, training: Training, seed: int, progress: bool = False) -> None:
    """Train with a known key and on the CPU, so that the same settings give the same model."""
    plan = plan_training(None, training, len(objective.records.unit_ids))
    stream = SecretStream(f"pretraining:{seed}".encode())
    runtime = Runtime(device="cpu", microbatch_size=_ROWS_AT_ONCE)
    Trainer(objective, plan, runtime, stream).run(progress)


def pretrain_rows(objective: Objective, training: Training, seed: int) -> None:
    """Pre-train on units of one row in half the time, by never forming a unit's own gradient."""
    model, records, random = objective.model, objective.records, torch.Generator().manual_seed(seed)
    stream = SecretStream(f"pretraining:{seed}".encode())
    optimizer = ScheduledOptimizer(model, training)
    for step in track(range(training.steps), "Pre-training", console=Console(stderr=True)):
        order = torch.randperm(len(records.unit_ids), generator=random)
        chosen = order[: training.batch_size].numpy()
        batch, _ = records.rows(chosen, UnitDraws(stream.child(step), records.unit_ids[chosen]))
        loss = objective.loss_fn(model, batch).mean()
        gradients = torch.autograd.grad(loss, [*optimizer.weights.values()])
        optimizer.step(step, dict(zip(optimizer.weights, gradients, strict=True)))
    optimizer.finish()
