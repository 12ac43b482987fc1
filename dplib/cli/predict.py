"""The command that applies a release to each record of a file."""

from dplib.errors import InputError
from dplib.registry import WORKLOADS, workload_from
from dplib.workloads.common.applying import (
    Kept,
    Keys,
    Output,
    Records,
    ReleaseFolder,
    check_output,
    parse_keys,
)


def predict(
    release: ReleaseFolder, file: Records, output: Output, keep: Kept = None, keys: Keys = None
) -> None:
    """Write the model's prediction for each record, in order."""
    from dplib.data.io.export import write_table
    from dplib.release.loading import open_release
    from dplib.workloads.base import Predicts

    check_output(release, file, output)
    _, settings = open_release(release)
    workload = workload_from(settings) if settings.get("workload") in WORKLOADS else None
    if not isinstance(workload, Predicts):
        raise InputError(f"{release} does not predict labels; its README.md says how to use it")
    table = workload.predict(release, file, parse_keys(keys), keep or [])
    write_table(table, output)
    print(f"Wrote {len(table):,} labels to {output}")
