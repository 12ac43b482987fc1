import numpy as np
import polars as pl
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from dplib import InputError, load
from dplib.registry import workload_from
from dplib.workloads.classification.array_evaluation import table_logistic
from tests.support import stages
from tests.support.arrays import hits, released, settings_of, side, train
from tests.support.workloads import WORKLOADS

TABLE = {
    "kind": "table",
    "path": "rows.csv",
    "numbers": {"gain": [0, 100_000], "age": [20, 100]},
    "categories": {"job": ["a", "b", "c"]},
    "label": "rich",
    "classes": ["no", "yes"],
}


def rows(age, gain, job, labels=None):
    columns = {
        "number:age": pl.Series(age, dtype=pl.Float64),
        "number:gain": pl.Series(gain, dtype=pl.Float64),
        "category:job": pl.Series(job, dtype=pl.UInt16),
    }
    return side([0] * len(age) if labels is None else labels, **columns)


def people(count, seed):
    """The label peaks in middle age, and turns on the lowest hundredth of the range of gains."""
    random = np.random.default_rng(seed)
    age, gain = random.uniform(20, 100, count), 10 ** random.uniform(1, 5, count)
    job = random.integers(3, size=count)
    score = 2 * (gain > 600) - abs(age - 60) / 15 + (job == 1)
    return rows(age, gain, job, (score > 0).astype(int))


def test_a_row_is_encoded_by_the_declared_ranges_and_categories():
    workload, _ = settings_of(TABLE, model={"standardize": False})
    inputs = workload.inputs(rows([40, None, 500], [0, 50_000, None], [2, None, 0]))
    assert inputs.tolist() == [
        [0.25, 0, 0, 0, 0, 0, 1, 0],
        [0, 0.5, 1, 0, 0, 0, 0, 1],
        [1, 0, 0, 1, 1, 0, 0, 0],
    ]
    low, high = workload.box()
    assert (low <= high).tolist() == [True] * 2 + [False] * 6
    assert workload.build().encoder(inputs).norm(dim=1).max() <= 1 + 1e-6


def test_a_linear_model_is_a_broken_line_with_a_slope_at_both_ends():
    dataset = TABLE | {"numbers": {"age": [0, 1]}, "categories": {}}
    workload, _ = settings_of(dataset, model={"standardize": False})
    encoder, heights = workload.build().encoder, np.random.default_rng(0).normal(size=(2, 9))
    x, knots = np.linspace(0, 1, 50), np.linspace(0, 1, 9)
    inputs = torch.tensor(np.c_[x, 0 * x], requires_grad=True)
    line = encoder(inputs)[:, :18] @ torch.tensor(heights.ravel()) * np.sqrt(2)
    logarithm = np.log(1 + 999 * x) / np.log(1000)
    expected = np.interp(x, knots, heights[0]) + np.interp(logarithm, knots, heights[1])
    np.testing.assert_allclose(line.detach(), expected, atol=1e-9)
    assert torch.autograd.grad(line.sum(), inputs)[0][:, 0].all()


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_private_model_beats_a_straight_line_without_privacy(name, standardize):
    settings = {"name": name, "standardize": standardize}
    workload, experiment = settings_of(TABLE, model=settings, training={"steps": 60})
    known, asked = people(4000, seed=0), people(1000, seed=1)
    model = train(workload, experiment, known)
    again = workload_from(workload.config()).from_weights(workload.weights(model))
    straight = LogisticRegression().fit(workload.inputs(known), known["label"])
    to_beat = straight.score(workload.inputs(asked), asked["label"])
    assert hits(workload, again, asked).mean() > max(to_beat, 0.88)


def test_the_logistic_baseline_bends_its_lines_and_allows_for_an_absent_class():
    workload, _ = settings_of(TABLE | {"classes": ["no", "yes", "never seen"]})
    known, asked = people(1500, seed=0), people(500, seed=1)
    logits = table_logistic(known, asked, workload.data)
    assert (logits.argmax(1) == asked["label"].to_numpy()).mean() > 0.95
    assert np.exp(logits[:, 2]).mean() < 0.01
    assert np.isfinite(table_logistic(known[:1], asked, workload.data)).all()


def test_published_scores_are_each_units_own():
    workload, _ = settings_of(TABLE | {"unit": "home"}, model={"name": "mlp"})
    table = people(30, seed=0).with_columns(unit=pl.Series([*"bca"] * 10))
    model = workload.build()
    scores = workload.unit_scores(model, table, torch.device("cpu"), 5.0)
    expected = [hits(workload, model, table.filter(unit=name)).mean() for name in "abc"]
    np.testing.assert_allclose(scores["accuracy"].values, expected)


def test_a_release_labels_new_rows_in_order(tmp_path, dplib):
    known = people(200, seed=0).select(
        age="number:age", gain="number:gain", job=pl.lit("b"), rich="label"
    )
    (tmp_path / "data").mkdir()
    known.write_csv(tmp_path / "data" / "rows.csv")
    release = released(tmp_path, TABLE | {"path": "data/rows.csv", "classes": [0, 1]})
    (tmp_path / "new.csv").write_text("job,gain,age\nc,50000,40\n,,60\n")
    dplib("predict", release, "new.csv", "-o", "labels.csv", cwd=tmp_path)
    inputs = torch.tensor([[0.25, 0.5, 0, 0, 0, 0, 1, 0], [0.5, 0, 0, 1, 0, 0, 0, 1]])
    chances = load(release).model(inputs).softmax(1).detach()
    written = pl.read_csv(tmp_path / "labels.csv")
    np.testing.assert_allclose(written.select("p_0", "p_1"), chances, atol=1e-6)

    (tmp_path / "new.csv").write_text("job;gain;age;Case;label\nc;50000;40;007;x\n\n;;999;=1;y\n")
    keep = ["--keep", "case", "--keep", "label"]
    printed = dplib("predict", release, "new.csv", "-o", "labels.csv", *keep, cwd=tmp_path)
    assert "moved to its nearer end: 1" in printed
    written = pl.read_csv(tmp_path / "labels.csv", infer_schema=False)
    assert written.select("case", "given_label").rows() == [("007", "x"), ("'=1", "y")]


def test_a_model_is_not_released_under_other_ranges_than_it_was_trained_on(tmp_path):
    case = WORKLOADS["table"]
    stages.run(stages.lay_out(tmp_path, case), "train")
    params = case.params()
    params["datasets"]["records"]["numbers"] = {"dose": [0, 2]}
    with pytest.raises(InputError, match="was trained on other data"):
        stages.run(stages.prepare(tmp_path, params), "release")
