"""Score a release on a labelled file, which needs neither a workspace nor the training data."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dplib.data import Split
from dplib.data.kinds import parse_dataset, reader_of, settings_class
from dplib.data.series.config import SeriesFormat
from dplib.data.series.reader import read_given
from dplib.errors import InputError
from dplib.files import keep_freed_memory
from dplib.params.fields import parse
from dplib.registry import spec_of
from dplib.release.loading import open_workload
from dplib.results.evaluation import Evaluation
from dplib.training.devices import resolve_device
from dplib.workloads.common.applying import warn_of_changes, with_overrides

_OF_LABELS = ("labels", "empty", "other_classes", "encoding")  # keys that predicting may not know
_MOST_RECORDS = 50_000  # since the intervals take 8 kB for each


def score_file(
    release: Path,
    file: str,
    keys: dict[str, Any],
    evaluation: dict[str, Any],
    code: str | None,
    covariates: Sequence[Any] = (),
) -> tuple[str, Evaluation]:
    """The name of a release's workload, and its figures on `file`.

    Args:
        release: Its folder.
        file: A file, a folder or a glob.
        keys: Those of a data set in which `file` differs from the training data.
        evaluation: Those of an experiment's `evaluation` that are not to have their defaults.
        code: For a model of the user's own, the `package.module:factory` that they trust.
        covariates: For series, the files that have the covariates which `file` lacks.
    """
    statement, workload = open_workload(release)
    if workload is None:
        raise InputError(
            f"{release} holds a model from `dplib.fit`, whose inputs dplib does not know; open it "
            "with `dplib.load`, and score it in Python"
        )
    predictor, spec = workload.predictor(release, code), spec_of(workload.config())
    kind = workload.config().get("kind", next(iter(spec.kinds)))
    block: Any = spec.experiment_class(kind).model_fields["evaluation"].annotation
    settings = workload.scoring_defaults(parse(block, evaluation, "--evaluation"), _MOST_RECORDS)
    if isinstance(workload.data, SeriesFormat):
        data = _read_series(workload.data, file, keys, covariates)
    elif covariates:
        raise InputError("--covariates is for a model of series; leave it out")
    else:
        data = _read(kind, workload.data, file, keys)
    keep_freed_memory()
    found = predictor.workload.score(predictor.model, data, settings, resolve_device("auto"))
    if (scored := found.scores.records) and scored < len(data):
        found.scores.warnings.append(
            f"a sample of {scored:,} of the {len(data):,} records was scored; for all of them, "
            f"add --evaluation records={len(data)}"
        )
    return spec.name, replace(found, metrics={"epsilon": statement.epsilon} | found.metrics)


def _read_series(
    format: SeriesFormat, file: str, keys: dict[str, Any], covariates: Sequence[Any]
) -> Split:
    with with_overrides(format, keys) as format:
        data, counts, _ = read_given(file, format, covariates, "--covariates")
    warn_of_changes(counts)
    return data


def _read(kind: str, format: Any, file: str, keys: dict[str, Any]) -> Split:
    known = settings_class(kind).model_fields
    if known["path"].default == "":
        raise InputError(f"{kind} data is simulated, so no file holds any; see the report instead")
    own = {key: keys[key] for key in _OF_LABELS if key in keys and key in known}
    with with_overrides(format, {key: keys[key] for key in keys.keys() - own.keys()}) as format:
        given = dict(format) | own | {"kind": kind, "path": file, "public": True}
        if "labels" in known and "labels" not in own:  # only that table has the units of images
            given["unit"] = None
        dataset = parse_dataset(given, "the options")
        try:
            data, counts = reader_of(dataset).read_whole(dataset)
        except InputError as error:
            if "empty" in error.remedies:
                raise InputError(f"{error} Here, that is --set empty=skip") from None
            raise
    warn_of_changes(counts)
    if left_out := sum(counts.get(key, 0) for key in ("unlabelled_records", "empty_records")):
        print(f"warning: {left_out:,} incomplete records were left out", file=sys.stderr)
    if others := counts.get("other_classes"):
        print(f"warning: {others:,} records of other classes were left out", file=sys.stderr)
    return data
