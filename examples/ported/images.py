"""A plain loop over a DataLoader of image files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset


class ImageFolder(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).glob("*/*.png"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.paths[index]
        return torch.tensor(np.array(Image.open(path)))[None] / 120 - 1, int(path.parent.name)


def loss(net: nn.Module, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(net(images), labels)


net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
loader = DataLoader(ImageFolder("digits/train"), batch_size=250, shuffle=True)

for _ in range(8):
    for batch in loader:
        optimizer.zero_grad()
        loss(net, batch).backward()
        optimizer.step()

torch.save(net.state_dict(), "digits.pt")
images, labels = next(iter(DataLoader(ImageFolder("digits/test"), batch_size=1000)))
print(f"accuracy {(net(images).argmax(1) == labels).float().mean():.2f}")
