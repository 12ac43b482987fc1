"""For each workload: a command, and the frame and options that should give the same rows."""

import base64
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support.workloads import OWN_MODEL


class Case(NamedTuple):
    release: str
    command: str
    options: dict = {}  # noqa: RUF012

    @property
    def code(self):
        return OWN_MODEL if OWN_MODEL in self.command else None

    def frame(self):
        verb, file, *_ = self.command.split()
        if verb == "synthesize":
            return pd.DataFrame({"units": [2]})
        if Path(file).is_file():
            return pd.read_csv(file)
        files = sorted(Path(file).iterdir())
        images = [base64.b64encode(each.read_bytes()).decode() for each in files]
        return pd.DataFrame({"name": [*map(str, files)], "image": images})

    def written(self, dplib, folder):
        verb, *rest = self.command.split()
        dplib(verb, f"release/{self.release}", *rest, "-o", folder / "out.parquet")
        return pl.read_parquet(folder / "out.parquet")


SHORT = {"horizon": "4h", "samples": 19}
CASES = [
    Case("diffusion", "forecast inputs/meters.csv --horizon 4h --samples 19", SHORT),
    Case("own-model", f"forecast inputs/meters.csv --workload {OWN_MODEL}"),
    Case("synthesis", "synthesize --units 2 --seed 3", {"seed": 3}),
    Case("generation", "generate inputs/notes.csv --beams 2", {"beams": 2}),
    Case("classification", "predict inputs/notes.csv"),
    Case("images", "predict inputs/pictures"),
    Case("table", "predict inputs/visits.csv --keep label", {"keep": ["label"]}),
    Case("regression", "predict inputs/visits.csv"),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.release)


def assert_same(answers, written):
    """To the last bit, and in the same types."""
    table = answers if isinstance(answers, pl.DataFrame) else pl.from_pandas(answers)
    assert_frame_equal(table, written, check_exact=True)
