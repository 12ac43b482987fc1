"""A data set's validated tables, as its workloads take them."""

import polars as pl

from dplib.files import read_json
from dplib.params.loading import AnyDataset
from dplib.series.store import catalogue
from dplib.workspace.paths import cache_path, out


def open_sides(name: str, dataset: AnyDataset) -> dict[str, pl.DataFrame]:
    """`train`, `test` and any `public` records. Series come as catalogues, with a row a unit."""
    folder = out("validate", name)
    files = {file.stem: file for file in folder.glob("*.parquet")}
    if dataset.kind != "series":
        return {side: pl.read_parquet(file) for side, file in files.items()}
    digests = read_json(folder / "digests.json")
    groups = f"{dataset.groups}:{digests.get('groups')}"  # which the sides' digests leave out
    return {
        side: catalogue(file, f"{digests[side]}:{groups}", cache_path())
        for side, file in files.items()
    }
