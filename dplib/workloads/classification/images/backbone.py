"""A frozen image model from the Hugging Face hub, as a differentiable function of the pixels."""

import inspect
import json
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

    With a `cache` folder, what is computed without a gradient is kept there, by image.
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
            states = self._pooled(images[new]).float().cpu().numpy()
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
        return Cache(self._folder, f"images-{digest.hexdigest()}")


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
