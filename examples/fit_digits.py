"""Train your own PyTorch model privately, save it as a release, and open it again."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import dplib


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def loss_fn(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
x = pixels.float() / 8 - 1  # by the known range of a pixel: a fitted scaler would leak
data = {"x": x[:1500], "y": labels[:1500]}

release = dplib.fit(build(), loss_fn, data, epsilon=3, delta=1e-5, population=1500)
release.save("digits-release")

model, statement = dplib.load("digits-release", build())
accuracy = (model(x[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"accuracy {accuracy:.2f} at epsilon {statement.epsilon}")
