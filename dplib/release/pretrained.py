"""The files by which `from_pretrained` opens a transformers or peft model that `fit` trained.

A model with adapters is stored unmerged: its base as a plain model, and the adapter beside it.
transformers then opens both together, and peft puts the adapter on a base of the reader's.
"""

import json
import re
import sys
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from dplib.files import json_bytes
from dplib.release.folder import ADDED_WEIGHTS, GENERATION_CONFIG, WEIGHTS
from dplib.release.hub_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dplib.release.lineage import trained_tensors
from dplib.report.card import Usage
from dplib.training.weights import plain_name, plain_state, to_bytes, uncompiled

# The modules inside which peft keeps a layer that it adapts.
_WRAPPERS = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter)\.")
# Ways to start an adapter that change the base, and would change it again at each opening.
_CHANGING_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
# No model on the hub can have this name, and the error of whoever looks for one quotes it.
_NOT_ON_HUB = "(not on the hub: open this release with an AutoModel class of transformers)"


class Export(NamedTuple):
    """What a release holds besides its statement and card, and what the card says of it."""

    files: dict[str, bytes]
    config: dict[str, Any]
    usage: Usage


def export_pretrained(model: nn.Module, weights: bytes) -> Export | None:
    """The model, whose `weights_bytes` are given, as `from_pretrained` wants it, if it can be."""
    model, transformers = uncompiled(model), sys.modules.get("transformers")
    if not transformers or not isinstance(_base_of(model), transformers.PreTrainedModel):
        return None
    try:
        return _export(model, weights)
    except Exception as error:  # the training is paid for, so it is saved in any case
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"from_pretrained will not open this release ({cause}); open it with dplib.load",
            stacklevel=3,
        )
        return None


def stored_tensors(folder: Path, model: nn.Module) -> dict[str, Tensor]:
    """A release's base and what its adapters add, under the names that `model` has for them."""
    base, added = (safetensors.torch.load_file(folder / name) for name in (WEIGHTS, ADDED_WEIGHTS))
    stored, used = base | added, set()
    tensors = {}
    for name, inner in _names_in_base(uncompiled(model)).items():
        if (key := inner if inner in added else _WRAPPERS.sub("", inner)) in stored:
            tensors[name] = stored[key]
            used.add(key)
    return tensors | {key: stored[key] for key in stored.keys() - used}  # which loading refuses


def merged_layers(model: nn.Module) -> set[nn.Module]:
    """The layers of peft that hold an adapter, and have it merged into their weights as well."""
    return {each for each in model.modules() if vars(each).get("merged_adapters")}


def _export(model: Any, weights: bytes) -> Export:
    if merged_layers(model):
        raise ValueError("an adapter is merged into its base, and would be applied twice")
    network = _base_of(model)
    config = deepcopy(network.config)
    config.dtype, config.architectures = network.dtype, [type(network).__name__]
    with torch.device("meta"):
        rebuilt = type(network)(deepcopy(config))
    names = _names_in_base(model)
    state = {names[name]: tensor for name, tensor in plain_state(model).items()}
    base, added = _split(state, rebuilt)
    has_adapters = bool(getattr(model, "peft_config", None) and added)  # or they were unloaded
    _check_same_form(base, {} if has_adapters else added, network, rebuilt)

    files = {WEIGHTS: weights if model is network or has_adapters else to_bytes(base)}
    openers = [f'{type(network).__name__}.from_pretrained("FOLDER")']
    if has_adapters:
        adapter_files, stands_alone = _adapter_files(model)
        files = {WEIGHTS: to_bytes(base), ADDED_WEIGHTS: to_bytes(added)} | adapter_files
        if _adapter_of(model)[1].is_prompt_learning:  # which transformers alone does not open
            openers = []
        if stands_alone:
            openers.append('PeftModel.from_pretrained(base_model, "FOLDER")')
        elif not openers:
            raise ValueError("both a prompt and its base were trained")
        else:
            warnings.warn(
                "the base model has changed too, so the adapter alone is not the trained model; "
                "open the release with an AutoModel class of transformers, and not with PeftModel",
                stacklevel=4,
            )
    if network.can_generate():
        generation = json.loads(network.generation_config.to_json_string())
        files[GENERATION_CONFIG] = json_bytes(_without_paths(generation))
    lines = [*Usage().lines, *(f"model = {each}    # or without dplib" for each in openers)]
    source = network.name_or_path if _is_on_hub(network.name_or_path) else None
    settings = _without_paths(json.loads(config.to_json_string()))
    settings.pop("format_version", None)  # of the release that the model came from
    return Export(files, settings, Usage(lines, pretrained=source))


def _base_of(model: Any) -> Any:
    peft = sys.modules.get("peft")
    is_wrapper = peft and isinstance(model, peft.PeftModel)
    return uncompiled(model.get_base_model()) if is_wrapper else model


def _names_in_base(model: nn.Module) -> dict[str, str]:
    """For each name in the `state_dict`, its form without the prefix that a PeftModel adds."""
    base = _base_of(model)
    prefix = next(plain_name(name) for name, module in model.named_modules() if module is base)
    return {name: name.removeprefix(f"{prefix}.") for name in plain_state(model)}


def _split(
    state: dict[str, Tensor], rebuilt: nn.Module
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors that a plain model has, under its names, and all the others under their own."""
    wanted, base, added = rebuilt.state_dict(), {}, {}
    for name, tensor in state.items():
        if (plain := _WRAPPERS.sub("", name)) in wanted and plain not in base:
            base[plain] = tensor
        else:
            added[name] = tensor
    return base, added


def _check_same_form(
    base: dict[str, Tensor], unknown: dict[str, Tensor], network: nn.Module, rebuilt: nn.Module
) -> None:
    """Refuse a model that was edited after it was built, since it would open as another one."""
    shapes = {name: tensor.shape for name, tensor in base.items()}
    wrong = [name for name, each in rebuilt.state_dict().items() if shapes.get(name) != each.shape]
    # An adapted layer comes after its wrapper, and so takes its place.
    modules = network.named_modules(remove_duplicate=False)
    kinds = {_WRAPPERS.sub("", f"{plain_name(name)}."): type(module) for name, module in modules}
    for name, module in rebuilt.named_modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and kinds.get(f"{name}.") is not type(module):
            wrong.append(name)
    if wrong := [*wrong, *unknown]:
        raise ValueError(f"{wrong[0]} is not as the model's config would build it")


def _adapter_of(model: Any) -> tuple[str, Any]:
    """The name and the config of the active adapter."""
    active = model.active_adapters
    name, *others = active() if callable(active) else active
    if others:
        raise ValueError("several adapters are active")
    return name, model.peft_config[name]


def _adapter_files(model: Any) -> tuple[dict[str, bytes], bool]:
    """peft's own two files, and whether they give the trained model on the base as it came."""
    from peft import get_peft_model_state_dict

    (name, adapter), network = _adapter_of(model), _base_of(model)
    # The embeddings are in the base already, and to find out more peft would ask the hub.
    state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    prefix = "base_model.model." if network is model else ""
    config = json.loads(json.dumps(adapter.to_dict(), default=sorted))  # sets, in a fixed order
    config["inference_mode"] = True
    config["auto_mapping"] = {
        "base_model_class": type(network).__name__,
        "parent_library": type(network).__module__,
    }

    held = {tensor.data_ptr() for tensor in state.values()}
    trained = trained_tensors(network)  # which may have been frozen since
    stands_alone = all(
        not (weight.requires_grad or weight in trained) or weight.data_ptr() in held
        for key, weight in network.named_parameters()
        if name not in key.split(".")  # peft gives the adapter's own in whatever form it needs
    )
    if str(config.get("init_lora_weights")).startswith(_CHANGING_BASE):
        config["init_lora_weights"], stands_alone = True, False
    config["base_model_name_or_path"] = network.name_or_path if stands_alone else _NOT_ON_HUB
    # peft reads DoRA's magnitudes under either name, and transformers only under the longer.
    suffixes = {key: ".weight" * key.endswith("lora_magnitude_vector") for key in state}
    tensors = {prefix + plain_name(key) + suffixes[key]: x for key, x in state.items()}
    files = {
        ADAPTER_CONFIG: json_bytes(_without_paths(config)),
        ADAPTER_WEIGHTS: to_bytes(tensors),
    }
    return files, stands_alone


def _without_paths(value: Any, key: str = "") -> Any:
    """A config without the paths of this machine, which may name a person or a project."""
    if key == "id2label":  # labels such as "/home/garden" only look like paths
        return value
    if isinstance(value, dict):
        return {name: _without_paths(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, key) for each in value]
    if not isinstance(value, str):
        return value
    if key.endswith("name_or_path"):
        return value if _is_on_hub(value) else _NOT_ON_HUB
    is_path = Path(value).is_absolute() and len(Path(value).parts) > 2
    return _NOT_ON_HUB if is_path and Path(*Path(value).parts[:2]).exists() else value


def _is_on_hub(name: str) -> bool:
    """Whether this machine got a model of that name from the hub. A relative path looks alike."""
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    return cached.is_dir() and not Path(name).exists()
