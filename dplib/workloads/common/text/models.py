"""Open or build a language model, add low-rank adapters to it, and save its weights."""

import warnings
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.files import read_json, write_json
from dplib.hub import load_network, opening, require_libraries
from dplib.params.fields import suggest
from dplib.training.weights import to_bytes
from dplib.workloads.common.text.config import FreshModel, Lora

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
        initializer_range=size.init_std,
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


# GPT-2's alphabet has the printable bytes first, and then the others.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_IDS = bytes.maketrans(
    bytes(sorted(range(256), key=lambda byte: byte not in _PRINTABLE)), bytes(range(256))
)


def byte_ids(text: str) -> list[int]:
    """What `byte_tokenizer` makes of plain text. That takes as long as a small model's step."""
    return [*text.encode().translate(_BYTE_IDS)]


def add_adapters(network: Any, lora: Lora, task: str) -> Any:
    """The network wrapped by peft, with only its adapters trainable."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type=task,
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,  # type: ignore[arg-type]
        target_modules=_targets(network, lora),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer itself
        adapted = get_peft_model(network, config)
    for name, parameter in adapted.named_parameters():
        if lora.freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return adapted.eval()


def layer_stack(network: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of a transformer's layers, with its name."""
    lists = [(n, each) for n, each in network.named_modules() if isinstance(each, nn.ModuleList)]
    if not lists:
        raise InputError("the model has no list of layers to adapt; set `model.lora: none`")
    return max(lists, key=lambda named: sum(p.numel() for p in named[1].parameters()))


def _targets(network: nn.Module, lora: Lora) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    prefix, layers = layer_stack(network)
    if lora.last_layers and lora.last_layers > len(layers):
        raise InputError(f"the model has {len(layers)} layers; lower `model.lora.last_layers`")
    linear = [
        f"{prefix}.{number}.{name}"
        for number in range(len(layers))[-(lora.last_layers or 0) :]
        for name, module in layers[number].named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    ]
    for wanted in lora.modules or ():
        if not any(name.endswith(f".{wanted}") for name in linear):
            choices = sorted({name.rpartition(".")[2] for name in linear})
            raise InputError(
                f"model.lora.modules: the model has no {wanted!r}; {suggest(wanted, choices)}"
            )
    endings = tuple(f".{wanted}" for wanted in lora.modules or ())
    return [name for name in linear if name.endswith(endings or "")]


_BASE = "base_digest"


def tuned_weights(network: Any, tokenizer: Any, head: nn.Module | None = None) -> bytes:
    """The weights that are trained, with any head's, and a digest of what they were fitted to."""
    return to_bytes(_tuned(network, head) | {_BASE: _base_digest(network, tokenizer)})


@torch.no_grad()
def load_tuned_weights(
    network: Any, tokenizer: Any, weights: bytes, head: nn.Module | None = None
) -> None:
    """The inverse of `tuned_weights`, on a network built as that one was."""
    stored, tuned = safetensors.torch.load(weights), _tuned(network, head)
    same_base = torch.equal(stored.pop(_BASE), _base_digest(network, tokenizer))
    if not same_base or _shapes(stored) != _shapes(tuned):
        raise InputError(
            "the model in `model.pretrained` has changed since this training; put the earlier "
            "one back under that name, or name the new one otherwise and so train again"
        )
    for name, weight in tuned.items():
        weight.copy_(stored[name])


def merged(network: Any) -> Any:
    """The plain transformers model, with any adapters added into its weights."""
    return network.merge_and_unload() if hasattr(network, "peft_config") else network


def hub_files(network: Any, tokenizer: Any) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files that transformers opens with no other model at hand, and its config apart.

    Adapters go in a folder of their own: beside merged weights, they would be added twice.
    """
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if hasattr(network, "peft_config"):
            network.save_pretrained(folder / "adapter", save_embedding_layers=False)
            _sort_target_modules(folder / "adapter/adapter_config.json")
        merged(network).save_pretrained(folder, max_shard_size=2**62)
        tokenizer.save_pretrained(folder)
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return files, read_json(folder / "config.json")


def _sort_target_modules(file: Path) -> None:
    """peft writes them from a set, whose order differs from one process to the next."""
    config = read_json(file)
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    write_json(file, config)


def _tuned(network: Any, head: nn.Module | None = None) -> dict[str, Tensor]:
    # A frozen A is random, and another torch need not draw it alike.
    tuned = {n: p for n, p in network.named_parameters() if p.requires_grad or ".lora_" in n}
    return tuned | (head.state_dict(prefix="head.") if head else {})


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _base_digest(network: Any, tokenizer: Any) -> Tensor:
    digest, tuned = sha256(repr(sorted(tokenizer.get_vocab().items())).encode()), _tuned(network)
    for name, weight in network.named_parameters():
        if name not in tuned:
            digest.update(weight.detach().cpu().contiguous().numpy().data)
    return torch.tensor([*digest.digest()], dtype=torch.uint8)
