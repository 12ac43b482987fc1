"""The simulated device refuses what CUDA refuses, and counts what CUDA would wait for."""

from contextlib import suppress

import pytest
import torch

from tests.support import simulated_device


def mix_devices(device):
    torch.ones(2, device=device) + torch.ones(2)


def read_as_numpy(device):
    torch.ones(2, device=device).numpy()


def draw_with_a_cpu_generator(device):
    torch.randn(2, device=device, generator=torch.Generator())


def go_on_after_a_bad_index(device):
    values = torch.ones(2, device=device)
    with suppress(RuntimeError, IndexError):
        values.gather(0, torch.tensor([-1], device=device))
    values.sum().item()


@pytest.mark.parametrize(
    "mistake", [mix_devices, read_as_numpy, draw_with_a_cpu_generator, go_on_after_a_bad_index]
)
def test_a_mistake_fails_as_it_does_on_cuda(on_device, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device"):
        on_device(mistake)


def count(device):
    with simulated_device.counted() as counts:
        values = torch.ones(4).to(device)  # a copy, and a wait for it
        total = (values * 2).sum()
        total.item()
    return counts.operations.total(), counts.waits.total()


def test_operations_and_waits_are_counted(on_simulated):
    assert on_simulated(count) == (3, 2)
