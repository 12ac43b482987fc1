"""`init` tells amounts from classes, and keeps the tails of a column in its range."""

import numpy as np
import polars as pl
import pytest
import yaml

from dplib import InputError
from dplib.data.proposal.amounts import round_range
from dplib.data.proposal.preview import Column
from dplib.workspace.proposal import add_own_data, propose

ROWS = 600


def export(folder, name, labels):
    sizes = np.random.default_rng(1).uniform(size=len(labels)).round(3)
    pl.DataFrame({"size": sizes, name: labels}).write_csv(path := folder / "export.csv")
    return str(path)


def stays(random):
    return (1 + random.negative_binomial(3, 0.45, ROWS)).clip(max=14)


def digits(random):
    return random.integers(10, size=ROWS)


@pytest.mark.parametrize(
    ("name", "draw", "given", "workload"),
    [
        ("verblijf", stays, {}, "regression"),
        ("num_children", lambda random: random.integers(4, size=ROWS), {}, "regression"),
        ("y", lambda random: random.integers(9, size=ROWS) / 2, {}, "regression"),
        ("y", digits, {}, "classification"),
        ("y", lambda random: digits(random) * random.integers(2, size=ROWS), {}, "classification"),
        ("ward_id", stays, {}, "classification"),
        ("days", lambda random: random.integers(2, size=ROWS), {}, "classification"),
        ("y", digits, {"workload": "Regression"}, "regression"),
        ("days", stays, {"workload": "classification"}, "classification"),
    ],
)
def test_a_label_of_few_numbers_is_an_amount_by_its_name_or_shape(
    tmp_path, name, draw, given, workload
):
    labels = draw(np.random.default_rng(0))
    draft = propose(export(tmp_path, name, labels), {"label": name, "unit": "none"} | given)
    assert draft.experiment["workload"].value == workload
    is_open = workload == "classification" and not given and len({*labels}) > 2
    assert any("--workload regression" in each for each in draft.warnings) == is_open
    if workload == "regression":
        low, high = draft.get("numbers")[name]
        assert ((low <= labels) & (labels <= high)).sum() >= ROWS - 20


@pytest.mark.parametrize(
    ("workload", "said"),
    [("regression", "needs a label of numbers"), ("diffusion", "one of"), ("trees", "no such")],
)
def test_a_workload_that_cannot_train_on_the_file_is_refused(tmp_path, workload, said):
    with pytest.raises(InputError, match=said):
        propose(export(tmp_path, "label", ["a", "b"] * 50), {"workload": workload})


def test_one_unit_cannot_decide_unseen_that_a_label_is_an_amount(tmp_path):
    path = export(tmp_path, "days", [0, 1] * ROWS + [2])
    add_own_data(tmp_path / "study", path=path, given={"label": "days"}, ask=None, confirmed=False)
    dataset = yaml.safe_load((tmp_path / "study/params.yaml").read_text())["datasets"]["records"]
    assert "days" in dataset["numbers"]
    assert "numbers" in dataset["unconfirmed"]


def test_a_range_keeps_a_tail_of_later_rows_and_not_a_code_or_one_units_values():
    rows = [(unit, unit % 4) for unit in range(8000)]
    rows += [(unit, 9) for unit in range(20)] + [(unit, 9999) for unit in range(20, 35)]
    rows += [(40, 11)] * 100
    units, numbers = zip(*rows, strict=True)
    unit = Column("patient", pl.Series(units).cast(pl.String))
    assert round_range(pl.Series(numbers, dtype=pl.Float64), unit) == [0, 9]
