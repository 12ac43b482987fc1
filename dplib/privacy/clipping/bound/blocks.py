"""A model's hidden matrices, and the blocks that `per_matrix` clips apart.

They follow from the model's form alone. Any partition keeps the guarantee, so a matrix that is
misjudged here can cost accuracy, and never privacy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dplib.privacy.clipping.bound.gradients import row_norms

OTHER = "other"


def hidden_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the trainable matrices between the input and the output, by name.

    Embeddings, norms, the output head, whatever is tied to these, weights with a single row or
    column, and bare parameters such as a table of positions are left out. LoRA's factors count.

    Args:
        model: Only its form is read, and none of its values.

    Example:
        >>> [*hidden_matrices(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 2)))]
        ['1.weight']
    """
    outer = [*_heads(model), *filter(_is_table_or_norm, model.modules())]
    excluded = {id(parameter) for layer in outer for parameter in layer.parameters()}
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.dim() >= 2
        if "weight" in name.rpartition(".")[2]
        if _is_adapter(name) or (id(parameter) not in excluded and not _is_vector(parameter))
    }


@dataclass(frozen=True)
class Blocks:
    """A partition of the trainable parameters: each hidden matrix, then all the rest, if any.

    Example:
        >>> Blocks.of(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))).names
        ['0.weight', 'other']
    """

    names: list[str]
    of_parameter: Tensor  # (parameters,) the block of each, in the order of `named_parameters`

    @classmethod
    def of(cls, model: nn.Module) -> "Blocks":
        hidden = {name: block for block, name in enumerate(hidden_matrices(model))}
        trainable = [name for name, each in model.named_parameters() if each.requires_grad]
        names = [*hidden, OTHER] if len(hidden) < len(trainable) else [*hidden]
        return cls(names, torch.tensor([hidden.get(name, len(hidden)) for name in trainable]))

    def norms(self, norms: Tensor) -> Tensor:
        """Combine (units, parameters) norms into (units, blocks) norms."""
        in_last = self.of_parameter == len(self.names) - 1  # no other has several members
        return torch.cat([norms[:, ~in_last], row_norms(norms[:, in_last])[:, None]], 1)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether a layer is GPT-2's linear one, which stores its weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _heads(model: nn.Module) -> list[nn.Module]:
    """Return the head that the model names, or else those of its parts and its last layer."""
    if (head := _declared_head(model)) is not None:
        return [head]
    heads = [head for head in map(_declared_head, model.modules()) if head is not None]
    linear = [each for each in model.modules() if isinstance(each, nn.Linear) or is_conv1d(each)]
    # Hugging Face's backbones are their own `base_model`, and end without a head.
    backbones = [each for each in model.modules() if getattr(each, "base_model", None) is each]
    inner = {layer for backbone in backbones for layer in backbone.modules()}
    return heads + [last for last in linear[-1:] if last not in inner]


def _declared_head(module: nn.Module) -> nn.Module | None:
    return getattr(module, "get_output_embeddings", lambda: None)()


def _is_table_or_norm(layer: nn.Module) -> bool:
    is_norm = any(kind.__name__.endswith("Norm") for kind in type(layer).__mro__)
    return is_norm or isinstance(layer, nn.Embedding | nn.EmbeddingBag)


def _is_adapter(name: str) -> bool:
    return not {"lora_A", "lora_B"}.isdisjoint(name.split("."))


def _is_vector(weight: Tensor) -> bool:
    """Whether a weight has one singular value, and so nothing to orthogonalise."""
    return len(weight) in (1, weight.numel())
