"""The one way to apply a release: to a file or a frame, for a command, a stage or a program."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import polars as pl

from dplib.data.ids import LEFT_OUT
from dplib.data.io.export import is_parquet, write_table
from dplib.data.io.frames import is_pandas
from dplib.errors import InputError
from dplib.params.fields import OneOrSeveral, Settings, parse, suggest
from dplib.workloads.common.applying import check_output, with_overrides
from dplib.workloads.common.frames import as_covariates, as_table

if TYPE_CHECKING:
    from dplib.workloads.base import Workload

_ROW = "dplib:row"


class RecordOptions(Settings):
    """The options of a workload that answers each record by itself."""

    keep: Annotated[tuple[str, ...], OneOrSeveral] = ()


class Request(NamedTuple):
    """What a workload is asked to apply its model to, and how."""

    data: Any  # a path or a polars frame; or None, for a workload that needs neither
    format: Any  # the release's own, with the keys in which `data` differs
    options: Any  # an instance of the workload's `OPTIONS`
    is_command: bool = False
    for_csv: bool = False  # whose times are text, so that each unit may keep its own zone
    covariates: tuple[Any, ...] = ()  # each a path, a polars frame or a block of keys

    def option(self, name: str) -> str:
        """An option as the caller spells it, for an error."""
        return f"--{name.replace('_', '-')}" if self.is_command else f"`{name}`"


@dataclass(frozen=True)
class Predictor:
    """A release whose hashes have been checked. Its model is read once, when first needed."""

    folder: Path
    workload: "Workload[Any]"
    given: Any = None  # the model, where the caller has built it

    @cached_property
    def model(self) -> Any:
        return self.workload.from_release(self.folder) if self.given is None else self.given

    def predict(self, data: Any = None, /, **options: Any) -> Any:
        """What the release's command writes for `data`. `Release.predict` has the details."""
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
        # A table's reader skips no record. That of series does, and a sum's name is no unit's id.
        is_by_record = issubclass(self.workload.OPTIONS, RecordOptions)
        if (are_erased := LEFT_OUT.get()) and is_by_record and "unit" in table:
            table = table.filter(~are_erased(table["unit"].cast(pl.String)))
        write_table(table, output)
        return table

    def _apply(
        self,
        data: Any,
        options: dict[str, Any],
        keys: dict[str, Any] | None = None,
        is_command: bool = False,
        for_csv: bool = False,
    ) -> Any:
        workload = self.workload
        own, spelling = [*workload.OPTIONS.model_fields], workload.spelling_keys()
        given = {name: value for name, value in options.items() if value is not None}
        is_series = "covariates" in type(workload.data).model_fields and workload.NEEDS_DATA
        covariates = as_covariates(given.pop("covariates", ())) if is_series else ()
        for name in given.keys() - {*own, *spelling}:
            raise InputError(
                f"this release has no option {name!r}; {suggest(name, [*own, *spelling])}"
            )
        keys = {name: given.pop(name) for name in spelling if name in given} | (keys or {})
        parsed = parse(workload.OPTIONS, given, "the options")
        with with_overrides(workload.data, keys, is_command) as format:
            request = Request(data, format, parsed, is_command, for_csv, covariates)
            if isinstance(data, str) or (data is None and not workload.NEEDS_DATA):
                return workload.apply(self.model, request)
            return self._apply_to_frame(request)

    def _apply_to_frame(self, request: Request) -> Any:
        """The answers in the kind of frame that came. In pandas, a record keeps its index."""
        given, options = request.data, request.options
        frame, format = as_table(given, request.format)
        has_index = is_pandas(given) and isinstance(options, RecordOptions)
        if has_index and getattr(format, "where", None):  # which leaves some rows unanswered
            frame = frame.with_row_index(_ROW)
            options = options.model_copy(update={"keep": (*options.keep, _ROW)})
        request = request._replace(data=frame, format=format, options=options)
        answers = self.workload.apply(self.model, request)
        if not has_index:
            return answers.to_pandas() if is_pandas(given) else answers
        rows = answers[_ROW].cast(pl.Int64).to_numpy() if _ROW in answers else slice(None)
        return answers.drop(_ROW, strict=False).to_pandas().set_axis(given.index[rows])
