"""A language model's weights: the trained ones for the workspace, and all of them for a release."""

from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.files import read_json
from dplib.training.weights import to_bytes

_BASE = "base_digest"


def tuned_weights(network: Any, tokenizer: Any, head: nn.Module | None = None) -> bytes:
    """The weights that are trained, with any head's, and a digest of what they were fitted to."""
    return to_bytes(_tuned(network, head) | {_BASE: _base_digest(network, tokenizer)})


@torch.no_grad()
def load_tuned_weights(
    network: Any, tokenizer: Any, weights: bytes, head: nn.Module | None = None
) -> None:
    """The inverse of `tuned_weights`, on a network built as that one was."""
    stored, tuned = safetensors.torch.load(weights), _tuned(network, head)
    same_base = torch.equal(stored.pop(_BASE), _base_digest(network, tokenizer))
    if not same_base or _shapes(stored) != _shapes(tuned):
        raise InputError(
            "the model in `model.pretrained` has changed since this training; put the earlier "
            "one back under that name, or name the new one otherwise and so train again"
        )
    for name, weight in tuned.items():
        weight.copy_(stored[name])


def merged(network: Any) -> Any:
    """The plain transformers model, with any adapters added into its weights."""
    return network.merge_and_unload() if hasattr(network, "peft_config") else network


def hub_files(network: Any, tokenizer: Any) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files that transformers opens with no other model at hand, and its config apart.

    Adapters go in a folder of their own: beside merged weights, they would be added twice.
    """
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if hasattr(network, "peft_config"):
            network.save_pretrained(folder / "adapter", save_embedding_layers=False)
        merged(network).save_pretrained(folder, max_shard_size=2**62)
        tokenizer.save_pretrained(folder)
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return files, read_json(folder / "config.json")


def _tuned(network: Any, head: nn.Module | None = None) -> dict[str, Tensor]:
    # A frozen A is random, and another torch need not draw it alike.
    tuned = {n: p for n, p in network.named_parameters() if p.requires_grad or ".lora_" in n}
    return tuned | (head.state_dict(prefix="head.") if head else {})


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _base_digest(network: Any, tokenizer: Any) -> Tensor:
    digest, tuned = sha256(repr(sorted(tokenizer.get_vocab().items())).encode()), _tuned(network)
    for name, weight in network.named_parameters():
        if name not in tuned:
            digest.update(weight.detach().cpu().contiguous().numpy().data)
    return torch.tensor([*digest.digest()], dtype=torch.uint8)
