"""The part of a backbone that a training step must run.

Frozen lower layers are replaced by their cached output. The head reads one position, so the last
layer computes its queries and its feed-forward block there alone, which makes a step on RoBERTa
six times faster. Hugging Face models have no option for either, so each shortcut is tried on
example rows and kept only if the plain forward pass agrees with it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.validation.dry_run import perturbed
from dplib.workloads.common.text.backbone import Backbone, at_position, collate, example_rows
from dplib.workloads.common.text.models import layer_stack
from dplib.workloads.common.text.states import frozen_states

_ROUNDING = 1e-5  # of a pooled state's norm


class _SkippedLayer(nn.Module):
    """An identity in place of a frozen layer, since a model may look layers up by index."""

    def __init__(self, layer: nn.Module, in_tuple: bool) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str | int)})
        self.in_tuple = in_tuple

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None) if self.in_tuple else hidden_states


class SingleQueryAttention(TorchFunctionMode):
    """After `begin`, attention is computed at `position` alone and copied to the others."""

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self._position, self._has_begun = position, False

    def begin(self, *hooked: Any) -> None:
        self._has_begun = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        narrows = self._has_begun and func is F.scaled_dot_product_attention
        return (self._attend if narrows else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,  # (rows, heads, positions, features)
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        rows, _, width, _ = query.shape
        position = self._position[:, None, None, None]

        def pick(values: Tensor) -> Tensor:
            every = values.expand(rows, -1, width, -1)
            return every.gather(2, position.expand(-1, every.shape[1], 1, every.shape[3]))

        mask = None if attn_mask is None else pick(attn_mask)
        if is_causal:
            mask = torch.arange(width, device=position.device) <= position
        answer = F.scaled_dot_product_attention(pick(query), key, value, mask, **options)
        # Laid out so that the model's own transpose and reshape copy nothing.
        return answer.transpose(1, 2).contiguous().expand(-1, width, -1, -1).transpose(1, 2)


class TrainableLayers(nn.Module):
    """A backbone that starts from the `states` after its `skipped` layers, or from the tokens.

    It shares parameters with the original, without the skipped layers or their token embeddings.
    The modules in `narrowed`, and with `one_query` the last attention, run at the pooled position
    alone.
    """

    def __init__(self, backbone: Backbone, skipped: int, in_tuple: bool = False) -> None:
        super().__init__()
        table, layers = backbone.network.get_input_embeddings(), layer_stack(backbone.network)[1]
        copies: dict[int, Any] = {id(weight): weight for weight in backbone.parameters()}
        copies |= {id(layer): _SkippedLayer(layer, in_tuple) for layer in layers[:skipped]}
        copies |= {id(table): nn.Identity()} if skipped else {}
        self.backbone = deepcopy(backbone, copies)
        self.skipped, self._embedding_width = skipped, table.embedding_dim
        self.layers = [*layer_stack(self.backbone.network)[1]]
        self.narrowed: dict[nn.Module, bool] = {}  # True if its output is expanded again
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
                attention = SingleQueryAttention(batch["position"])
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
def trainable_layers(backbone: Backbone, frozen: int | None = None) -> TrainableLayers:
    """Drop a backbone's `frozen` lower layers, and narrow its last layer where that is exact."""
    batch = collate(example_rows(backbone.network))
    frozen = _frozen_layers(backbone) if frozen is None else frozen
    # Adapters start at zero, and would hide a shortcut that goes wrong only once they are trained.
    with perturbed(weight for weight in backbone.parameters() if weight.requires_grad):
        expected = backbone(batch)

        def agrees(upper: TrainableLayers) -> bool:
            try:
                if upper.skipped and "states" not in batch:
                    batch["states"] = frozen_states(backbone, frozen, batch)
                gap = (upper(batch) - expected).norm(dim=1)
            except Exception:  # a model can reject an unexpected shape with any error
                return False
            return bool((gap <= _ROUNDING * expected.norm(dim=1)).all())

        candidates = (TrainableLayers(backbone, frozen, in_tuple) for in_tuple in (False, True))
        upper = next(filter(agrees, candidates), None) or TrainableLayers(backbone, 0)
        if not backbone.mean:
            upper.one_query = True
            upper.one_query = agrees(upper)
            _narrow_within(upper.layers[-1], upper, agrees)
    return upper


def _frozen_layers(backbone: Backbone) -> int:
    """Count the layers below the first trainable weight."""
    if backbone.network.get_input_embeddings().weight.requires_grad:
        return 0
    layers = layer_stack(backbone.network)[1]
    is_trained = [any(weight.requires_grad for weight in each.parameters()) for each in layers]
    return is_trained.index(True)


def _narrow_within(
    parent: nn.Module, upper: TrainableLayers, agrees: Callable[[TrainableLayers], bool]
) -> None:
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
