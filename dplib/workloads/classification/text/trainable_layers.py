"""The part of a backbone that a training step must run, and no more.

Each shortcut is tried on made-up rows, and kept only if the plain forward pass agrees with it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.validation.dry_run import perturbed
from dplib.workloads.classification.text.attention import OneQuery
from dplib.workloads.classification.text.backbone import (
    Backbone,
    at_position,
    collate,
    made_up_rows,
)
from dplib.workloads.classification.text.frozen import frozen_states
from dplib.workloads.common.text.lora import layer_stack

_ROUNDING = 1e-5  # of a pooled state's norm


class _Skipped(nn.Module):
    """Keeps a frozen layer's place, since a model may treat its layers by their number."""

    def __init__(self, layer: nn.Module, in_tuple: bool) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str | int)})
        self.in_tuple = in_tuple

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None) if self.in_tuple else hidden_states


class Upper(nn.Module):
    """A backbone that starts from the `states` after its `skipped` layers, or from the tokens.

    It shares its parameters with the original, and holds neither those layers nor the vocabulary.
    The modules in `narrowed`, and with `one_query` the last attention, run at the pooled position
    alone.
    """

    def __init__(self, backbone: Backbone, skipped: int, in_tuple: bool = False) -> None:
        super().__init__()
        table, layers = backbone.network.get_input_embeddings(), layer_stack(backbone.network)[1]
        copies: dict[int, Any] = {id(weight): weight for weight in backbone.parameters()}
        copies |= {id(layer): _Skipped(layer, in_tuple) for layer in layers[:skipped]}
        copies |= {id(table): nn.Identity()} if skipped else {}
        self.backbone = deepcopy(backbone, copies)
        self.skipped, self._embedding_width = skipped, table.embedding_dim
        self.layers = [*layer_stack(self.backbone.network)[1]]
        self.narrowed: dict[nn.Module, bool] = {}  # and whether the output must be as wide again
        self.one_query = False

    def forward(self, batch: Batch) -> Tensor:
        rows, width = batch["states" if self.skipped else "tokens"].shape[:2]
        with ExitStack() as hooks:
            for module, widens in self.narrowed.items():
                narrow = partial(_narrow, batch["position"])
                hooks.enter_context(module.register_forward_pre_hook(narrow, with_kwargs=True))
                if widens:
                    hooks.enter_context(module.register_forward_hook(partial(_widen, width)))
            if self.one_query:
                attention = OneQuery(batch["position"])
                hooks.enter_context(attention)
                hooks.enter_context(self.layers[-1].register_forward_pre_hook(attention.begin))
            if not self.skipped:
                return self.backbone(batch)
            states, last = batch["states"], self.layers[self.skipped - 1]
            hooks.enter_context(last.register_forward_pre_hook(lambda *_: (states,)))
            # The model's own code still makes the masks and the positions, from this shape.
            unread = states.new_zeros(()).expand(rows, width, self._embedding_width)
            return self.backbone.pooled(batch, width, inputs_embeds=unread)


@torch.no_grad()
def upper_part(backbone: Backbone, frozen: int | None = None) -> Upper:
    """The backbone without its `frozen` lower layers, and narrowed as far as it can be."""
    batch = collate(made_up_rows(backbone.network))
    frozen = _frozen_layers(backbone) if frozen is None else frozen
    # Adapters start at zero, and would hide a shortcut that goes wrong only once they are trained.
    with perturbed(weight for weight in backbone.parameters() if weight.requires_grad):
        expected = backbone(batch)

        def agrees(upper: Upper) -> bool:
            try:
                if upper.skipped and "states" not in batch:
                    batch["states"] = frozen_states(backbone, frozen, batch)
                gap = (upper(batch) - expected).norm(dim=1)
            except Exception:  # whatever a model makes of shapes that it never expected
                return False
            return bool((gap <= _ROUNDING * expected.norm(dim=1)).all())

        candidates = (Upper(backbone, frozen, in_tuple) for in_tuple in (False, True))
        upper = next(filter(agrees, candidates), None) or Upper(backbone, 0)
        if not backbone.mean:
            upper.one_query = True
            upper.one_query = agrees(upper)
            _narrow_within(upper.layers[-1], upper, agrees)
    return upper


def _frozen_layers(backbone: Backbone) -> int:
    """How many layers lie below the first trainable weight."""
    if backbone.network.get_input_embeddings().weight.requires_grad:
        return 0
    layers = layer_stack(backbone.network)[1]
    return [any(weight.requires_grad for weight in each.parameters()) for each in layers].index(
        True
    )


def _narrow_within(parent: nn.Module, upper: Upper, agrees: Callable[[Upper], bool]) -> None:
    for module in parent.children():
        if next(module.parameters(), None) is None:
            continue
        for widens in (False, True):
            upper.narrowed[module] = widens
            if agrees(upper):
                break
        else:
            del upper.narrowed[module]
            if not hasattr(module, "base_layer"):  # an adapter is needed wherever its layer is
                _narrow_within(module, upper, agrees)


def _narrow(position: Tensor, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def pick(given: Any) -> Any:
        is_states = isinstance(given, Tensor) and given.dim() == 3
        return at_position(given, position) if is_states else given

    return tuple(map(pick, args)), {key: pick(given) for key, given in kwargs.items()}


def _widen(width: int, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.expand(-1, width, -1)
