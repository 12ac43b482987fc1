"""One whole private training of a CNN on scikit-learn's digits, on a device and on the CPU.

python -m benchmarks.training [--device cuda]
"""

import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import typer
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dplib
from benchmarks.timing import seconds
from dplib.privacy.clipping import Batch

_TRAINED_ON = 1500  # of 1,797 images
_LEAST_SHARE = 0.8  # of the CPU's accuracy; the two trainings have different noise


def main(device: str = "cpu", steps: int = 200) -> None:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 8 - 1
    data = {"image": images[:_TRAINED_ON], "label": labels[:_TRAINED_ON]}
    keys: dict[str, Any] = {"population": _TRAINED_ON, "epsilon": 8, "delta": 1e-5}
    keys |= {"batch_size": 256, "learning_rate": 0.01}
    print("| Digits at epsilon 8 | Steps | Seconds | Held-out accuracy |\n|---|---|---|---|")
    accuracy = {}
    for place in dict.fromkeys([device, "cpu"]):
        keys["device"] = place
        dplib.fit(_network(), _loss, data, steps=1, progress=False, **keys)  # to warm up
        model = _network()
        fit = partial(dplib.fit, model, _loss, data, steps=steps, progress=False, **keys)
        took = seconds(fit, place)
        guesses = model(images[_TRAINED_ON:]).argmax(1)
        accuracy[place] = float((guesses == labels[_TRAINED_ON:]).float().mean())
        print(f"| {place} | {steps} | {took:.1f} | {accuracy[place]:.3f} |", flush=True)
    if accuracy[device] < _LEAST_SHARE * accuracy["cpu"]:
        sys.exit(f"error: the model learnt much less on {device} than on the CPU")


def _network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["image"]), batch["label"], reduction="none")


if __name__ == "__main__":
    typer.run(main)
