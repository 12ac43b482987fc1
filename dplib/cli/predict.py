"""The command that applies a release to each record of a file."""

from typing import Annotated

import typer

from dplib.workloads.common.applying import (
    Kept,
    Keys,
    Output,
    OwnWorkload,
    Records,
    ReleaseFolder,
    open_for,
    parse_keys,
)

Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="Predict the positive class from this probability up."),
]
Positive = Annotated[
    str | None, typer.Option(metavar="CLASS", help="That class. By default, the second of two.")
]
Adjustment = Annotated[
    str | None,
    typer.Option(metavar="STRENGTH", help="How far labels favour rare classes: 0 to 5, or auto."),
]


def predict(
    release: ReleaseFolder,
    file: Records,
    output: Output,
    keep: Kept = None,
    keys: Keys = None,
    workload: OwnWorkload = None,
    threshold: Threshold = None,
    positive: Positive = None,
    logit_adjustment: Adjustment = None,
) -> None:
    """Write the model's prediction for each record, in order."""
    predictor = open_for(release, "predict", "predict labels", workload)
    labels = {"threshold": threshold, "positive": positive, "logit_adjustment": logit_adjustment}
    table = predictor.write(file, output, parse_keys(keys), keep=keep, **labels)
    print(f"Wrote {len(table):,} labels to {output}")
