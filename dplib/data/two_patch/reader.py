"""Simulate the two-patch data of Xu and Chen (arXiv 2603.04881) from a data set's settings."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dplib.data.base import Ingested, Reader
from dplib.data.groups import group_column
from dplib.data.records import RECORD_PREFIX, summarize_records, write_splits
from dplib.data.two_patch.config import TwoPatchDataset
from dplib.errors import InputError

_SPLITS = ("train", "test", "public")


class TwoPatchReader(Reader[TwoPatchDataset]):
    """Gives `pixels`, the first patch and then the second, `label` and `group:feature`."""

    def ingest(self, dataset: TwoPatchDataset, file: Path) -> Ingested:
        table = pl.concat(_simulate(dataset, name) for name in ("train", "test"))
        table.write_parquet(file)
        # The records are nobody's, so no hash ties them to another data set.
        return Ingested(summarize_records(table), [], set())

    def inspect(self, dataset: TwoPatchDataset, path: str | None) -> dict[str, Any]:
        if path:
            raise InputError("two_patch data is simulated, and reads no file; remove --path")
        return summarize_records(pl.concat(_simulate(dataset, name) for name in ("train", "test")))

    def split(self, dataset: TwoPatchDataset, file: Path, folder: Path) -> dict[str, str]:
        """As for any kind, `rotation` and `public_records` take effect here and not in ingest."""
        table = pl.read_parquet(file)
        splits = {name: _rotate(table.filter(side=name), dataset) for name in ("train", "test")}
        if dataset.public_records:
            splits["public"] = _simulate(dataset, "public")
        return write_splits({name: splits[name].drop("side") for name in splits}, dataset, folder)

    def all_hashes(self, dataset: TwoPatchDataset, rows: pl.DataFrame) -> set[str]:
        return set()


READER = TwoPatchReader()


def _simulate(dataset: TwoPatchDataset, name: str) -> pl.DataFrame:
    """The draws do not depend on the norms or the noise, so a study's arms are paired."""
    rng = np.random.default_rng([dataset.seed, _SPLITS.index(name)])
    axes = _draw_axes(dataset, name, rng)  # (N,); twice the class, plus 1 for a minority
    rows = np.arange(len(axes))
    patches = np.zeros((len(axes), 2, dataset.width), np.float32)
    with_feature = rng.integers(2, size=len(axes))
    patches[rows, with_feature, axes] = np.array(dataset.norms)[axes]
    noise = dataset.noise * rng.standard_normal((len(axes), dataset.width - 4))
    patches[rows, 1 - with_feature, 4:] = noise
    return pl.DataFrame(
        {
            "side": name,
            "unit": [f"{RECORD_PREFIX}{name}-{row:09}" for row in rows],
            "pixels": patches.reshape(len(axes), -1),
            "label": axes // 2,
            group_column("feature"): pl.Series(dataset.feature_names).gather(axes),
        }
    )


def _draw_axes(dataset: TwoPatchDataset, name: str, rng: np.random.Generator) -> np.ndarray:
    if name == "test":  # as many of each group, so that the rarest is measured as well
        axes = [dataset.feature_names.index(name) for name in dataset.feature_norms]
        return np.tile(axes, dataset.test_records)
    size = dataset.records if name == "train" else dataset.public_records
    is_second = rng.random(size) >= dataset.class_share
    is_minority = rng.random(size) >= dataset.majority_share
    return np.asarray(2 * is_second + is_minority)


def _rotate(split: pl.DataFrame, dataset: TwoPatchDataset) -> pl.DataFrame:
    """Turn each feature of the first class towards the second class's feature of the same rank."""
    cos, sin = (of(math.radians(dataset.rotation)) for of in (math.cos, math.sin))
    patches = split["pixels"].to_numpy().reshape(split.height, 2, -1).copy()
    first, second = patches[..., :2], patches[..., 2:4]
    patches[..., :4] = np.concatenate([cos * first - sin * second, sin * first + cos * second], -1)
    return split.with_columns(pixels=pl.Series(patches.reshape(split.height, -1)))
