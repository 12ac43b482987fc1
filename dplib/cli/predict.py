"""The command that applies a release to each record of a file."""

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


def predict(
    release: ReleaseFolder,
    file: Records,
    output: Output,
    keep: Kept = None,
    keys: Keys = None,
    workload: OwnWorkload = None,
) -> None:
    """Write the model's prediction for each record, in order."""
    predictor = open_for(release, "predict", "predict labels", workload)
    table = predictor.write(file, output, parse_keys(keys), keep=keep)
    print(f"Wrote {len(table):,} labels to {output}")
