"""The one way to apply a release: to a file or a frame, for a command, a stage or a program."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import polars as pl

from dplib.data.io.export import is_parquet, write_table
from dplib.errors import InputError
from dplib.params.fields import OneOrSeveral, Settings, parse, suggest
from dplib.workloads.common.applying import check_output, spelling_keys, with_overrides

if TYPE_CHECKING:
    from dplib.workloads.base import Workload


class RecordOptions(Settings):
    """The options of a workload that answers each record by itself."""

    keep: Annotated[tuple[str, ...], OneOrSeveral] = ()


class Request(NamedTuple):
    """What a workload is asked to apply its model to, and how."""

    data: Any  # a path; or None, for a workload that reads nothing
    format: Any  # the release's own, with the keys in which `data` differs
    options: Any  # an instance of the workload's `OPTIONS`
    is_command: bool = False
    for_csv: bool = False  # whose times are text, so that each unit may keep its own zone

    def option(self, name: str) -> str:
        """An option as the caller spells it, for an error."""
        return f"--{name}" if self.is_command else f"`{name}`"


@dataclass(frozen=True)
class Predictor:
    """A release whose hashes have been checked. Its model is read once, when first needed."""

    folder: Path
    workload: "Workload[Any]"
    given: Any = None  # the model, where the caller has built it

    @cached_property
    def model(self) -> Any:
        return self.workload.from_release(self.folder) if self.given is None else self.given

    def predict(self, data: Any = None, **options: Any) -> Any:
        """What the release's command writes for a file. `Release.predict` has the details."""
        return self._apply(fspath(data) if isinstance(data, PathLike) else data, options)

    def write(
        self, file: str | None, output: Path, keys: dict[str, Any] | None = None, /, **options: Any
    ) -> pl.DataFrame:
        """Apply the release to `file`, as its command does, and return the rows of `output`.

        Args:
            file: A file, a folder or a glob. A generator of households needs none.
            output: A .csv or .parquet file, which appears whole or not at all.
            keys: The keys of `--set`, in which `file` differs from the training data.
            options: The command's options. Each has a default, and None stands for it.
        """
        check_output(self.folder, file, output)
        table = self._apply(file, options, keys, is_command=True, for_csv=not is_parquet(output))
        write_table(table, output)
        return table

    def _apply(
        self,
        data: Any,
        options: dict[str, Any],
        keys: dict[str, Any] | None = None,
        is_command: bool = False,
        for_csv: bool = False,
    ) -> pl.DataFrame:
        workload = self.workload
        own, spelling = [*workload.OPTIONS.model_fields], spelling_keys(workload.data)
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - {*own, *spelling}:
            raise InputError(
                f"this release has no option {name!r}; {suggest(name, [*own, *spelling])}"
            )
        keys = {name: given.pop(name) for name in spelling if name in given} | (keys or {})
        parsed = parse(workload.OPTIONS, given, "the options")
        with with_overrides(workload.data, keys, is_command) as format:
            return workload.apply(self.model, Request(data, format, parsed, is_command, for_csv))
