"""What the commands that apply a release to a file have in common."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from dplib.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from dplib.data.io.frames import Data
    from dplib.data.io.table import ColumnSpec
    from dplib.params.fields import Settings
    from dplib.workloads.common.predictor import Predictor


Format = TypeVar("Format", bound="Settings")
# The inputs in a file, and the columns by which the user knows each record.
Given = tuple["pl.DataFrame", list["pl.Series"]]

ReleaseFolder = Annotated[Path, typer.Argument(metavar="RELEASE", help="A release's folder.")]
Records = Annotated[str, typer.Argument(metavar="FILE", help="With the training data's inputs.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="A .csv or .parquet file to write.")]
Keys = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How FILE differs, like encoding=cp1252."),
]
Kept = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column of FILE, too.")
]
OwnWorkload = Annotated[
    str | None, typer.Option(help="For a model of your own: its package.module:factory.")
]
CovariateFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--covariates", metavar="FILE", help="A file of weather or holidays, if FILE lacks them."
    ),
]
DateOrder = Annotated[str | None, typer.Option(help="day-first or month-first, if FILE needs it.")]
Decimal = Annotated[str | None, typer.Option(help="point or comma, if FILE needs it.")]

# These say how a file is written. The other keys shaped the model.
_SPELLING = {"columns", "cumulative", "date_order", "decimal", "encoding", "interval", "layout"}
_SPELLING |= {"other_columns", "quoted", "time", "time_marks", "timezone", "undeclared", "unit"}
_SPELLING |= {"interpolate", "meter", "missing_ids", "similar_ids", "total_ids", "where"}
_CHANGES = ["negatives", "conflicts", "partial_steps", "clamped_numbers", "undeclared_categories"]
_CHANGES += ["skipped_sheets", "empty_units", "unowned_rows", "other_rows"]
_CHANGES += ["short_meters", "meter_gaps"]
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".json")


def parse_keys(
    settings: list[str] | None, flag: str = "--set", example: str = "decimal=comma"
) -> dict[str, Any]:
    """Each KEY=VALUE, with the value as params.yaml would hold it."""
    from dplib.params.fields import parse_value

    pairs = [setting.partition("=")[::2] for setting in settings or ()]
    if not all(key.isidentifier() and value for key, value in pairs):
        raise InputError(f"{flag} takes a key and a value, like {flag} {example}")
    return {key: parse_value(value) for key, value in pairs}


def parse_covariates(files: list[str] | None) -> list[Any] | None:
    """Each of `--covariates`: a path, or keys in braces as params.yaml would hold them."""
    from dplib.params.fields import parse_value

    return [parse_value(each) if each[:1] == "{" else each for each in files] if files else None


def spelling_keys(format: "Settings") -> list[str]:
    """The keys of a release's format in which a file may differ from the training data."""
    return sorted(_SPELLING & type(format).model_fields.keys())


@contextmanager
def with_overrides(
    format: Format, keys: dict[str, Any], is_command: bool = True
) -> Iterator[Format]:
    """A release's format with these keys. An error that names such a key gets its option."""
    from dplib.params.fields import parse, parse_value, suggest

    def spelt(key: str, way: str) -> str:
        if is_command:
            return "--set " + shlex.quote(f"{key}={way}")
        return f"{key}={parse_value(way)!r}"

    known = spelling_keys(format)
    for key in keys.keys() - known:
        raise InputError(f"--set cannot change {key!r} for this release; {suggest(key, known)}")
    changed = parse(type(format), format.model_dump() | keys, source="the options")
    try:
        yield changed
    except InputError as error:
        remedies = ((key, way) for key in error.remedies for way in error.remedies[key])
        ways = [spelt(key, way) for key, way in remedies if key in known]
        here = f" Here, that is {' or '.join(ways)}" if ways else ""
        raise InputError(f"{error}{here}", error.remedies) from None


def read_table(file: "Data", format: Any, keep: Sequence[str]) -> Given:
    """The rows of a table that a release is applied to."""
    from dplib.data.table.reader import read_inputs, wanted_inputs

    counts: Counter[str] = Counter()
    records = read_inputs(file, format, counts)
    warn_of_changes(counts)
    return records, own_columns(file, wanted_inputs(format, format.label), format, keep)


def read_texts(file: "Data", format: Any, keep: Sequence[str]) -> Given:
    """The texts that a release is applied to."""
    from dplib.data.text.reader import read_inputs, text_columns

    return read_inputs(file, format), own_columns(file, text_columns(format), format, keep)


def own_columns(
    file: "Data", spec: "ColumnSpec", format: Any, keep: Sequence[str]
) -> "list[pl.Series]":
    """The ids of FILE's records as `unit`, if it has them, and each column to `keep`."""
    import polars as pl

    from dplib.data.ids import Roster
    from dplib.data.io.frames import find_tables
    from dplib.data.io.reader import read_records
    from dplib.data.io.table import ColumnSpec, Dialect

    names = {name: name for name in keep} | ({"unit": format.unit} if format.unit else {})
    if not names:
        return []
    spec, parts, roster = replace(spec, whole=True), [], Roster(format)
    dialect = Dialect(format.encoding, format.quoted)
    for records in read_records(find_tables(file), spec, dialect, Counter()):
        ColumnSpec().plus("keep" if isinstance(file, pl.DataFrame) else "--keep", keep).locate(
            [*records.table.names], records.file
        )
        parts.append(pl.DataFrame({new: records.any_column(old) for new, old in names.items()}))
        if format.unit:  # each record is answered by itself, so one without an id does no harm
            records.enroll_ids(parts[-1]["unit"], format.unit, roster, strict=False)
    roster.check()
    return [column for column in pl.concat(parts) if column.name in keep or (column != "").any()]


def beside(answers: "pl.DataFrame", own: "list[pl.Series]") -> "pl.DataFrame":
    """The answers, and then the user's own columns, none of which takes an answer's name."""
    taken = answers.columns
    return answers.hstack([c.alias(f"given_{c.name}") if c.name in taken else c for c in own])


def warn_of_changes(counts: Mapping[str, int]) -> None:
    """Say which rules changed something in FILE."""
    from dplib.data.quality import DESCRIPTIONS

    for rule in filter(counts.get, _CHANGES):
        print(f"warning: {DESCRIPTIONS[rule]}: {counts[rule]:,}", file=sys.stderr)


def check_output(release: Path, file: str | None, output: Path) -> None:
    """Refuse an output that would overwrite an input, or add a file to the release."""
    from dplib.data.io.files import find_files

    if file is not None and output.resolve() in [path.resolve() for path in find_files(file)]:
        raise InputError(f"{output} is an input, and would be overwritten; name another output")
    if output.suffix.lower() in _NOT_WRITTEN:
        raise InputError(
            f"{output} would not be what its ending says; name a .csv or .parquet file"
        )
    if output.is_dir() or release.resolve() in output.resolve().parents:
        raise InputError(f"{output} should be a file, outside the release")


def open_for(release: Path, command: str, purpose: str, code: str | None = None) -> "Predictor":
    """A release, which is refused unless that command applies it. `code` names trusted code."""
    from dplib.release.loading import open_workload

    workload = open_workload(release)[1]
    if not workload or command != workload.COMMAND:
        raise InputError(f"{release} does not {purpose}; its README.md says how to use it")
    return workload.predictor(release, code)


def warn_of_cuts(cut: int, inputs: int, limit: int) -> None:
    """Say how many inputs are too long for the model, if any are."""
    if cut:
        print(
            f"warning: {cut:,} of {inputs:,} inputs are over {limit} tokens, and lose their end",
            file=sys.stderr,
        )
