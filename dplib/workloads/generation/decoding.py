"""Greedy and beam decoding, in batches of prompts of similar length."""

from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from dplib.workloads.common.text.tokens import padded

_SEQUENCES_AT_ONCE = 64  # prompts times beams


@torch.no_grad()
def decode(
    network: Any, tokenizer: Any, prompts: Sequence[list[int]], beams: int, max_tokens: int
) -> list[str]:
    """The text that follows each prompt, in the order given."""
    end, console = tokenizer.eos_token_id, Console(stderr=True)
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    size = max(_SEQUENCES_AT_ONCE // beams, 1)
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
