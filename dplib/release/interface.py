"""What a release takes and gives, which a model registry wants to know."""

import json
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from dplib.files import json_bytes, read_json, write_json
from dplib.registry import workload_from


class Interface(NamedTuple):
    """The columns and the options of `predict`, as plain values."""

    inputs: list[str]
    outputs: dict[str, str]  # the name of each column's type in polars
    adds_unit: bool  # whether a unit's id in the input is passed on, in a further column
    options: dict[str, Any]  # each one's default


def interface_of(config: Mapping[str, Any], cache: Path) -> Interface:
    """The interface of a release's config. It is kept in `cache`, since a workload loads torch."""
    key = sha256(json_bytes([version("dplib-pipeline"), config])).hexdigest()
    file = cache / "interfaces" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return Interface(**read_json(file))
    workload = workload_from(config)
    inputs, outputs = workload.input_columns(), workload.output_columns()
    interface = Interface(
        inputs,
        {name: kind.base_type().__name__ for name, kind in outputs.items()},
        workload.data.unit in inputs and "unit" not in outputs,
        json.loads(json_bytes(dict(workload.OPTIONS())))
        | ({"set": []} if workload.spelling_keys() else {}),
    )
    with suppress(OSError):
        write_json(file, interface._asdict())
    return interface
