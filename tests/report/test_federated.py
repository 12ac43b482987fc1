import base64
import re
from contextlib import chdir
from pathlib import Path

import pytest

from dplib.privacy.mechanism import SampledGaussian
from dplib.privacy.statement import Statement
from dplib.report import descriptions
from dplib.report.card import explain
from dplib.report.page import render
from dplib.report.sections.gradients import histogram_figure, history_figure
from dplib.results.diagnostics import ThresholdHistory
from dplib.results.run import Mechanism, Method, Terms
from dplib.stages.planning import in_one_entry
from dplib.stages.results import Finished
from tasks import summary, track
from tasks.tracker import open_tracker
from tests.report.arms import changed, with_diagnostics


def mechanism(**settings):
    fixed = {"sample_rate": 1, "expected_batch_size": 9, "steps": 16, "noise_multiplier": 8}
    return SampledGaussian(**fixed, clip_norm=None, **settings)


def explained(entries=None, **facts):
    # Only the words are under test, so no accountant need run.
    claim = {"epsilon": 1, "delta": 1e-5, "accountant": "rdp", "unit": "meter"}
    return explain(Statement(mechanisms=entries or mechanism().entries, **claim, **facts))


def record(**changes):
    fields = {
        "rule": "dp_lac",
        "clip_norm": [1.0, 0.5, 0.4],
        "public_loss": [0.7, None, 0.3],
        "noised_loss": [None] * 3,
        "clipped_share": [0.25, 0.75],
        "floor": 0.01,
        "bins": [0.5, 1.0, 2.0],
        "histograms": {"threshold": [-1.0, 3.0, 9.0]},
        "vote_noise_std": 1.5,
    }
    return ThresholdHistory(**fields | changes)


def lines(panel):
    return {line.get_label(): line.get_xydata().tolist() for line in panel.lines}


def test_the_stages_of_the_dynamic_rule_are_one_paragraph(federated):
    entries = mechanism(noise_decay=0.5).entries
    ran = explained(entries, threshold_rule="dynamic")["What ran"]
    [training] = [each for each in ran if "Training took" in each]
    last = entries[-1].noise_multiplier
    assert re.search(rf"16 steps.*step's threshold.* 8 times.*{last:g} times in 8 stages", training)
    run = changed(
        federated[1].run,
        mechanism=Mechanism(**in_one_entry(entries)),
        method=Method(threshold_rule="dynamic"),
        federated=None,
    )
    line = descriptions.describe_training(run)
    assert f"8, falling to {last:.3g}, over 16 steps, threshold rule Dynamic" in line


@pytest.mark.parametrize(
    ("rule", "histograms", "said"),
    [
        ("fixed", 1, "to find the starting threshold. That is among the accounted rounds"),
        ("dp_lac", 0, "loss on public records"),
        ("dp_clac", 1, "to find the starting loss."),
        ("dp_clac", 2, "threshold and the starting loss.*losses.*inside the same accounted rounds"),
        ("quantile", 0, "counts of the clients.*inside the same accounted rounds"),
        ("automatic", 0, "short updates are lengthened"),
    ],
)
def test_the_statement_says_what_each_rule_read(rule, histograms, said):
    statement = explained(threshold_rule=rule, histogram_steps=histograms, federation={})
    ran = " ".join(statement["What ran"])
    assert re.search(said, ran)
    assert re.search("16 rounds.*whole update.*server is trusted", ran)
    assert ("histogram" in ran) == bool(histograms)
    assert not re.search("gradient|step", ran)


def test_only_simulated_clients_are_called_so():
    who = "Who is protected"
    assert "1,000 made-up clients" in explained(federation={"simulated_clients": 1000})[who][0]
    assert "one 'meter'" in explained(federation={})[who][0]
    assert "client" not in str(explained())


def test_the_course_skips_what_was_not_measured_and_has_the_floor_only_where_it_is_near():
    threshold, loss, clipped = history_figure([record()], Terms()).axes
    assert (threshold.get_yscale(), clipped.get_xlabel()) == ("log", "step")
    assert lines(threshold) == {"first repeat": [[0, 1], [1, 0.5], [2, 0.4]]}
    assert lines(loss) == {"first repeat": [[0, 0.7], [2, 0.3]]}
    assert lines(clipped) == {"first repeat": [[1, 0.25], [2, 0.75]]}
    near = history_figure([record(), record(floor=0.4)], Terms()).axes[0]
    assert lines(near).keys() == {"first repeat", "other repeats", "floor"}


def test_the_histogram_marks_each_repeats_bin_and_four_deviations():
    records = [record(), record(histograms={"threshold": [5.0, 0.0, 1.0]})]
    [panel] = histogram_figure(records, Terms()).axes
    assert lines(panel)["chosen"] == [[1, 9], [-1, 5]]
    assert lines(panel)["4 deviations of noise"] == [[0, 6], [1, 6]]


def test_the_page_and_the_terminal_tell_of_rounds_baselines_and_warnings(federated, capsys):
    datasets, result = federated
    warnings = ([], ["a <b>planted warning"])
    records = zip(result.diagnostics.thresholds, warnings, strict=True)
    result = with_diagnostics(result, thresholds=[changed(r, warnings=w) for r, w in records])
    page = render(datasets, [result])
    summary.show(Finished(datasets, [result], {}))
    for text in (page, capsys.readouterr().out):
        assert re.search("in repeat 2, a .*planted warning", text)
        assert "4 rounds (1 for a histogram), threshold rule DP-LAC" in text
        for key in ("accuracy_mean", "majority_accuracy", "public_only_accuracy"):
            assert f"{result.metrics[key]:.1%}" in text
    assert page.index("Check the clipping threshold") < page.index("Experiment: main")
    assert not re.search("<[bi]>", page)
    assert "&lt;b&gt;low" in page
    assert "&lt;i&gt;" in page  # an example
    plots = "".join(base64.b64decode(each).decode() for each in re.findall('base64,([^"]+)', page))
    assert all(label in plots for label in (">round<", "validation loss", "starting threshold"))
    assert not re.search(r">[^<]*\b(step|gradient)", plots)


def test_mlflow_gets_the_clients_the_method_and_the_thresholds_curves(federated, tmp_path):
    datasets, result = federated
    with chdir(tmp_path), open_tracker() as tracker:
        for stage in ("diagnose", "evaluate"):
            Path("out", stage, result.name).mkdir(parents=True)
        run_id = track._record_run(tracker, result, datasets["records"], parent=None)
    recorded = tracker.client.get_run(run_id).data
    assert recorded.params["federated.local_learning_rate"] == "0.5"
    assert recorded.params["method.threshold_rule"] == "dp_lac"
    for key in ("clip_norm", "public_loss"):
        curve = tracker.client.get_metric_history(run_id, f"threshold/{key}")
        assert [(each.step, each.value) for each in curve] == [
            *enumerate(getattr(result.diagnostics.thresholds[0], key))
        ]
    assert "threshold/clipped_share" in recorded.metrics
