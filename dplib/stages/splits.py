"""A data set's validated tables, as its workloads take them."""

from pathlib import Path

import polars as pl

from dplib.data.series.store import catalogue
from dplib.params.datasets import BaseDataset
from dplib.workspace.paths import cache_path, out


def open_splits(name: str, dataset: BaseDataset) -> dict[str, pl.DataFrame]:
    """`train`, `test` and any `public` records. Series come as catalogues, with a row a unit."""
    return {
        file.stem: open_split(file, dataset) for file in out("validate", name).glob("*.parquet")
    }


def open_split(file: Path, dataset: BaseDataset, cache: Path | None = None) -> pl.DataFrame:
    """One of them. A store goes into `cache`, or else into the workspace's."""
    if dataset.kind == "series":
        return catalogue(file, cache or cache_path())
    return pl.read_parquet(file)
