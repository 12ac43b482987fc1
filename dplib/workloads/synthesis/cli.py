"""The command that draws synthetic households from a release."""

from typing import Annotated

import typer

from dplib.workloads.common.applying import Output, ReleaseFolder, open_for

MOST_WEEKS, FIRST_DAY = 530, "2024-01-01"


def synthesize(
    release: ReleaseFolder,
    units: Annotated[int, typer.Option(min=1, help="How many households.")],
    output: Output,
    weeks: Annotated[int, typer.Option(min=1, max=MOST_WEEKS, help="Of each household.")] = 1,
    start: Annotated[str, typer.Option(help="The first day, which is a Monday.")] = FIRST_DAY,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For other households.")] = 0,
) -> None:
    """Draw synthetic households. It reads no real record, and costs no privacy."""
    from dplib.files import keep_freed_memory

    predictor = open_for(release, "synthesize", "make synthetic households")
    keep_freed_memory()
    table = predictor.write(None, output, units=units, weeks=weeks, start=start, seed=seed)
    print(f"Wrote {len(table):,} rows for {units:,} synthetic units to {output}")
