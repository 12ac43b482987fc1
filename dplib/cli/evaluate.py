"""The command that scores a release on a labelled file."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from dplib.cli.output import AsJson, show
from dplib.workloads.common.applying import (
    CovariateFiles,
    DateOrder,
    Decimal,
    Keys,
    OwnWorkload,
    ReleaseFolder,
    parse_covariates,
    parse_keys,
)

if TYPE_CHECKING:
    from dplib.report.workload import WorkloadReport
    from dplib.results.evaluation import Scores

Labelled = Annotated[
    str, typer.Argument(metavar="FILE", help="Laid out like the training data, labels included.")
]
Labels = Annotated[
    str | None, typer.Option(metavar="TABLE", help="For images: a table of `file` and `label`.")
]
EvaluationKeys = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A key of `evaluation` in params.yaml, like beams=4."),
]

_NOT_FOR_PUBLICATION = (
    "These are exact figures of the file, and are not for publication: no epsilon covers them. "
    "Nothing was spent. Records that the model was trained on may flatter it."
)


def evaluate(
    release: ReleaseFolder,
    file: Labelled,
    as_json: AsJson = False,
    labels: Labels = None,
    covariates: CovariateFiles = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
    evaluation: EvaluationKeys = None,
) -> None:
    """Score a release on a file, beside the baselines that need no training data."""
    from dplib.registry import find_workload
    from dplib.workloads.common.labelled import score_file

    options = {"labels": labels, "date_order": date_order, "decimal": decimal}
    spelling = {key: value for key, value in options.items() if value} | parse_keys(keys)
    settings = parse_keys(evaluation, "--evaluation", "seed=1")
    side_files = parse_covariates(covariates) or ()
    name, found = score_file(release, file, spelling, settings, workload, side_files)
    if as_json:
        show(found.metrics, as_json)
    else:
        show({key: value for key, value in found.metrics.items() if value is not None}, as_json)
        print("", *_comparison(find_workload(name).load_report(), found.scores), "", sep="\n")
    for warning in found.scores.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    sys.stdout.flush()
    print(_NOT_FOR_PUBLICATION, file=sys.stderr)


def _comparison(report: "WorkloadReport[Scores]", scores: "Scores") -> list[str]:
    """A line for each method, with its main metrics and their 95% intervals."""
    labels = {"model": "This model", **report.BASELINES, **report.FREE_BASELINES}
    main = report.METRICS.led_by(scores.headline).main
    metrics = [m for m in main if all(m.key in x for x in scores.methods.values())]
    rows = [["", *(metric.label for metric in metrics)]]
    for method, figures in scores.methods.items():
        rows.append([labels[method], *(m.format_estimate(figures[m.key]) for m in metrics)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
