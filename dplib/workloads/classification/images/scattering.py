"""The 2-D scattering transform (Bruna and Mallat 2013), with two scales and eight angles."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.workloads.common.arrays.model import to_unit_norm

ANGLES = 8

_SIGMA, _FREQUENCY = 0.8, 3 * math.pi / 4  # of the finest wavelet, in pixels
_SLANT = 4 / ANGLES  # its width along its wave, over that across it
_REACH = 2.5  # deviations, at which a filter is cut off
_PATHS_IN_A_GROUP = 3
_COMMON_SHARE = 0.8  # of the paths' mean at a place, which is taken off


class Scattering(nn.Module):
    """(rows, channels, H, W) to (rows, channels * 81, H / 4, W / 4), with nothing learnt.

    The paths are x, |x * fine|, |x * coarse| and ||x * fine| * coarse|, each averaged locally.
    The filters are short, so plain convolutions are quicker than Fourier transforms.
    """

    fine: Tensor
    coarse: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fine", morlets(scale=1))
        self.register_buffer("coarse", morlets(scale=2))

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(0, 1)[:, None]  # each channel on its own
        fine = _modulus(x, self.fine, stride=1)
        coarse = _modulus(x, self.coarse, stride=2)
        both = _modulus(fine.flatten(0, 1)[:, None], self.coarse, stride=2)
        both = both.unflatten(0, (-1, ANGLES)).flatten(1, 2)
        averages = [_average(x, 4), _average(fine, 4), _average(coarse, 2), _average(both, 2)]
        return torch.cat(averages, 1).unflatten(0, images.shape[:2]).flatten(1, 2)


class ScatteringFeatures(Scattering):
    """Scattering, with a GroupNorm within each image as in Tramèr and Boneh (2021).

    Where an image has ink, all paths are large. That common part would use up the clip norm, and
    the data's own mean, which would remove it, is private.
    """

    def forward(self, images: Tensor) -> Tensor:
        paths = super().forward(images)
        paths = F.group_norm(paths, paths.shape[1] // _PATHS_IN_A_GROUP)
        return to_unit_norm((paths - _COMMON_SHARE * paths.mean(1, keepdim=True)).flatten(1))


def morlets(scale: int) -> Tensor:
    """(2 * ANGLES, 1, size, size): the wavelets' real parts, then their imaginary ones."""
    sigma = _SIGMA * scale
    reach = round(_REACH * sigma / _SLANT)
    offsets = torch.arange(-reach, reach + 1, dtype=torch.float64)
    y, x = torch.meshgrid(offsets, offsets, indexing="ij")
    angle = torch.arange(ANGLES, dtype=torch.float64)[:, None, None] * math.pi / ANGLES
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    envelope = torch.exp(-(along**2 + (_SLANT * across) ** 2) / (2 * sigma**2))
    envelope /= envelope.sum((1, 2), keepdim=True)
    wave = torch.exp(1j * _FREQUENCY / scale * along)
    wavelets = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))  # of sum 0
    return torch.cat([wavelets.real, wavelets.imag])[:, None].float()


def _modulus(x: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    reach = wavelets.shape[-1] // 2
    down, across = (_mirrored(side, reach, x.device) for side in x.shape[2:])
    padded = x.index_select(2, down).index_select(3, across)
    real, imaginary = F.conv2d(padded, wavelets, stride=stride).square().chunk(2, dim=1)
    return (real + imaginary + 1e-12).sqrt()  # at 0 the root has no gradient


def _average(x: Tensor, stride: int) -> Tensor:
    """A Gaussian's mean around the centre of each stride x stride block, one axis at a time."""

    def weights(side: int) -> Tensor:
        places = torch.arange(side, dtype=x.dtype, device=x.device)
        distances = places[::stride, None] + (stride - 1) / 2 - places
        return torch.softmax(-((distances / (_SIGMA * stride / 2)) ** 2) / 2, dim=1)

    return weights(x.shape[2]) @ (x @ weights(x.shape[3]).T)


def _mirrored(side: int, reach: int, device: torch.device) -> Tensor:
    """The places from -reach to side + reach, folded back as often as a small image needs."""
    places = torch.arange(-reach, side + reach, device=device) % (2 * side)
    return torch.minimum(places, 2 * side - 1 - places)
