"""Training without noise on public or simulated records, which costs no privacy."""

from dplib.params.training import Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.training.loop import Trainer
from dplib.training.objective import Objective
from dplib.training.planning import plan_training


def pretrain(objective: Objective, training: Training, seed: int, progress: bool = False) -> None:
    """With a known key and on the CPU, so that the same settings give the same model."""
    plan = plan_training(None, training, len(objective.records.unit_ids))
    stream = SecretStream(f"pretraining:{seed}".encode())
    Trainer(objective, plan, Runtime(device="cpu", microbatch_size=512), stream).run(progress)
