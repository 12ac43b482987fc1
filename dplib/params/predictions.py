"""The `predict` key of an experiment: the files to which each run applies its release."""

import glob
import re
from itertools import takewhile
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from dplib.params.datasets import BaseDataset, Location
from dplib.params.fields import Settings, fold

FILE_OPTIONS = ("covariates", "group_path")  # which name further files to read


def _check_output(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}\.(csv|parquet)", name):
        raise ValueError(
            "should be a file's name with no folder, like tomorrow.csv or tomorrow.parquet; "
            "it is written in out/predict/EXPERIMENT/"
        )
    return name


class Prediction(Settings):
    """A file, a folder or a glob, and the options of the command that applies a release to it."""

    path: Location = ""  # by default, that of the data set
    output: Annotated[str, AfterValidator(_check_output)] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def covariates(self) -> list[Any]:
        """The files of covariates among the options, each a path or a block of keys."""
        given = self.options.get("covariates") or []
        return given if isinstance(given, list) else [given]

    @property
    def side_paths(self) -> list[str]:
        """The paths of those files, and of any table of groups."""
        paths = (each.get("path") if isinstance(each, dict) else each for each in self.covariates)
        return [path for path in (*paths, self.options.get("group_path")) if isinstance(path, str)]

    @property
    def paths(self) -> list[str]:
        """Every place that the entry names."""
        return [self.path, *self.side_paths]

    def with_groups_of(self, dataset: BaseDataset) -> Self:
        """With the data set's `group_path`, if this sums by one of the groups in that table."""
        is_listed = fold(str(self.options.get("sum_by"))) in map(fold, dataset.groups)
        if not (dataset.group_path and is_listed):
            return self
        return self.model_copy(
            update={"options": {"group_path": dataset.group_path} | self.options}
        )

    @property
    def output_name(self) -> str:
        """By default the name of the file, or of the last folder before a wildcard, as a CSV."""
        if self.output:
            return self.output
        fixed = [*takewhile(lambda part: not glob.has_magic(part), PurePath(self.path).parts)]
        stem = re.search(r"\w[\w-]{0,99}", re.sub(r"\s", "_", fixed[-1] if fixed else ""))
        return f"{stem[0] if stem else 'predictions'}.csv"


def _as_blocks(given: Any) -> Any:
    if given is None or given is False or (isinstance(given, str) and given.lower() == "none"):
        return []
    entries = given if isinstance(given, list | tuple) else [given]
    blocks: list[Any] = [{} if each is True else each for each in entries]
    return [each if isinstance(each, dict | Prediction) else {"path": each} for each in blocks]


Predictions = Annotated[tuple[Prediction, ...], BeforeValidator(_as_blocks)]


def with_default_path(entries: Predictions, path: str) -> Predictions:
    """Give `path` to the entries that name none. Raises `ValueError` if two share an output."""
    entries = tuple(each.with_defaults(path=path) for each in entries)
    names = [each.output_name.casefold() for each in entries]  # as some file systems compare them
    for each in entries:
        if names.count(each.output_name.casefold()) > 1:
            raise ValueError(
                f"two entries of `predict` would be written to {each.output_name}; give one a "
                f"name of its own, like {{path: {each.path}, output: other.csv}}"
            )
    return entries
