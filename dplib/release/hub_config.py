"""The trainings of a model, kept in the configs that transformers and peft open it by.

`from_pretrained` hands those configs to the model, which so remembers what it has cost.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from dplib.errors import InputError
from dplib.files import json_bytes
from dplib.params.fields import parse
from dplib.privacy.statement import Statement

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = "dplib_trainings"
_OPEN_FIELD = "auto_mapping"  # peft drops a key that it does not know, but not one inside this


def with_trainings(config: dict[str, Any], statement: Statement) -> dict[str, Any]:
    """A release's config, with the statement's trainings if it is one of transformers."""
    return config | _trainings(statement) if isinstance(config.get("dplib"), dict) else config


def adapters_with_trainings(files: Mapping[str, bytes], statement: Statement) -> dict[str, bytes]:
    """Those of the files that are an adapter's config, with the statement's trainings."""
    configs = {name: json.loads(files[name]) for name in files if name.endswith(ADAPTER_CONFIG)}
    for config in configs.values():
        config[_OPEN_FIELD] = (config.get(_OPEN_FIELD) or {}) | _trainings(statement)
    return {name: json_bytes(config) for name, config in configs.items()}


def trainings_in(modules: Iterable[Mapping[str, Any]]) -> list[Statement]:
    """The trainings that the configs of a model tell of, given each module's attributes."""
    holders: list[Mapping[str, Any]] = []
    for attributes in modules:
        holders.append(getattr(attributes.get("config"), "__dict__", {}))
        adapters = attributes.get("peft_config") or attributes.get("_peft_config")
        for adapter in adapters.values() if isinstance(adapters, dict) else ():
            holders.append(getattr(adapter, _OPEN_FIELD, None) or {})
    # Most modules of a model share one config.
    lists = {id(each): each[_KEY] for each in holders if _KEY in each}.values()
    if not all(isinstance(each, list) for each in lists):
        raise InputError(f"`{_KEY}` in the model's config is damaged; get the release again")
    source = f"`{_KEY}` in the model's config"
    return [parse(Statement, training, source) for each in lists for training in each]


def _trainings(statement: Statement) -> dict[str, Any]:
    trainings = (*statement.unrelated, *statement.links())
    return {_KEY: [each.model_dump(mode="json") for each in trainings]}
