"""A private round of SST-2 clients against the batched non-private pass, and against more clients.

    python -m benchmarks.federated path/to/train.tsv [--device cuda]

A round takes 100 clients of 4 records from their sampling to the server's step, with the frozen
layers' output already cached. The contenders take turns, so that all meet the same load.
"""

import statistics
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.timing import seconds
from dplib.data.text.config import TextDataset
from dplib.data.text.reader import READER
from dplib.files import keep_freed_memory
from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.batches import cut, lengths_of, pack
from dplib.privacy.stream import SecretStream, UnitDraws, UnitIds
from dplib.training.objective import Objective, Records
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.classification.text.config import ClassificationExperiment
from dplib.workloads.classification.text.workload import ClassificationWorkload

_SAMPLED, _RECORDS_EACH, _DISTINCT_RECORDS = 100, 4, 1000
_TUNED = {"LoRA on the last layer": {"lora": {"modules": "v_lin"}}, "Head only": {"lora": "none"}}


@dataclass(frozen=True)
class Crowd:
    """Any number of clients over the same records, so that the cache is as warm for all."""

    records: Records
    unit_ids: UnitIds

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        own = (_RECORDS_EACH * chosen[:, None] + np.arange(_RECORDS_EACH)).flatten()
        own %= len(self.records.unit_ids)
        batch, _ = self.records.rows(own, UnitDraws(draws.stream, self.records.unit_ids[own]))
        return batch, torch.from_numpy(chosen.repeat(_RECORDS_EACH))

    def example_batch(self) -> Batch:
        return self.records.example_batch()


def main(path: str, device: Literal["cpu", "cuda"] = "cpu", rounds: int = 30) -> None:
    """Time a federated round. PATH is SST-2's train.tsv."""
    keep_freed_memory()
    columns = {"input": "sentence", "label": "label", "classes": [0, 1]}
    dataset = TextDataset.model_validate({"kind": "text", "path": path, "public": True} | columns)
    table = READER.read(dataset)[0].sample(_DISTINCT_RECORDS, seed=0)

    print("| Tuned | Plain, ms | Private, ms | Ratio | 100,000 clients | Their ids and coins, MB |")
    print("|---|---|---|---|---|---|")
    for name, tuned in _TUNED.items():
        experiment = ClassificationExperiment.model_validate(
            {"dataset": "sst2", "workload": "classification", "model": tuned, "federated": {}}
            | {"privacy": {"noise_multiplier": 1, "delta": 1e-5}}
            | {"training": {"optimizer": "sgd", "clip_norm": 1, "batch_size": _SAMPLED}}
            | {"runtime": {"device": device}}
        )
        workload = ClassificationWorkload.from_experiment(dataset, experiment)
        model = workload.build()
        workload.pretrain(model, None)
        objective = workload.objective(model, table)
        everyone = UnitDraws(SecretStream(), objective.records.unit_ids)
        objective.records.rows(np.arange(len(everyone.unit_ids)), everyone)  # fills the cache
        few, many = (_trainer(objective, experiment, clients) for clients in (1000, 100_000))
        works = [_plain_round(objective, few), few.step, many.step]
        times = [[seconds(each, device, cpu_time=True) for each in works] for _ in range(rounds)]
        plain, private, crowded = (
            1000 * statistics.fmean(each) for each in zip(*times[1:], strict=True)
        )
        print(
            f"| {name} | {plain:.1f} | {private:.1f} | {private / plain:.2f} | "
            f"{crowded / private:.2f} | {_sampling_bytes(many) / 1e6:.1f} |"
        )


def _trainer(objective: Objective, experiment: ClassificationExperiment, clients: int) -> Trainer:
    training = experiment.training.model_copy(update={"steps": 10**4})
    plan = plan_training(experiment.privacy, training, clients, experiment.federated)
    crowd = Crowd(objective.records, np.arange(clients))
    return Trainer(replace(objective, records=crowd), plan, experiment.runtime, SecretStream(b""))


def _plain_round(objective: Objective, trainer: Trainer) -> Callable[[], None]:
    """Ordinary backpropagation and SGD, on the trainer's own samples and like micro-batches."""
    weights = [weight for weight in objective.model.parameters() if weight.requires_grad]
    optimizer, records = torch.optim.SGD(weights, lr=0.1), trainer.records

    def run() -> None:
        stream = trainer.stream.child(trainer.steps_taken)
        chosen = trainer.mechanism.sample(records.unit_ids, stream.child("sampling"))
        batch, units = records.rows(chosen, UnitDraws(stream, records.unit_ids[chosen]))
        size, lengths = trainer.runtime.microbatch_size, lengths_of(batch, objective.ragged)
        optimizer.zero_grad()
        for microbatch in pack(units, len(units), size, lengths):
            narrow = cut(batch, objective.ragged, microbatch.rows)
            rows = {
                key: values[microbatch.rows].to(trainer.device) for key, values in narrow.items()
            }
            (objective.loss_fn(objective.model, rows).sum() / len(units)).backward()
        optimizer.step()

    return run


def _sampling_bytes(trainer: Trainer) -> int:
    """All that a training holds for each client."""
    tracemalloc.start()
    trainer.mechanism.sample(trainer.records.unit_ids.copy(), SecretStream())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    typer.run(main)
