"""A model's weights as safetensors bytes, which hold tensors and no code."""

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


def load_weights(model: nn.Module, weights: bytes) -> None:
    """Put stored weights into a model of the same form."""
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError as error:
        raise InputError(
            f"the model is not the one that was trained; build it as it was built then. {error}"
        ) from None
