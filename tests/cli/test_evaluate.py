"""`dplib evaluate`, on the stored releases of the first dplib, with no workspace around them."""

import json
import tarfile

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import metrics as sklearn

from dplib.registry import find_workload
from dplib.release.folder import read_settings, read_statement
from tests.manual import ROOT
from tests.support.workloads import MARKER_ID, MARKER_VALUE, write_csv

FEW = ["--evaluation", "sampled_readings=100", "--evaluation", "sampling_steps=2"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ROOT / "tests/workspace/stored/format-1.tar.xz") as archive:
        wanted = ("release", "data/", "own_forecaster.py")
        members = [each for each in archive if each.name.removeprefix("./").startswith(wanted)]
        archive.extractall(folder, members, filter="data")
    return folder


@pytest.fixture
def evaluate(stored, dplib):
    def figures(name, file, *options):
        said = dplib("evaluate", f"release/{name}", file, "--json", *options, cwd=stored)
        assert "not for publication" in said
        found, _ = json.JSONDecoder().raw_decode(said)
        assert found["epsilon"] == read_statement(stored / "release" / name).epsilon
        return found

    return figures


@pytest.mark.parametrize(
    ("name", "file", "table", "column"),
    [
        ("table", "visits.csv", "visits.csv", "label"),
        ("classification", "urgency.csv", "urgency.csv", "urgency"),
        ("images", "pictures", "pictures.csv", "label"),
    ],
)
def test_a_classifiers_figures_are_those_of_its_predictions(
    stored, evaluate, dplib, tmp_path, name, file, table, column
):
    dplib("predict", f"release/{name}", f"data/{file}", "-o", tmp_path / "said.csv", cwd=stored)
    said, truth = pl.read_csv(tmp_path / "said.csv"), pl.read_csv(stored / "data" / table)
    options = []
    if name == "images":
        options = ["--labels", f"data/{table}"]
        names = said.select(file=pl.col("name").str.split("/").list.last())
        truth = names.join(truth, "file", maintain_order="left")
    found, labels = evaluate(name, f"data/{file}", *options), truth[column]
    assert found["accuracy"] == pytest.approx(sklearn.accuracy_score(labels, said["label"]))
    assert found["nll"] == pytest.approx(sklearn.log_loss(labels == "high", said["p_high"]), 1e-4)
    assert found["majority_accuracy"] == labels.unique_counts().max() / len(labels)
    auroc = sklearn.roc_auc_score(labels == "high", said["p_high"])
    assert found["auroc"] == pytest.approx(auroc, abs=0.01) == found["auroc/high"]
    kinds = {key.partition("/")[0] for key in found}
    assert kinds <= {"epsilon", *find_workload("classification").load_metrics()}


@pytest.mark.parametrize(
    ("name", "options"), [("diffusion", []), ("own-model", ["--workload", "own_forecaster:build"])]
)
def test_a_forecasters_error_is_that_of_its_forecast(
    stored, evaluate, dplib, tmp_path, name, options
):
    """Eight days make one window for each home."""
    rows = pl.read_csv(stored / "data/meters.csv").filter(pl.col("time") < "2024-01-09")
    rows.write_csv(tmp_path / "all.csv")
    rows.filter(pl.col("time") < "2024-01-08").write_csv(tmp_path / "past.csv")
    files = [f"release/{name}", tmp_path / "past.csv", "-o", tmp_path / "said.csv"]
    dplib("forecast", *files, "--samples", "19", *options, cwd=stored)
    said = pl.read_csv(tmp_path / "said.csv").sort("unit", "time")["mean"].to_numpy()
    days = rows.sort("meter", "time")["kwh"].to_numpy().reshape(-1, 8, 24)
    rmse = sklearn.root_mean_squared_error(days[:, 7].flatten(), said)
    naive = sklearn.root_mean_squared_error(days[:, 7].flatten(), days[:, 6].flatten())
    found = evaluate(name, tmp_path / "all.csv", *FEW, *options)
    assert found["rmse"] == pytest.approx(rmse, rel=1e-3)
    assert found["rmse_vs_seasonal_naive"] == pytest.approx(rmse / naive, rel=1e-3)
    assert "rmse_vs_ridge" not in found
    short = dplib("evaluate", *files[:2], *options, cwd=stored, fails=True)
    assert "no series is long enough" in short


def test_a_writers_nll_is_that_of_transformers(stored, evaluate, tmp_path):
    import transformers

    folder, file = stored / "release/generation", tmp_path / "notes.csv"
    write_csv(file, [["someone", "oven; low", "it was low."]], "author,facts,note")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = read_settings(folder)["model"]["prompt"].replace("{input}", "oven; low")
    given, target = (tokenizer.encode(text) for text in (prompt, "it was low."))
    target.append(tokenizer.eos_token_id)
    labels = torch.tensor([[-100] * len(given) + target])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found = evaluate("generation", file)
    assert found["nll"] == pytest.approx(
        model(torch.tensor([given + target]), labels=labels).loss.item()
    )
    assert found["nll"] != found["untuned_nll"] > 0
    assert {"bleu", "rouge_l"} < found.keys()


def test_synthetic_homes_are_further_from_homes_that_use_more(stored, evaluate, dplib, tmp_path):
    made = tmp_path / "made.csv"
    dplib("synthesize", "release/synthesis", "--units", 6, "--weeks", 1, "-o", made, cwd=stored)
    homes = pl.read_csv(made).select("time", meter="unit", kwh=10 * pl.col("value"))
    homes.write_csv(tmp_path / "more.csv")
    few = ["--evaluation", "households=10", "--evaluation", "weeks=2"]
    found = evaluate("synthesis", tmp_path / "more.csv", *few)
    assert found["total_error"] == pytest.approx(0.9, abs=0.1)
    homes.head(3 * 168).write_csv(tmp_path / "few.csv")
    said = dplib("evaluate", "release/synthesis", tmp_path / "few.csv", cwd=stored, fails=True)
    assert "fewer than 4 units" in said


def test_a_file_is_read_as_for_predict_and_needs_no_ids(stored, evaluate, dplib, tmp_path):
    rows, other = pl.read_csv(stored / "data/visits.csv"), tmp_path / "other.csv"
    commas = rows.drop("patient").with_columns(
        pl.col("dose").cast(pl.String).str.replace(r"\.", ",")
    )
    commas.write_csv(other, separator=";")
    expected = evaluate("table", "data/visits.csv")
    assert evaluate("table", other, "--decimal", "comma")["nll"] == pytest.approx(expected["nll"])
    printed = dplib("evaluate", "release/table", "data/visits.csv", cwd=stored)
    assert f"accuracy: {expected['accuracy']:.10g}" in printed
    assert "Majority class" in printed
    sampled = ["--evaluation", "records=5"]
    assert "5 of the" in dplib("evaluate", "release/table", "data/visits.csv", *sampled, cwd=stored)
    assert sorted(each.name for each in stored.glob("[!_]*")) == [
        *("data", "own_forecaster.py", "release")
    ]


def test_each_refusal_names_its_remedy_and_no_record(stored, evaluate, dplib, tmp_path):
    def refusal(name, file, *options):
        said = dplib("evaluate", f"release/{name}", file, *options, cwd=stored, fails=True)
        assert MARKER_ID not in said
        assert MARKER_VALUE not in said
        return said

    file, labels = tmp_path / "visits.csv", ["low", "", "high"]
    write_csv(file, [[MARKER_ID, MARKER_VALUE, "a", x] for x in labels], "patient,dose,ward,label")
    assert "--set empty=skip" in refusal("table", file)
    assert np.isfinite(evaluate("table", file, "--set", "empty=skip")["nll"])
    write_csv(file, [[MARKER_ID, MARKER_VALUE, "a"]], "patient,dose,ward")
    assert "'label'" in refusal("table", file)
    assert "--workload own_forecaster:build" in refusal("own-model", "data/meters.csv")
    assert "'classes'" in refusal("table", file, "--set", "classes=[a, b]")
    assert "records" in refusal("table", file, "--evaluation", "recods=5")
    assert "nowhere.csv" in refusal("table", "nowhere.csv")
