"""A causal language model with its tokenizer: its loss on target tokens, and its decoding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.training.devices import sized_for
from dplib.workloads.common.text.models import byte_ids
from dplib.workloads.common.text.tokens import by_length, inputs_of, on_device, padded
from dplib.workloads.generation.config import INPUT, CausalModel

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


_SEQUENCES_AT_ONCE = 64  # prompts times beams


@torch.no_grad()
def decode(
    network: Any, tokenizer: Any, prompts: Sequence[list[int]], beams: int, max_tokens: int
) -> list[str]:
    """The text that follows each prompt, in the order given."""
    end, console = tokenizer.eos_token_id, Console(stderr=True)
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    size = max(sized_for(network.device, _SEQUENCES_AT_ONCE) // beams, 1)
    pieces = [order[first : first + size] for first in range(0, len(order), size)]
    texts = [""] * len(prompts)
    for rows in track(pieces, "Writing", console=console, disable=not console.is_terminal):
        # Padded on the left, so that every row's next token comes at the same position.
        backwards, lengths = padded([prompts[row][::-1] for row in rows])
        width = int(lengths.max())
        written = network.generate(
            input_ids=backwards[:, :width].flip(1).to(network.device),
            attention_mask=(torch.arange(width) < lengths[:, None]).flip(1).to(network.device),
            num_beams=beams,
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=end,
            pad_token_id=end,
        )
        for row, ids in zip(rows, written[:, width:].tolist(), strict=True):
            texts[row] = tokenizer.decode(ids, skip_special_tokens=True).strip()
    return texts


_TOKENS_AT_ONCE = 1024


class Encoded(NamedTuple):
    """The tokens of some texts, and how many of the texts were cut short."""

    ids: list[list[int]]
    truncated: int


@dataclass(frozen=True)
class TextGenerator:
    module: Any  # a transformers model, perhaps inside peft's
    tokenizer: Any
    settings: CausalModel

    def pairs(self, table: pl.DataFrame) -> list[Pair]:
        """The tokens of each record's prompt and target."""
        prompts, targets = self._encode(table)
        return list(zip(prompts.ids, targets.ids, strict=True))

    def batch(self, table: pl.DataFrame) -> Batch:
        """The records as the loss takes them."""
        return collate(self.pairs(table))

    def truncation(self, table: pl.DataFrame) -> dict[str, int]:
        """How many records there are, and how many of their inputs and targets are cut short."""
        prompts, targets = self._encode(table)
        return {"records": len(table), "inputs": prompts.truncated, "targets": targets.truncated}

    @torch.no_grad()
    def nll(self, pairs: Sequence[Pair]) -> NDArray[np.float64]:
        """Each target's mean negative log-likelihood, in nats for each token."""
        lengths, nll = [len(prompt) + len(target) for prompt, target in pairs], np.empty(len(pairs))
        for rows in by_length(lengths, sized_for(self.module.device, _TOKENS_AT_ONCE)):
            batch = on_device(collate([pairs[row] for row in rows]), self.module.device)
            nll[rows] = target_nll(self.module, batch).cpu().numpy()
        return nll

    def write(self, inputs: Sequence[str], beams: int) -> list[str]:
        """A text for each input."""
        distinct, limit = [*dict.fromkeys(inputs)], self.settings.max_target_tokens
        prompts = encode_prompts(self.tokenizer, distinct, self.settings).ids
        texts = decode(self.module, self.tokenizer, prompts, beams, limit)
        written = dict(zip(distinct, texts, strict=True))
        return [written[given] for given in inputs]

    def _encode(self, table: pl.DataFrame) -> tuple[Encoded, Encoded]:
        prompts = encode_prompts(self.tokenizer, inputs_of(table), self.settings)
        return prompts, encode_targets(self.tokenizer, table["target"].to_list(), self.settings)


def encode_prompts(tokenizer: Any, inputs: Sequence[str], model: CausalModel) -> Encoded:
    """Each input inside the prompt. A long one loses its end, and the prompt's own end stays."""
    before, after = model.prompt.split(INPUT)
    start = [each for each in tokenizer("")["input_ids"][:1] if each == tokenizer.bos_token_id]
    head, ending = _encode(tokenizer, [before, after], special=True)
    if model.pretrained:
        whole = _encode(tokenizer, [before + given + after for given in inputs], special=True)
        # The prompt may have special tokens. An input that spells one out stays plain text.
        specials = [str(each) for each in tokenizer.added_tokens_decoder.values() if each.special]
        spelt_out = re.compile("|".join(map(re.escape, specials)))
        for row, given in enumerate(inputs):
            if spelt_out.search(given):
                whole[row] = head + _encode(tokenizer, [given])[0] + ending
    else:  # no token spans two bytes
        whole = [head + byte_ids(given) + ending for given in inputs]
    whole, limit = [start + ids for ids in whole], model.max_input_tokens
    ending = ending[-limit:]
    cut = [ids if len(ids) <= limit else ids[: limit - len(ending)] + ending for ids in whole]
    # A tokenizer may drop every character of a text, and a first target token needs something.
    filled = [ids or [tokenizer.eos_token_id] for ids in cut]
    return Encoded(filled, sum(len(ids) > limit for ids in whole))


def encode_targets(tokenizer: Any, targets: Sequence[str], model: CausalModel) -> Encoded:
    """Each target with its end-of-text token, which a target that is cut short does not get."""
    space = "" if model.prompt[-1].isspace() else " "
    texts = [space + target for target in targets]
    whole = _encode(tokenizer, texts) if model.pretrained else [*map(byte_ids, texts)]
    limit, end = model.max_target_tokens, tokenizer.eos_token_id
    ids = [[*each, end][:limit] for each in whole]
    return Encoded(ids, sum(len(each) >= limit for each in whole))


def _encode(tokenizer: Any, texts: list[str], special: bool = False) -> list[list[int]]:
    if not (distinct := [*dict.fromkeys(texts)]):
        return []
    encoded = tokenizer(
        distinct,
        add_special_tokens=False,
        split_special_tokens=not special,
        return_attention_mask=False,
    )
    ids = dict(zip(distinct, encoded["input_ids"], strict=True))
    return [ids[text] for text in texts]
