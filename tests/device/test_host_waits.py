"""How often a private step makes the host wait, and how many operations it asks of the device.

The counts follow from a model's layers and not from their width, so the models are narrow.
"""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.stream import SecretStream
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from tests.privacy.clipping.reference import reference_sum, relative_error
from tests.support import simulated_device

UNITS = 4


class Cost(NamedTuple):
    operations: int
    waits: int

    def __sub__(self, other):
        return Cost(self.operations - other.operations, self.waits - other.waits)


def cost(work):
    with simulated_device.counted() as counts:
        work()
    return Cost(counts.operations.total(), counts.waits.total())


def gpt2_costs(device, layers, lora):
    """The cost of a private micro-batch, of a plain one, and of the rest of a private step."""
    from dplib.workloads.common.text.config import FreshModel, Lora
    from dplib.workloads.common.text.models import add_adapters, fresh_causal_model
    from dplib.workloads.generation.generator import MADE_UP, RAGGED, collate, target_nll

    torch.manual_seed(0)
    network, _ = fresh_causal_model(FreshModel(width=32, depth=layers, heads=2), positions=32)
    if lora:
        network = add_adapters(network, Lora(), "CAUSAL_LM")
        for name, weight in network.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(weight, std=0.02)  # as after the first step
    batch = collate(torch.randint(256, (UNITS, 2, 6)).tolist())
    records = TensorRecords(batch, None, collate(MADE_UP))
    training = Training(steps=2, batch_size=UNITS, clip_norm=1.0, optimizer="adam")
    plan = plan_training(Privacy(noise_multiplier=1, delta=1e-6), training, UNITS)
    objective = Objective(network, target_nll, records, ragged=RAGGED)
    trainer = Trainer(objective, plan, Runtime(microbatch_size=UNITS), SecretStream(b"count"))
    assert (trainer.device, trainer.clipper.path) == (device, "fast")

    one, two = (cost(lambda n=n: trainer.clipper(batch, None, UNITS // n)) for n in (1, 2))
    trainer.steps_taken = 1  # the second half of a training keeps more diagnostics
    step = cost(trainer.step)
    plain = cost(
        lambda: target_nll(network, {k: x.to(device) for k, x in batch.items()}).mean().backward()
    )
    return two - one, plain, step - (two - one)


@pytest.mark.parametrize(
    ("layers", "lora", "more_operations", "operations_once"),
    [(2, False, 131, 106), (6, False, 99, 204), (6, True, -7, 293)],
)
def test_the_cost_of_a_gpt2_step(on_simulated, layers, lora, more_operations, operations_once):
    private, plain, once_a_step = on_simulated(gpt2_costs, layers, lora)
    # One wait reads the norms. The plain pass waits for each of the batch's four copies.
    assert private - plain == Cost(more_operations, 1 - 4)
    assert private.operations <= 2.2 * plain.operations
    # One wait checks that the model is unchanged, and one reads the sums' norms for the report.
    assert once_a_step == Cost(operations_once, 2)


def waits_of_a_packed_rnn(device):
    """The waits of each further micro-batch, and the error of the sum."""

    def loss(rnn, batch):
        rows = pack_padded_sequence(batch["x"], batch["length"].cpu(), True, False)
        return rnn(rows)[1].square().sum((0, 2))

    torch.manual_seed(0)
    rnn = nn.RNN(3, 4, 2, bidirectional=True)
    batch = {"x": torch.randn(UNITS, 9, 3), "length": torch.tensor([4, 9, 1, 6])}
    expected = reference_sum(rnn, loss, batch, 0.1)
    clipper = Clipper(rnn.to(device), loss, stand_in_like(batch), clip_norm=0.1)
    one, two = (cost(lambda n=n: clipper(batch, None, UNITS // n)) for n in (1, 2))
    computed = {name: x.cpu() for name, x in clipper(batch).gradients.items()}
    return (two - one).waits, relative_error(computed, expected)


def test_unrolling_a_recurrent_layer_adds_no_wait(on_simulated):
    waits, error = on_simulated(waits_of_a_packed_rnn)
    assert waits == 1 + 2  # the norms, and then the loss's lengths and the order that torch copies
    assert error < 1e-5


def with_doubts(device, layers):
    """Every layer has a unit of zeros, one that is not finite, one that cancels and a huge one."""

    def loss(model, batch):
        return (sum(layer(batch["x"]) for layer in model) * batch["g"]).sum((1, 2))

    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers))
    batch = {key: torch.randn(5, 2, 16) for key in "xg"}
    batch["g"][0], batch["x"][1] = 0, math.nan
    batch["x"][2, 1], batch["g"][2, 1] = 1.001 * batch["x"][2, 0], -batch["g"][2, 0]
    batch["g"][3] *= 1e30
    on_cpu = Clipper(model, loss, stand_in_like(batch), clip_norm=1.0)(batch).gradients
    clipper = Clipper(model.to(device), loss, stand_in_like(batch), clip_norm=1.0)
    on_device = {name: total.cpu() for name, total in clipper(batch).gradients.items()}
    return cost(lambda: clipper(batch)).waits, on_device, on_cpu


@pytest.mark.parametrize("layers", [1, 3])
def test_doubtful_norms_cost_two_more_waits_whatever_the_depth(on_simulated, layers):
    waits, on_device, on_cpu = on_simulated(with_doubts, layers)
    assert waits == 1 + 2 + 1  # the norms, the doubts, and the check that the model is unchanged
    torch.testing.assert_close(on_device, on_cpu)


def with_buffers(device, layers):
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers))).eval().to(device)
    batch = {"x": torch.randn(UNITS, 4)}
    clipper = Clipper(model, lambda m, b: m(b["x"]).square(), stand_in_like(batch), clip_norm=1.0)
    return cost(lambda: clipper(batch)).waits


def test_all_buffers_are_checked_with_one_wait(on_simulated):
    assert [on_simulated(with_buffers, layers) for layers in (1, 4)] == [3, 3]


def noised_together(device, tensors):
    """Tensors whose sizes are not whole blocks of the cipher, by the kernel and by the host."""
    sums = {f"{size}": torch.zeros(size, device=device) for size in range(1, 3 * tensors, 3)}
    spent = cost(lambda: SecretStream(b"test").add_noise_by_name(sums, 2.0))
    expected = {name: torch.zeros(len(total)) for name, total in sums.items()}
    for name, total in expected.items():
        SecretStream(b"test").child(name).add_noise(total, 2.0)
    return spent, {name: total.cpu() for name, total in sums.items()}, expected


@pytest.mark.parametrize("tensors", [2, 40])
def test_noise_takes_no_wait_and_as_many_operations_for_any_number_of_tensors(
    on_simulated, tensors
):
    spent, noised, expected = on_simulated(noised_together, tensors)
    torch.testing.assert_close(noised, expected, rtol=0, atol=0)
    assert spent == Cost(19, 0)
