"""A small GPT-2 that starts from random weights and reads bytes, so it needs no download."""

from typing import Any

from dplib.extras import require_libraries
from dplib.workloads.common.text.config import FreshModel

_END = "<|endoftext|>"


def fresh_causal_model(size: FreshModel, positions: int) -> tuple[Any, Any]:
    """The network and its tokenizer, whose vocabulary owes nothing to the data."""
    require_libraries()
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = byte_tokenizer()
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=positions,
        n_embd=size.width,
        n_layer=size.depth,
        n_head=size.heads,
        activation_function="gelu",
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return GPT2LMHeadModel(config).eval(), tokenizer


def byte_tokenizer() -> Any:
    """One token for each byte of UTF-8, and one for the end of a text."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    tokens = [*sorted(ByteLevel.alphabet()), _END]
    return GPT2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
