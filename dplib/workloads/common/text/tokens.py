"""Texts as token ids. A record's tokens depend on that record and on public settings alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dplib.privacy.clipping import Batch
from dplib.workloads.generation.config import INPUT, CausalModel

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Encoded:
    """The tokens of some texts, and how many of the texts were cut short."""

    ids: list[list[int]]
    truncated: int


def inputs_of(table: "pl.DataFrame") -> list[str]:
    """Each record's input columns, a line each."""
    return ["\n".join(row) for row in table.select(r"^input_\d+$").iter_rows()]


def encode_prompts(tokenizer: Any, inputs: Sequence[str], model: CausalModel) -> Encoded:
    """Each input inside the prompt. A long one loses its end, and the prompt's own end stays."""
    before, after = model.prompt.split(INPUT)
    start = [each for each in tokenizer("")["input_ids"][:1] if each == tokenizer.bos_token_id]
    head, ending = _encode(tokenizer, [before, after], special=True)
    whole = _encode(tokenizer, [before + given + after for given in inputs], special=True)
    # The prompt may have special tokens. An input that spells one out stays plain text.
    specials = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    spelt_out = re.compile("|".join(map(re.escape, specials)))
    for row, given in enumerate(inputs):
        if spelt_out.search(given):
            whole[row] = head + _encode(tokenizer, [given])[0] + ending
    whole, limit = [start + ids for ids in whole], model.max_input_tokens
    ending = ending[-limit:]
    cut = [ids if len(ids) <= limit else ids[: limit - len(ending)] + ending for ids in whole]
    # A tokenizer may drop every character of a text, and a first target token needs something.
    filled = [ids or [tokenizer.eos_token_id] for ids in cut]
    return Encoded(filled, sum(len(ids) > limit for ids in whole))


def encode_targets(tokenizer: Any, targets: Sequence[str], model: CausalModel) -> Encoded:
    """Each target with its end-of-text token, which a target that is cut short does not get."""
    space = "" if model.prompt[-1].isspace() else " "
    whole = _encode(tokenizer, [space + target for target in targets])
    limit = model.max_target_tokens
    ids = [[*each, tokenizer.eos_token_id][:limit] for each in whole]
    return Encoded(ids, sum(len(each) >= limit for each in whole))


def padded(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The rows padded on the right with zeros, to a width of at least two, and their lengths."""
    tensors = [torch.tensor(ids, dtype=torch.long) for ids in ([0, 0], *rows)]
    lengths = torch.tensor([len(ids) for ids in rows], dtype=torch.long)
    return pad_sequence(tensors, batch_first=True)[1:], lengths


def by_length(lengths: Sequence[int], tokens_at_once: int) -> Iterator[list[int]]:
    """The rows' numbers in small batches of like length, which need little padding."""
    waiting = np.argsort(np.negative(lengths), stable=True)
    while len(waiting):
        taken, waiting = np.split(waiting, [max(tokens_at_once // lengths[waiting[0]], 1)])
        yield taken.tolist()


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {key: values.to(device) for key, values in batch.items()}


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
