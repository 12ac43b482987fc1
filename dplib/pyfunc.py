"""A release as MLflow's pyfunc loads it. Registered versions name this module, so it never moves.

MLflow calls `_load_pyfunc`, and nothing here needs MLflow.
"""

import os
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

from dplib.errors import InputError
from dplib.params.predictions import FILE_OPTIONS
from dplib.registry import is_factory
from dplib.release.folder import read_settings
from dplib.release.loading import load
from dplib.workloads.common.applying import parse_keys

_TRUSTED = "DPLIB_WORKLOAD"


class PyfuncModel:
    """Answers one request at a time, since a server's threads share one model and tokenizer."""

    def __init__(self, folder: Path) -> None:
        name, trusted = str(read_settings(folder).get("workload")), os.environ.get(_TRUSTED)
        if is_factory(name) and not trusted:
            raise InputError(
                f"this release needs its maker's code, {name}, and a release never runs code by "
                f"itself; if you trust that code, set {_TRUSTED}={name}"
            )
        self._release, self._lock = load(folder, workload=trusted), Lock()

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """`params` has the command's options, and under `set` a list of its KEY=VALUE."""
        options = dict(params or {})
        keys = parse_keys(options.pop("set", None))
        if (options | keys).keys() & FILE_OPTIONS:  # a client must not have the server open files
            raise InputError(
                "a served model takes its covariates and its groups as columns of the input"
            )
        with self._lock:
            answers = self._release.predict(_as_frame(data), **options | keys)
        if isinstance(answers, pl.DataFrame):
            return answers
        # The server would write NaN, which is not JSON. It writes pandas' NA as null.
        gapped = [name for name in answers.select_dtypes("float32") if answers[name].hasnans]
        return answers.astype(dict.fromkeys(gapped, "Float32"))

    def get_raw_model(self) -> Any:
        """The `dplib.Release`, which has the module and the statement."""
        return self._release


def _as_frame(data: Any) -> Any:
    """Whatever the server made of a request. A text is never taken for a path to read."""
    if data is None or isinstance(data, pd.DataFrame | pl.DataFrame | pl.LazyFrame):
        return data
    if isinstance(data, dict):
        if not data:
            return None
        columns = {name: _cells(cells) for name, cells in data.items()}
        if len({*map(len, columns.values())}) == 1:
            return pd.DataFrame({name: pd.Series(columns[name], dtype=object) for name in columns})
    elif isinstance(data, list) and all(isinstance(record, dict) for record in data):
        records = [{name: _plain(cell) for name, cell in each.items()} for each in data]
        return pd.DataFrame(records, dtype=object)
    raise InputError(
        "the input should be a table with named columns; send it as `dataframe_split`, as "
        "`dataframe_records` or as CSV"
    )


def _cells(column: Any) -> list[Any]:
    column = _plain(column)
    return column if isinstance(column, list) else [column]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(Path(path))
