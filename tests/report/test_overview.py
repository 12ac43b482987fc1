import re
from dataclasses import replace

import pytest

from dplib.params.loading import Params
from dplib.registry import workload_of
from dplib.report import page
from dplib.report.blocks import Plot
from dplib.report.descriptions import meaning, unit_of
from dplib.report.page import render
from dplib.report.results import DatasetResult
from dplib.report.sections.dataset import dataset_section
from dplib.report.sections.study import ranking_plot
from dplib.results.run import BudgetSummary, GateResults
from tests.report.arms import changed, text_of
from tests.support.workloads import METERS, WORKLOADS

BUDGET = {
    "budget": {"epsilon": 10, "delta": 1e-5, "renyi_order": None},
    "declared": {"epsilon": 10, "delta": 1e-5, "renyi_order": None},
    "rules": ["either"],
    "converted": False,
    "spent": {"epsilon": 3, "delta": 1e-6, "runs": 1, "non_private_runs": 0, "per_record_runs": 0},
    "left": {"epsilon": 7, "delta": 9e-6, "runs": 7},
    "charges": [],
    "budgets": [],
}


@pytest.fixture
def lines(monkeypatch, undrawn):
    """The first screen's lines as text, by experiment."""
    monkeypatch.setattr(page, "studies_of", lambda _: [])

    def read(experiments, budget=BUDGET, failed=None):
        html = render(
            {"None": DatasetResult("homes", {}, BudgetSummary(**budget))}, experiments, failed
        )
        rows = re.findall("<tr.*?</tr>", html[: html.index("</table>")], re.DOTALL)[1:]
        return dict(text_of(row).split(" ", 1) for row in rows)

    return read


def test_a_line_has_all_that_decides(made, lines):
    main = made("main", 0.1, big=0.9, small=0.6)
    statement = main.statement.model_copy(update={"epsilon": 1.0})
    main = replace(main, statement=statement, gates=GateResults(required=["accuracy"]))
    line = lines([main, made("twin", big=0.95)])["main"]
    assert line.startswith("released")
    for said in (
        "each record not a whole person",
        "1 strong a guess is at most 73.2% right",  # e / (1 + e) is 0.7311
        "90.0% accuracy ± 1.0 in 2",
        "95.0% model loses twin",
        "60.0% class: $small",
        "45.0% from 90.0%",
        "passed accuracy 7 runs like the last; 3 spent of 10, on homes",
    ):
        assert said in line


def test_a_gap_to_the_twin_within_the_spread_is_no_gap(made, lines):
    assert "91.9% no clear gap twin" in lines([made("main", 0.1), made("twin", big=0.919)])["main"]


def test_arms_without_a_statement_say_who_is_protected_and_why_there_is_no_release(made, lines):
    gates = GateResults(required=["a", "b"], failed=["a is 2"])
    private = replace(made("withheld", 0.1), statement=None, gates=gates)
    paired = replace(
        private, name="paired", run=changed(private.run, paired=True), gates=GateResults()
    )
    unchecked = replace(made("unchecked", 0.1), statement=None, to_confirm=["classes"])
    found = lines([private, paired, unchecked, made("plain")])
    assert re.match("withheld .* each record .* failed 1 of 2", found["withheld"])
    assert re.match("never released .*each record in theory only", found["paired"])
    assert re.match("never released .*nobody no privacy", found["plain"])
    assert found["unchecked"].startswith("withheld")
    waiting = "Withheld until these settings are confirmed as public: classes."
    assert waiting in text_of(render({}, [unchecked]))


@pytest.mark.parametrize(
    ("left", "said"),
    [
        ({"delta": 0, "runs": 0}, "no run like the last; 3 spent of 10, on homes"),
        ({"runs": None}, "7 of 10, on homes"),
    ],
    ids=["no delta", "no run to compare"],
)
def test_the_budget_is_counted_in_runs_once_there_is_one(made, lines, left, said):
    budget = BUDGET | {"left": BUDGET["left"] | left}
    assert lines([made("main", 0.1)], budget)["main"].endswith(said)


def test_experiments_without_results_come_first_and_may_be_all_there_is(made, lines):
    failed = {"late": "train@late failed; its log has the cause"}
    found = lines([made("main", 0.1)], failed=failed)
    assert [*found] == ["late", "main"]
    assert found["late"] == f"no results {failed['late']}"
    assert failed["late"] in render({}, [], failed)
    assert "There is no experiment yet" in render({}, [])


def test_a_large_epsilon_promises_no_odds():
    assert meaning(20, 1e-5) == ("weak", "a guess may be almost sure")
    assert meaning(1e6, 1e-5) == ("no meaningful guarantee", None)


def test_the_unit_is_the_one_that_a_statement_would_name(federated):
    assert unit_of(federated[1].run) == federated[1].statement.unit == "client"
    single = {key: METERS[key] for key in METERS if key != "unit"}
    single["split"] = {"train_end": "2024-01-08"}
    cases = [case.params() for case in WORKLOADS.values()]
    cases.append(WORKLOADS["diffusion"].params() | {"datasets": {"records": single}})
    spans = single | {"interval": "1h", "split": single["split"] | {"train_start": "2023-01-01"}}
    cases.append(WORKLOADS["diffusion"].params(training={}) | {"datasets": {"records": spans}})
    for params in map(Params.model_validate, cases):
        workload = workload_of(params.datasets["records"], params.experiments["main"])
        run = changed(federated[1].run, config=workload.config(), federated=None)
        assert unit_of(run) == workload.unit_facts()["unit"]


def test_data_quality_draws_the_rules_that_acted():
    def plots(counts):
        blocks = dataset_section(DatasetResult("d", counts, BudgetSummary(**BUDGET)))
        return [each for each in blocks if isinstance(each, Plot)]

    counts = {"units": 5, "files": 1, "negatives": 0}
    assert plots(counts) == []
    [panel] = plots(counts | {"duplicates": 1234})[0].draw().axes
    names = [label.get_text() for label in panel.get_yticklabels()]
    widths = [bar.get_width() for bar in panel.patches]
    assert dict(zip(names, widths, strict=True)) == {
        "Units": 5,
        "Exact duplicates, counted once": 1234,
    }


def test_experiments_on_one_data_set_are_drawn_against_epsilon_without_a_label(made):
    arms = [made("a", 1.0, big=0.7), made("b", 1 / 16), made("other", 1.0, data={"rotation": 9})]
    [study] = page.studies_of(
        [replace(arm, study=None, fairness=[], robustness=[]) for arm in arms]
    )
    [panel] = ranking_plot(study).draw().axes
    assert panel.containers[0].lines[0].get_xydata().tolist() == [[0, 0.7], [2, 0.9]]
