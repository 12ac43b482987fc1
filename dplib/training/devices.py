"""Which device a process computes on, and how much it is given at once."""

import os

import torch

from dplib.errors import InputError

_MEMORY_FOR_A_PIECE = 4 * 2**30  # bytes, of a GPU, for each piece of the size that suits a CPU
_MOST_PIECES = 16


def best_device() -> torch.device:
    """The device that `auto` stands for."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(name: str) -> torch.device:
    """The device that a `device` setting stands for."""
    device = best_device() if name == "auto" else torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {name}, but torch finds no such GPU; use auto or cpu")
    return device


def gpu_name(device: torch.device) -> str | None:
    """The model of a GPU, such as NVIDIA H100. Other devices have none."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def gpu_memory(device: torch.device) -> int:
    """A GPU's whole memory, in bytes."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def sized_for(device: torch.device, size: int) -> int:
    """Scale the size of a piece of work from a CPU, where it stays in cache, to `device`.

    A GPU would wait for the host between small pieces, so it takes more as its memory allows.
    """
    if device.type == "cpu":
        return size
    return size * min(max(round(gpu_memory(device) / _MEMORY_FOR_A_PIECE), 1), _MOST_PIECES)


def take_own_device(name: str) -> torch.device:
    """Resolve the device for one of torchrun's processes, each of which gets a GPU to itself."""
    device, own = resolve_device(name), int(os.environ["LOCAL_RANK"])
    if device.type != "cuda":
        return device
    processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if device.index not in (None, own) or processes > gpus:
        raise InputError(
            f"each of {processes} processes needs a GPU of its own, and the device is {name}, of "
            f"{gpus} on this host; start at most {gpus}, and set the device to auto or cpu"
        )
    torch.cuda.set_device(own)
    return torch.device("cuda", own)
