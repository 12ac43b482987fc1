"""Random views of a record, each decided by that record's own uniform draws."""

import torch
from torch import Tensor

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
