"""Small networks that are trained whole, and the random views that augment their inputs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, int, int]  # channels, height, width

_GREY_SIDE = 28  # what the grey network was made for
_LAST_SIDE = 4  # where the colour network stops halving


class GreyCnn(nn.Module):
    """Tramèr and Boneh's (2021) tanh network for 28 x 28 grey images: 26,010 weights at width 16.

    We add a GroupNorm before each tanh, which gains over half a point on MNIST under noise.
    Smaller images are enlarged to that size. For larger ones the first filters grow.
    """

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        super().__init__()
        self.size = [max(side, _GREY_SIDE) for side in shape[1:]]
        down, across = (2 * side // _GREY_SIDE for side in self.size)
        self.convolutions = nn.Sequential(
            nn.Conv2d(shape[0], width, (4 * down, 4 * across), (down, across), (down, across)),
            *(nn.MaxPool2d(2, stride=1), _standardizing(width), nn.Tanh()),
            nn.Conv2d(width, 2 * width, 4, stride=2),
            *(nn.MaxPool2d(2, stride=1), _standardizing(2 * width), nn.Tanh()),
        )
        found = self.convolutions(torch.zeros(shape[0], *self.size)).numel()
        self.dense = _dense(found, 2 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        if [*images.shape[2:]] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        return self.dense(self.convolutions(_channels_last(images)))


class ColourCnn(nn.Module):
    """Their tanh network for 32 x 32 colour images, with as many stages as the size needs."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        super().__init__()
        self.convolutions, channels = nn.Sequential(), shape[0]
        for stage in range(max(1, math.ceil(math.log2(max(shape[1:]) / _LAST_SIDE)))):
            wider = width * 2 ** min(stage, 2)
            self.convolutions += nn.Sequential(
                *(nn.Conv2d(channels, wider, 3, padding=1), nn.Tanh()),
                nn.Conv2d(wider, wider, 3, padding=1),
                *(nn.MaxPool2d(2, ceil_mode=True), nn.Tanh()),
            )
            channels = wider
        self.dense = _dense(self.convolutions(torch.zeros(shape)).numel(), 4 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.convolutions(_channels_last((images - 0.5) / 0.25)))


class TwoLayer(nn.Module):
    """f_k(x) = (1 / m) sum over m filters r and patches p of relu(<w_kr, x_p>) (Xu and Chen 2026).

    The second layer is that fixed sum, and there is no bias.
    """

    def __init__(self, patch: Shape, stride: tuple[int, int], classes: int, filters: int) -> None:
        super().__init__()
        self.classes = classes
        self.filters = nn.Conv2d(patch[0], classes * filters, patch[1:], stride, bias=False)
        nn.init.normal_(self.filters.weight, std=0.1)

    def forward(self, images: Tensor) -> Tensor:
        return self.filters(images).relu().sum((2, 3)).unflatten(1, (self.classes, -1)).mean(2)


def _standardizing(channels: int) -> nn.Module:
    return nn.GroupNorm(math.gcd(channels, 4), channels, affine=False)


def _dense(inputs: int, hidden: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, classes)
    )


def _channels_last(images: Tensor) -> Tensor:
    """A CPU pools several times as fast in this layout, which each later layer keeps."""
    return images.clone(memory_format=torch.channels_last)


FEATURE_AXES = 4  # of two-patch data: the first coordinates of a patch

_SIDE_PER_PIXEL = 14  # a shift reaches 2 pixels at a side of 28 or 32


def shifted(images: Tensor, uniforms: Tensor) -> Tensor:
    """Each image moved by a few pixels each way, with its edge repeated into the gap."""
    for axis, uniform in zip((2, 3), uniforms.T, strict=True):
        side = images.shape[axis]
        reach = max(1, side // _SIDE_PER_PIXEL)
        shifts = (uniform * (2 * reach + 1)).long() - reach
        places = (torch.arange(side) + shifts[:, None]).clamp(0, side - 1)
        images = images.take_along_dim(places[:, None].unsqueeze(5 - axis), axis)
    return images


def with_new_noise(records: Tensor, uniforms: Tensor, noise: float) -> Tensor:
    """Each two-patch record with its noise patch drawn again, and its feature patch as it is."""
    patches = records.unflatten(1, (2, -1)).clone()
    noisy = patches[:, :, FEATURE_AXES:].norm(dim=2).argmax(1)
    normal = torch.special.ndtri(uniforms).to(records.dtype)
    patches[torch.arange(len(patches)), noisy, FEATURE_AXES:] = noise * normal
    return patches.flatten(1)
