"""Low-rank adapters, through peft."""

import warnings
from typing import Any

from torch import nn

from dplib.errors import InputError
from dplib.params.fields import suggest
from dplib.workloads.common.text.config import Lora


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
