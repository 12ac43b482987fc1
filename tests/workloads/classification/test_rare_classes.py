"""Paid class counts, the labels that follow from them, and what the report says of a rare class."""

import shutil
from contextlib import chdir

import numpy as np
import polars as pl
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent
from dp_accounting.pld import PLDAccountant
from sklearn import metrics as sklearn

import dplib as api
from dplib.data.kinds import parse_dataset
from dplib.errors import InputError
from dplib.params.experiments import failures
from dplib.pyfunc import PyfuncModel
from dplib.report.blocks import Plot
from dplib.report.findings import LEFT_BEHIND, WEAK, findings_of
from dplib.stages.plan import planned
from dplib.stages.results import experiment_results
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.classification.labelling import Adjustment, ClassCounts
from dplib.workloads.classification.workload import COUNTS, class_shares
from tests.support import stages
from tests.support.arrays import settings_of, side
from tests.support.workloads import Case, write_csv

DATASET = {
    "kind": "table",
    "path": "data/records.csv",
    "unit": "patient",
    "numbers": {"lactate": [-4, 4]},
    "categories": {"ward": ["a", "b"]},
    "group": "ward",
    "label": "outcome",
    "classes": ["lived", "Died"],
    "population": 6000,
    "budget": {"epsilon": 100, "delta": 1e-4},
}
EXPERIMENT = {
    "workload": "classification",
    "privacy": {"epsilon": 3, "delta": 1e-6},
    "training": {"steps": 30, "batch_size": 4800, "clip_norm": 1.5, "learning_rate": 6}
    | {"optimizer": "sgd", "momentum": 0.5, "schedule": "constant", "ema": 0},
    "evaluation": {"attack_records": 0, "robustness": {"records": 100, "steps": 1}},
    "release": {"metrics_epsilon": 20},
    "require": {"accuracy": 0.7},
}


def write_stays(path):
    """About 3% die, and the true risk has an AUROC of about 0.8."""
    random = np.random.default_rng(0)
    lactate = random.normal(size=6000)
    died = random.random(6000) < 1 / (1 + np.exp(4.2 - 1.3 * lactate))
    rows = (
        [f"p{n}", f"{x:.3f}", "ab"[n % 2], DATASET["classes"][int(y)]]
        for n, (x, y) in enumerate(zip(lactate, died, strict=True))
    )
    write_csv(path, rows, "patient,lactate,ward,outcome")


CASE = Case(EXPERIMENT, DATASET, write_stays)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("rare"), CASE)
    stages.run(folder, "train", "diagnose", "evaluate", "release")
    return folder


@pytest.fixture
def stays(trained):
    """The held-out rows, laid out like the file."""
    test = pl.read_parquet(trained / "out/validate/records/test.parquet")
    return test.select(
        patient="unit", lactate="number:lactate", ward="group:ward", died=pl.col("label") == 1
    )


def test_a_unit_moves_the_counts_by_at_most_one_however_many_records_it_has():
    table = side([0] * 500 + [0, 1, 1, 2] + [2], units=[0] * 500 + [1] * 4 + [2])
    assert class_shares(table, 3).tolist() == [[1, 0, 0], [0.25, 0.5, 0.25], [0, 0, 1]]


def test_the_counts_get_the_noise_that_is_stated_and_stay_with_the_weights():
    classes = [f"c{n}" for n in range(100)]
    workload, experiment = settings_of(DATASET | {"classes": classes, "budget": None})
    columns = {"number:lactate": np.zeros(300), "category:ward": np.zeros(300, int)}
    table, model = side(np.arange(300) % 100, **columns), workload.build()
    plan = plan_training(experiment.privacy, experiment.training, 300, None, False, {COUNTS: 0.01})
    Trainer(workload.training_objective(model, table), plan, experiment.runtime).step()
    paid = workload.adjustment(workload.from_weights(workload.weights(model))).counts
    assert paid.noise == plan.entries[-1].noise_multiplier
    assert 0.7 < np.sqrt(np.mean(np.square(np.array(paid.counts) - 3))) / paid.noise < 1.3


def test_the_statement_counts_the_class_counts_in_its_epsilon(trained):
    statement, accountant = stages.read(trained, "release/main/statement.json"), PLDAccountant()
    steps, counts, histograms = (e for e in statement["mechanisms"] if e["kind"] == "gaussian")
    for each in (steps, counts, histograms):
        step = PoissonSampledDpEvent(each["sample_rate"], GaussianDpEvent(each["noise_multiplier"]))
        accountant.compose(SelfComposedDpEvent(step, each["steps"]))
    assert 2.9 < accountant.get_epsilon(1e-6) <= 3
    assert counts["statistic"] == COUNTS
    assert counts["noise_multiplier"] == pytest.approx(10 / 0.648, rel=0.01)  # 1% of mu squared
    paid = stages.read(trained, "release/main/config.json")["paid_counts"]
    assert paid["noise"] == counts["noise_multiplier"]
    assert all(count == round(count, 2) for count in paid["counts"])  # no last bits of the noise
    assert all(each != round(each) for each in paid["counts"])


def test_auto_moves_only_classes_that_are_rare_and_are_told_from_empty_ones():
    def offsets(*counts, strength="auto", bias=0):
        return Adjustment(ClassCounts(counts=counts, noise=10), strength, bias).offsets

    assert not offsets(700, 300).any()
    assert not offsets(5000, 5000, 25, -8).any()
    assert not offsets(-3, 4).any()
    assert offsets(9800, 200) == pytest.approx([0, np.log(2500 / 200)])
    assert offsets(9800, 200, bias=3) == pytest.approx([0, np.log(2500 / 200) + 3])
    assert offsets(1000, 100, -5, strength=2) == pytest.approx(2 * np.log([1, 10, 100]))


def test_the_metrics_and_the_published_accuracy_are_of_the_labels_that_predict_gives(
    trained, stays
):
    metrics = stages.read(trained, "out/evaluate/main/metrics.json")
    release = api.load(trained / "release/main")
    said, plain = release.predict(stays), release.predict(stays, logit_adjustment=0)
    assert said.drop("label").equals(plain.drop("label"))
    assert said["p_Died"].mean() == pytest.approx(stays["died"].mean(), abs=0.015)
    for prefix, labels in (("", said["label"]), ("unadjusted_", plain["label"])):
        given = (stays["died"], labels == "Died")
        assert metrics[f"{prefix}accuracy"] == pytest.approx(sklearn.accuracy_score(*given))
        balanced = sklearn.balanced_accuracy_score(*given)
        assert metrics[f"{prefix}balanced_accuracy"] == pytest.approx(balanced)
    assert metrics["balanced_accuracy"] > metrics["unadjusted_balanced_accuracy"] + 0.05
    assert release.statement.metrics["accuracy"].value == pytest.approx(
        metrics["accuracy"], abs=2e-3
    )
    auroc = sklearn.roc_auc_score(stays["died"], said["p_Died"])
    assert metrics["auroc/Died"] == pytest.approx(auroc, abs=1e-4)


def test_the_report_leads_with_auroc_and_does_not_advise_against_the_model(trained):
    with chdir(trained):
        [result] = experiment_results(planned())
    summary, report = result.report.summary(result), result.report
    assert summary.startswith(f"AUROC {result.metrics['auroc']:.3f}. It beats the majority class")
    assert f"(unadjusted {result.metrics['unadjusted_accuracy']:.1%})" in summary
    assert report.best_yardstick(result).standing == "no clear gap"
    assert {each.kind for each in findings_of(result, None)} <= {LEFT_BEHIND, WEAK}
    [plot] = (block for block in report.section(result) if isinstance(block, Plot))
    assert [panel.get_ylabel() for panel in plot.draw().axes] == [
        "share that has that class",
        "precision",
    ]


def test_a_threshold_labels_by_the_probability_in_each_way_of_predicting(
    trained, stays, tmp_path, dplib
):
    folder, release = trained / "release/main", api.load(trained / "release/main")
    said = release.predict(stays, threshold=0.05)
    assert (said["label"] == "Died").equals(said["p_Died"] >= 0.05)
    assert said["label"].n_unique() == 2
    other = release.predict(stays, threshold=0.99, positive="lived")
    assert (other["label"] == "lived").equals(other["p_lived"] >= 0.99)
    assert PyfuncModel(folder).predict(stays, {"threshold": 0.05, "positive": None}).equals(said)
    stays.write_csv(tmp_path / "new.csv")
    options = ["--threshold", "0.05", "--positive", "Died", "--logit-adjustment", "1"]
    dplib("predict", folder, "new.csv", "-o", "said.csv", *options, cwd=tmp_path)
    assert pl.read_csv(tmp_path / "said.csv")["label"].equals(said["label"])
    for options, error in (
        ({"threshold": 5}, "less than 1"),
        ({"positive": "Died"}, "give one too"),
        ({"threshold": 0.1, "positive": "died"}, "did you mean 'Died'"),
        ({"logit_adjustment": -1}, "from 0 to 5"),
    ):
        with pytest.raises(InputError, match=error):
            release.predict(stays, **options)


def test_another_strength_trains_nothing_and_is_gated_and_published_as_itself(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "copy")
    before, charges = stages.contents(folder / "release"), stages.count_charges(folder)
    plan = (folder / "out/plan/train/main.json").read_bytes()

    def choose(strength):
        stages.prepare(folder, CASE.params(logit_adjustment=strength))
        stages.run(folder, "train", "evaluate", "release")
        assert (folder / "out/plan/train/main.json").read_bytes() == plan
        return stages.read(folder, "out/release/main.json")

    [failure] = choose(3)["gates"]["failed"]  # which flags nearly everyone
    assert failure.startswith("with noise, accuracy is 0.")
    assert stages.contents(folder / "release") == before
    assert [*choose(0)["statement"]["metrics"]] == ["nll"]
    assert "logit_offsets" in (config := stages.read(folder, "release/main/config.json"))
    assert config["logit_offsets"] == [0, 0]
    assert (folder / "release/main/model.safetensors").read_bytes() == before[
        "main/model.safetensors"
    ]
    assert stages.count_charges(folder) == charges + 1  # the held-out units' second draw for gates


def test_simulated_clients_train_without_counts_and_cannot_be_adjusted():
    dataset = DATASET | {"unit": None, "budget": None}
    workload, _ = settings_of(dataset, federated={"clients": 10})
    assert not workload.statistics()
    assert "class_counts" not in workload.config()
    assert not workload.offsets(workload.build()).any()
    with pytest.raises(InputError, match="needs class counts"):
        settings_of(dataset, federated={"clients": 10}, logit_adjustment=2)


def test_a_gate_may_name_the_figure_of_one_class():
    dataset = DATASET | {"budget": None}
    workload, experiment = settings_of(dataset, require={"AUROC/Died": 0.7, "brier": 0.1})
    assert failures(experiment.require, {"auroc/Died": 0.69, "brier": 0.1}) == [
        "auroc/Died is 0.69, and at least 0.7 is required"
    ]
    measured = workload.metric_names(parse_dataset(DATASET, "test"), experiment.evaluation)
    assert experiment.require.keys() <= measured
