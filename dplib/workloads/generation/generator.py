"""A causal language model with its tokenizer: it scores targets, and writes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from dplib.privacy.clipping import Batch
from dplib.workloads.common.text.tokens import (
    Encoded,
    by_length,
    encode_prompts,
    encode_targets,
    inputs_of,
    on_device,
)
from dplib.workloads.generation.config import CausalModel
from dplib.workloads.generation.decoding import decode
from dplib.workloads.generation.loss import Pair, collate, target_nll

if TYPE_CHECKING:
    import polars as pl

_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class TextGenerator:
    module: Any  # a transformers model, perhaps inside peft's
    tokenizer: Any
    settings: CausalModel

    def pairs(self, table: "pl.DataFrame") -> list[Pair]:
        """The tokens of each record's prompt and target."""
        prompts, targets = self._encode(table)
        return list(zip(prompts.ids, targets.ids, strict=True))

    def batch(self, table: "pl.DataFrame") -> Batch:
        """The records as the loss takes them."""
        return collate(self.pairs(table))

    def truncation(self, table: "pl.DataFrame") -> dict[str, int]:
        """How many records there are, and how many of their inputs and targets are cut short."""
        prompts, targets = self._encode(table)
        return {"records": len(table), "inputs": prompts.truncated, "targets": targets.truncated}

    @torch.no_grad()
    def nll(self, pairs: Sequence[Pair]) -> NDArray[np.float64]:
        """Each target's mean negative log-likelihood, in nats for each token."""
        lengths, nll = [len(prompt) + len(target) for prompt, target in pairs], np.empty(len(pairs))
        for rows in by_length(lengths, _TOKENS_AT_ONCE):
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

    def _encode(self, table: "pl.DataFrame") -> tuple[Encoded, Encoded]:
        prompts = encode_prompts(self.tokenizer, inputs_of(table), self.settings)
        return prompts, encode_targets(self.tokenizer, table["target"].to_list(), self.settings)
