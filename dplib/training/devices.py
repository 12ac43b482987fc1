"""Which device a process computes on."""

import os

import torch

from dplib.errors import InputError


def best_device() -> torch.device:
    """The device that `auto` stands for."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(name: str) -> torch.device:
    """The device that a `device` setting stands for."""
    device = best_device() if name == "auto" else torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {name}, but torch finds no such GPU; use auto or cpu")
    return device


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
