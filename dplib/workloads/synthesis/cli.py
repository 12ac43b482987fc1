"""The command that draws synthetic households from a release."""

from datetime import date, datetime, time, timedelta
from typing import Annotated

import typer

from dplib.errors import InputError
from dplib.workloads.common.applying import Output, ReleaseFolder, check_output, open_workload

_MOST_ROWS = 50_000_000
_MOST_WEEKS = 530


def synthesize(
    release: ReleaseFolder,
    units: Annotated[int, typer.Option(min=1, help="How many households.")],
    output: Output,
    weeks: Annotated[int, typer.Option(min=1, max=_MOST_WEEKS, help="Of each household.")] = 1,
    start: Annotated[str, typer.Option(help="The first day, which is a Monday.")] = "2024-01-01",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For other households.")] = 0,
) -> None:
    """Draw synthetic households. It reads no real record, and costs no privacy."""
    import polars as pl
    from rich.console import Console
    from rich.progress import track

    from dplib.data.io.export import write_table
    from dplib.files import keep_freed_memory
    from dplib.training.devices import resolve_device
    from dplib.workloads.synthesis.network import CROWD, households

    check_output(release, None, output)
    monday = _monday(start)
    workload = open_workload(release, "synthesis", "make synthetic households")
    steps = weeks * 7 * workload.period
    if (rows := units * steps) > _MOST_ROWS:
        raise InputError(
            f"that is {rows:,} rows, and one file may have {_MOST_ROWS:,}; ask for fewer --units "
            "or --weeks, and make further files with another --seed"
        )
    keep_freed_memory()
    generator = workload.from_release(release).to(resolve_device("auto"))
    crowds, firsts = households(generator, units, weeks, seed), range(1, units + 1, CROWD)
    shown = track(firsts, "Drawing", console=Console(stderr=True), disable=len(firsts) < 2)
    row, data = pl.int_range(pl.len()), workload.data
    pieces = [
        pl.DataFrame({"value": homes.flatten().numpy()}).select(
            unit=f"synthetic-{seed}-" + (first + row // steps).cast(pl.String),
            time=pl.lit(monday) + pl.lit(data.frequency) * (row % steps),
            channel=pl.lit(data.values[0]),
            value="value",
        )
        for first, homes in zip(shown, crowds, strict=True)
    ]
    write_table(pl.concat(pieces), output)
    print(f"Wrote {rows:,} rows for {units:,} synthetic units to {output}")


def _monday(text: str) -> datetime:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise InputError(f"--start is {text!r}; write it like 2024-01-01") from None
    if day.weekday():
        monday = day - timedelta(days=day.weekday())
        raise InputError(f"--start is a {day:%A}, and weeks begin on a Monday; try {monday}")
    return datetime.combine(day, time())
