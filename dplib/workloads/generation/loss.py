"""The loss of a causal language model on its target tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.common.text.tokens import padded

Pair = tuple[list[int], list[int]]  # the tokens of a prompt, and of its target

# Short, since the checks of the clipping run the model on them many times.
MADE_UP = [([5, 9, 2], [7, 4, 8]), ([3, 6], [11, 10]), ([12], [1, 13, 5])]
# The keys of a batch that are padded on the right, each with the key of its rows' lengths.
RAGGED = {"tokens": "length", "labels": "label_count"}


def collate(records: Sequence[Pair]) -> Batch:
    """A batch of (prompt, target) pairs. A target's last token is predicted, and never read."""
    tokens, length = padded([prompt + target[:-1] for prompt, target in records])
    labels, label_count = padded([target for _, target in records])
    return {"tokens": tokens, "length": length, "labels": labels, "label_count": label_count}


def target_nll(network: Any, batch: Batch) -> Tensor:
    """For each record, the mean negative log-likelihood of its target's tokens.

    Padding is on the right, where no real token looks, so no attention mask is needed.
    """
    tokens, labels, count = batch["tokens"], batch["labels"], batch["label_count"][:, None]
    offsets = torch.arange(labels.shape[1], device=labels.device)
    predicting = (batch["length"][:, None] - count + offsets).clamp(max=tokens.shape[1] - 1)
    logits = _logits_at(network, tokens, predicting)  # (records, labels, vocabulary)
    nll = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (nll.view_as(labels).where(offsets < count, 0) / count).sum(1)


@torch.no_grad()
def is_causal(network: Any) -> bool:
    """Whether a token's logits ignore what follows. An encoder's would see answers and padding."""
    first, second = (
        network(input_ids=torch.tensor([[5, 9, last]]), use_cache=False).logits[:, :2]
        for last in (2, 7)
    )
    return bool((first - second).abs().max() <= 1e-5 * first.abs().max())


def _logits_at(network: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    """The head costs as much as a small model's layers, so it sees only the positions asked for.

    A hook picks them, so that whatever a model does to its logits afterwards is still done.
    """

    def pick(head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        [hidden] = inputs
        return hidden.gather(1, positions[:, :, None].expand(-1, -1, hidden.shape[2]))

    with network.get_output_embeddings().register_forward_pre_hook(pick):
        return network(input_ids=tokens, use_cache=False).logits
