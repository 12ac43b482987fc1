"""Open a Hugging Face model by name or folder, or say plainly why it cannot be opened."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from dplib.errors import InputError
from dplib.text.libraries import require_libraries

PRETRAINING = "Whatever the pretrained model had learnt, also from these same texts."


def open_pretrained(name: str, auto_class: str) -> tuple[Any, Any, set[str]]:
    """The network in float32, its tokenizer, and the names of the weights that the files lack.

    Neither code nor pickles that come with a model are ever run.
    """
    require_libraries()
    import transformers

    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else name
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} holds an adapter; merge it into its model, and name that")
    try:
        network, loading = getattr(transformers, auto_class).from_pretrained(
            source,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # no record is involved, so the library's own words may be shown
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model {name!r} cannot be loaded. Name a model of this kind on the Hugging Face "
            "hub, or a folder with its config, safetensors weights and tokenizer. "
            f"{type(error).__name__}: {cause}"
        ) from None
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
    return network.eval(), tokenizer, set(loading["missing_keys"])


def position_limit(network: Any) -> int | None:
    """The most tokens in a row, if the model has a limit."""
    rope = getattr(network.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # one longer row would rescale its whole batch
        return rope["original_max_position_embeddings"]
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa counts from its padding
    return getattr(network.config, "max_position_embeddings", None)


def _fuse_activations(network: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations, which take a fifth of a step on a CPU."""
    from transformers.activations import NewGELUActivation

    for name, module in [*network.named_modules()]:
        if isinstance(module, NewGELUActivation):
            network.set_submodule(name, nn.GELU(approximate="tanh"))
