"""Image models (small networks, scattering and a frozen backbone), and their augmentation."""

import inspect
import json
import math
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.cache import Cache
from dplib.errors import InputError
from dplib.hub import import_transformers, load_network, opening
from dplib.params.fields import Count, Positive, Settings
from dplib.workloads.common.arrays.model import to_unit_norm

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


ANGLES = 8

_SIGMA, _FREQUENCY = 0.8, 3 * math.pi / 4  # of the finest wavelet, in pixels
_SLANT = 4 / ANGLES  # its width along its wave, over that across it
_REACH = 2.5  # deviations, at which a filter is cut off
_PATHS_IN_A_GROUP = 3
_COMMON_SHARE = 0.8  # of the paths' mean at a place, which is taken off


class Scattering(nn.Module):
    """(rows, channels, H, W) to (rows, channels * 81, H / 4, W / 4), with nothing learnt.

    This is the scattering transform (Bruna and Mallat 2013), with two scales and eight angles.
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


_REMEDY = (
    "Name an image model on the Hugging Face hub, or a folder with its config, safetensors "
    "weights and preprocessor_config.json."
)


class BackboneForm(Settings):
    """All that decides a backbone but its weights. A release carries it, to need no hub."""

    config: dict[str, Any]
    resolution: Count
    mean: tuple[float, ...]
    std: tuple[Positive, ...]


class Backbone(nn.Module):
    """Pixels in [0, 1] to the network's pooled state, at a norm of 1.

    With a `cache` folder, what is computed without a gradient is kept there, by image. Each of
    these images has a pass of its own, so not even the rounding of its state depends on another.
    """

    def __init__(self, network: Any, form: BackboneForm, cache: Path | None) -> None:
        super().__init__()
        self.network, self.form, self._folder = network.requires_grad_(False).eval(), form, cache

    def forward(self, images: Tensor) -> Tensor:
        if self._folder is None or torch.is_grad_enabled():
            return self._pooled(images)
        keys = [sha256(repr(x.shape).encode() + x.tobytes()).digest() for x in images.cpu().numpy()]
        blobs = self._cache.read(keys)
        if new := [row for row, key in enumerate(keys) if key not in blobs]:
            states = (self._pooled(images[[row]]).float().cpu().numpy() for row in new)
            computed = {keys[row]: state.tobytes() for row, state in zip(new, states, strict=True)}
            self._cache.write(computed)
            blobs |= computed
        kept = torch.frombuffer(bytearray().join(map(blobs.__getitem__, keys)), dtype=torch.float32)
        return kept.view(len(keys), -1).to(images.device)

    def _pooled(self, images: Tensor) -> Tensor:
        form, network = self.form, self.network
        size = (form.resolution, form.resolution)
        images = F.interpolate(images, size, mode="bicubic", antialias=True)
        mean, std = (images.new_tensor(each)[:, None, None] for each in (form.mean, form.std))
        option = "interpolate_pos_encoding"  # without it, a ViT takes only the size that it knows
        any_size = {option: True} if option in inspect.signature(network.forward).parameters else {}
        states = network((images - mean) / std, **any_size).last_hidden_state
        if states.ndim == 4:  # (rows, channels, height, width)
            return to_unit_norm(states.mean((2, 3)))
        has_summary = hasattr(getattr(network, "embeddings", None), "cls_token")
        return to_unit_norm(states[:, 0] if has_summary else states.mean(1))

    @cached_property
    def _cache(self) -> Cache:
        """Named by the form and the weights, so that another model never finds these states."""
        digest = sha256(self.form.model_dump_json().encode())
        for values in self.network.state_dict().values():
            digest.update(values.cpu().contiguous().numpy().data)
        return Cache(self._folder, f"image-states-{digest.hexdigest()}")


def open_backbone(name: str, resolution: int | None) -> tuple[Any, BackboneForm]:
    """The network of that name or folder."""
    transformers = import_transformers()
    with opening(name, _REMEDY) as source:
        network, missing = load_network(transformers.AutoModel, source)
        # The preprocessor's own class would need torchvision, and has no gradient.
        figures = transformers.utils.cached_file(source, "preprocessor_config.json")
        preprocessor = json.loads(Path(figures).read_bytes())
        size = preprocessor.get("crop_size") or preprocessor["size"]
        form = BackboneForm(
            config=json.loads(network.config.to_json_string(use_diff=False)),
            resolution=resolution or (min(size.values()) if isinstance(size, dict) else size),
            mean=preprocessor["image_mean"],
            std=preprocessor["image_std"],
        )
    if any("pooler." not in key for key in missing):  # the pooler is never read
        raise InputError(f"{name!r} lacks some of its weights; name a whole image model")
    return network, form


def blank_backbone(form: BackboneForm) -> Any:
    """A network of that form, for a release's weights to be loaded into."""
    transformers = import_transformers()
    # These keys could name code for transformers to fetch, and opening a release runs none.
    plain = {key: x for key, x in form.config.items() if not key.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(**plain)
    return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
