"""A linear head on a frozen encoder, for texts whose label is an amount."""

import json

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
import transformers
import yaml

import dplib as library
from dplib.release.folder import verify
from dplib.workspace.proposal import add_own_data, propose
from tests.pipeline.test_guarantee import record
from tests.support import stages
from tests.support.workloads import RATED


def params_of(encoder, **keys):
    model = {"pretrained": encoder, "max_input_tokens": 32}
    return RATED.params(workload="regression", model=model, evaluation={}, **keys)


def test_a_release_gives_what_transformers_and_its_head_give(saved, tmp_path, dplib):
    params = params_of(saved("bert"), privacy={"epsilon": 3, "delta": 1e-6})
    stages.run(stages.lay_out(tmp_path, RATED, params), "train", "evaluate", "release")
    folder, file = tmp_path / "release/main", tmp_path / "data/records.csv"
    statement, epsilon = verify(folder)
    assert epsilon <= 3
    assert sum(bool(each.statistic) for each in statement.mechanisms) == 4
    assert {"mean", "ridge"} < stages.read(tmp_path, "out/evaluate/main/scores.json")[
        "methods"
    ].keys()

    dplib("predict", folder, file, "-o", tmp_path / "out.csv")
    written, rows = pl.read_csv(tmp_path / "out.csv"), pl.read_csv(file)
    scored = json.loads(dplib("evaluate", folder, file, "--json").partition("}")[0] + "}")
    assert scored["rmse"] == pytest.approx(
        ((written["mean"] - rows["urgency"]) ** 2).mean() ** 0.5, 1e-4
    )

    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        rows["note"][0], return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state.mean(1)
    model, _ = library.load(folder)
    assert (
        model.head.state_dict().keys()
        == safetensors.torch.load_file(folder / "head.safetensors").keys()
    )
    expected = model(states).detach()
    assert torch.allclose(model([rows["note"][0]]), expected, atol=1e-5)
    assert written.row(0)[:3] == pytest.approx(expected[0].tolist(), abs=1e-5)


def test_an_extreme_author_moves_each_sum_within_its_bound(saved, tmp_path):
    params = params_of(saved("bert"), paid_centring=True)
    params["experiments"]["main"]["training"] = {"steps": 3, "batch_size": 32, "clip_norm": 0.5}
    first = record(stages.lay_out(tmp_path / "without", RATED, params))
    second = record(stages.lay_out(tmp_path / "with", RATED, params, extreme=True), frozen=first)
    assert (len(first.sums), len(first.statistics)) == (3, 4)
    for one, other in zip(first.sums, second.sums, strict=True):
        moved = torch.cat([(one[name] - other[name]).flatten() for name in one]).norm()
        assert 0 < moved <= 0.5 * (1 + 1e-4)
    for name, (total, *_) in first.statistics.items():
        assert 0 < (second.statistics[name][0] - total).norm() <= 1 + 1e-5


def export(folder, name, labels):
    reviews = [f"the room was {n} steps from the old harbour wall" for n in range(len(labels))]
    pl.DataFrame({"review": reviews, name: labels}).write_csv(path := folder / "export.csv")
    return str(path)


@pytest.mark.parametrize(
    ("name", "values", "given", "workload"),
    [
        ("score", np.arange(9) / 2, {}, "regression"),
        ("num_nights", [1, 2, 3], {"label": "num_nights"}, "regression"),
        ("rating", [1, 2, 3, 4, 5], {"label": "rating"}, "classification"),
        ("rating", [1, 2, 3, 4, 5], {"label": "rating", "workload": "regression"}, "regression"),
    ],
)
def test_init_tells_an_amount_from_classes(tmp_path, name, values, given, workload):
    draft = propose(export(tmp_path, name, np.resize(values, 120)), given | {"unit": "none"})
    assert draft.experiment["workload"].value == workload
    ends = {name: [min(values), max(values)]} if workload == "regression" else None
    assert (draft.get("kind"), draft.get("numbers")) == ("text", ends)


def test_the_range_is_paid_for_and_shows_no_extreme_label(tmp_path):
    prices = np.append(np.random.default_rng(0).normal(120, 20, 1500).round(2), 73182.64)
    path, given = export(tmp_path, "price", prices), {"label": "price", "unit": "none"}
    add_own_data(tmp_path / "study", path=path, given=given, ask=None, confirmed=False)
    dataset = yaml.safe_load((tmp_path / "study/params.yaml").read_text())["datasets"]["texts"]
    low, high = dataset["numbers"]["price"]
    assert low < 90 < 150 < high < 1000
    assert dataset["paid_schema"]
    assert "unconfirmed" not in dataset
