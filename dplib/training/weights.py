"""A model's weights as safetensors bytes, which hold tensors and no code."""

import json
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from dplib.errors import InputError

WEIGHTS = "model.safetensors"
_COMPILED = "_orig_mod"  # the attribute in which torch.compile's wrapper holds a module


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise tensors deterministically. Tied ones are stored under each of their names."""
    copies = {name: each.detach().cpu().contiguous().clone() for name, each in tensors.items()}
    return safetensors.torch.save(copies)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile` returns, or else the model itself."""
    inner = model._modules.get(_COMPILED)
    return model if inner is None else uncompiled(inner)


def plain_name(name: str) -> str:
    """The name that a weight or a module would have if no part of its model were compiled."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` of the model as it was before any of it was compiled."""
    return {plain_name(name): tensor for name, tensor in model.state_dict().items()}


def weights_bytes(model: nn.Module) -> bytes:
    """The contents of model.safetensors."""
    return to_bytes(plain_state(model))


def metadata_of(weights: bytes) -> dict[str, str]:
    """The texts in the header of safetensors bytes, which that library reads only from a file."""
    header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
    return dict(header.get("__metadata__") or {})


def load_weights(model: nn.Module, weights: bytes) -> None:
    """Put stored weights into a model of the same form."""
    load_tensors(model, safetensors.torch.load(weights))


def load_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load a whole `state_dict`, whichever parts of this model or of that one were compiled."""
    own = {plain_name(name): name for name in model.state_dict()}
    renamed = {own.get(plain_name(name), name): tensor for name, tensor in tensors.items()}
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise InputError(
            f"the model is not the one that was trained; build it as it was built then. {error}"
        ) from None
