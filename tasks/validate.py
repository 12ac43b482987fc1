"""Check an ingested table, split it, and take a digest of the values on each side."""

import polars as pl

from dplib.data.kinds import reader_of
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("validate", name)
    reader = reader_of(dataset)
    sides = reader.split(dataset, pl.read_parquet(out("ingest", name) / "records.parquet"))
    write_json(folder / "digests.json", {side: reader.digest(part) for side, part in sides.items()})
    for side, part in sides.items():
        part.write_parquet(folder / f"{side}.parquet")
