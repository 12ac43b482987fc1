"""Open a Hugging Face language model, or build a small GPT-2 over bytes that needs no download."""

from pathlib import Path
from typing import Any

from torch import nn

from dplib.errors import InputError
from dplib.extras import require_libraries
from dplib.hub import load_network, opening
from dplib.workloads.common.text.config import FreshModel

_REMEDY = (
    "Name a model of this kind on the Hugging Face hub, or a folder with its config, safetensors "
    "weights and tokenizer."
)


def open_pretrained(name: str, auto_class: str) -> tuple[Any, Any, set[str]]:
    """The network in float32, its tokenizer, and the names of the weights that the files lack."""
    transformers = require_libraries()
    if (Path(name).expanduser() / "adapter_config.json").is_file():
        raise InputError(f"{name} holds an adapter; merge it into its model, and name that")
    with opening(name, _REMEDY) as source:
        network, missing = load_network(getattr(transformers, auto_class), source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"the model {name!r} has no tokenizer; save its tokenizer beside it")
    if not tokenizer.is_fast:  # only such a one fits in the tokenizer.json of a release
        raise InputError(
            f"the tokenizer of {name!r} has no tokenizer.json form; name another model"
        )
    if len(tokenizer) > network.get_input_embeddings().num_embeddings:
        raise InputError(
            f"the tokenizer of {name!r} has more tokens than the model has embeddings; save the "
            "model's own tokenizer beside it"
        )
    _fuse_activations(network)
    return network.eval(), tokenizer, missing


def position_limit(network: Any) -> int | None:
    """The most tokens in a row, if the model has a limit."""
    config = network.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Under longrope, one longer row rescales its whole batch. Each kind of layer may have its own.
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    if long := [each for each in ropes if each.get("rope_type") == "longrope"]:
        return min(each["original_max_position_embeddings"] for each in long)
    embeddings = getattr(getattr(network, "base_model", network), "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from its padding
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None  # XLNet says -1


def _fuse_activations(network: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations, which take a fifth of a step on a CPU."""
    from transformers.activations import NewGELUActivation

    for name, module in [*network.named_modules()]:
        if isinstance(module, NewGELUActivation):
            network.set_submodule(name, nn.GELU(approximate="tanh"))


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
