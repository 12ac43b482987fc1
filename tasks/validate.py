"""Check an ingested table, split it, and take a digest of the values on each side."""

import polars as pl

from dplib.data.schema import validate_series
from dplib.data.splits import digest, split_series
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("validate", name)
    table = pl.read_parquet(out("ingest", name) / "readings.parquet")
    validate_series(table, dataset.format)
    sides = dict(zip(("train", "test"), split_series(table, dataset), strict=True))
    write_json(folder / "digests.json", {side: digest(part) for side, part in sides.items()})
    for side, part in sides.items():
        part.write_parquet(folder / f"{side}.parquet")
