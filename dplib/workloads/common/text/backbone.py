"""A transformers model without a head, which pools a record's tokens into one state."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping import Batch
from dplib.training.devices import sized_for
from dplib.workloads.common.text.models import open_pretrained, position_limit
from dplib.workloads.common.text.template import Row
from dplib.workloads.common.text.tokens import by_length, padded

_TOKENS_AT_ONCE = 768


class Backbone(nn.Module):
    """A transformers model without a head, and how its last states are pooled."""

    def __init__(self, network: Any, causal: bool, mean: bool) -> None:
        super().__init__()
        self.network, self.causal, self.mean = network, causal, mean
        self.has_types = getattr(network.config, "type_vocab_size", 0) > 1

    def forward(self, batch: Batch) -> Tensor:
        """Return the pooled states, of shape (rows, hidden size)."""
        types = {"token_type_ids": batch["types"]} if self.has_types else {}
        return self.pooled(batch, batch["tokens"].shape[1], input_ids=batch["tokens"], **types)

    def pooled(self, batch: Batch, width: int, **inputs: Any) -> Tensor:
        """Run the network on rows that are padded to `width`, and pool."""
        length = batch["length"][:, None]
        is_real = torch.arange(width, device=length.device) < length
        # In a causal model no real token looks at the padding, which is on the right.
        inputs |= {"use_cache": False} if self.causal else {"attention_mask": is_real.long()}
        states = self.network(**inputs).last_hidden_state
        if self.mean:
            return states.where(is_real[:, :, None], 0).sum(1) / length
        return at_position(states, batch["position"])[:, 0]


def open_encoder(name: str, longest: int) -> tuple[Any, Any]:
    """A pretrained network without a head, which reads `longest` tokens, and its tokenizer."""
    network, tokenizer, missing = open_pretrained(name, "AutoModel")
    if getattr(network, "pooler", None):  # BERT's own head, which many of its files lack
        network.pooler = None
    is_whole = all("pooler." in key for key in missing)
    if network.config.is_encoder_decoder or not (is_whole and outputs_hidden_states(network)):
        raise InputError(
            f"{name!r} is not a whole encoder or causal model; name one that is, like "
            "distilbert/distilbert-base-uncased"
        )
    if longest > (limit := position_limit(network) or float("inf")):
        raise InputError(f"{name!r} reads at most {limit} tokens; lower `model.max_input_tokens`")
    return network, tokenizer


def check_padding(backbone: Backbone, name: str | None, longest: int) -> None:
    """Frozen layers run on many units' rows at once, before the clipping's own checks see them."""
    if reads_padding(backbone, longest):
        raise InputError(
            f"{name!r} reads the padding of a batch, so one unit's text would change the others' "
            "gradients; name a model that masks it, like BERT or RoBERTa"
        )


def at_position(states: Tensor, position: Tensor) -> Tensor:
    """Select each row's state at `position`, giving (rows, 1, features)."""
    if states.shape[1] == 1:
        return states
    return states.gather(1, position[:, None, None].expand(-1, 1, states.shape[2]))


def collate(rows: Sequence[Row]) -> Batch:
    """Pad rows into a batch for `Backbone`."""
    tokens, types = (padded([getattr(row, key) for row in rows])[0] for key in ("tokens", "types"))
    return {"tokens": tokens, "types": types} | lengths_and_positions(rows)


def lengths_and_positions(rows: Sequence[Row]) -> Batch:
    """Return the length of each row, and the position at which it is pooled."""
    return {
        "length": torch.tensor([len(row.tokens) for row in rows], dtype=torch.long),
        "position": torch.tensor([row.position for row in rows], dtype=torch.long),
    }


def in_batches(rows: Sequence[Row], device: torch.device) -> Iterator[list[int]]:
    """Yield the rows' indices, in batches of the size at which a backbone runs fastest."""
    return by_length([len(row.tokens) for row in rows], sized_for(device, _TOKENS_AT_ONCE))


def example_rows(network: Any) -> list[Row]:
    """Return three made-up rows. They are short, since the checks run on them many times."""
    step = network.get_input_embeddings().num_embeddings // 16
    rows = {(5, 9, 2, 7, 4, 8): 3, (3, 6, 11): 1, (12, 1, 13, 10, 5): 4}
    return [
        Row(tuple(step * n for n in row), tuple(int(n > 1) for n in range(len(row))), position)
        for row, position in rows.items()
    ]


@torch.no_grad()
def outputs_hidden_states(network: Any) -> bool:
    """Whether a network turns tokens alone into states of the size that its config declares."""
    try:
        tokens = example_rows(network)[0].tokens
        states = network(input_ids=torch.tensor([tokens])).last_hidden_state
        return states.shape == (1, len(tokens), network.config.hidden_size)
    except Exception:  # it may want images or sound as well
        return False


@torch.no_grad()
def reads_padding(backbone: Backbone, longest: int) -> bool:
    """Whether a row's state changes beside a longer row, as in FNet and ConvBERT."""
    first, short, _ = example_rows(backbone.network)
    long = Row((first.tokens * longest)[:longest], (0,) * longest, 0)
    alone, beside = (backbone(collate(rows))[0] for rows in ([short], [short, long]))
    return not (alone - beside).norm() <= 1e-4 * alone.norm()


@torch.no_grad()
def is_causal(network: Any) -> bool:
    """Whether a token's state ignores what follows."""
    *start, last = example_rows(network)[0].tokens
    tokens = torch.tensor([[*start, last], [*start, start[0]]])
    first, second = network(input_ids=tokens).last_hidden_state[:, :-1]
    return bool((first - second).abs().max() <= 1e-5 * first.abs().max())
