"""A model's weights as safetensors bytes, which hold tensors and no code."""

import json
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from dplib.errors import InputError

WEIGHTS = "model.safetensors"


def to_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise tensors deterministically. Tied ones are stored under each of their names."""
    copies = {name: each.detach().cpu().contiguous().clone() for name, each in tensors.items()}
    return safetensors.torch.save(copies)


def weights_bytes(model: nn.Module) -> bytes:
    """The contents of model.safetensors."""
    return to_bytes(model.state_dict())


def metadata_of(weights: bytes) -> dict[str, str]:
    """The texts in the header of safetensors bytes, which that library reads only from a file."""
    header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
    return dict(header.get("__metadata__") or {})


def load_weights(model: nn.Module, weights: bytes) -> None:
    """Put stored weights into a model of the same form."""
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError as error:
        raise InputError(
            f"the model is not the one that was trained; build it as it was built then. {error}"
        ) from None
