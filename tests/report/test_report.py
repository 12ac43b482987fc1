import base64
import re

import pytest

from dplib.params.loading import Params
from dplib.privacy.statement import Gaussian, Statement
from dplib.registry import workload_of
from dplib.report.card import Usage, model_card
from tests.support import stages
from tests.support.workloads import WORKLOADS, meter_rows, write_csv

MARKUP = "<b>$x^{$</b>"


def card(noise=2.0, usage=None, **facts):
    steps = Gaussian(sample_rate=1, noise_multiplier=noise, steps=1, clip_norm=1)
    return model_card(Statement.of([steps], 1e-5, **{"unit": "meter"} | facts), usage or Usage())


@pytest.fixture(scope="module", params=[False, True], ids=["private", "public"])
def report(request, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp("report"), WORKLOADS["diffusion"]
    params = stages.read(stages.lay_out(folder, case), "params.yaml")
    write_csv(folder / "data/records.csv", meter_rows(40), header=f"<i>id</i>,time,{MARKUP}")
    params["datasets"]["records"] |= {"unit": "<i>id</i>", "values": [MARKUP]}
    if request.param:
        params["datasets"]["records"] |= {"budget": None, "public": True}
    params["experiments"]["twin"] = {"extends": "main", "privacy": "none"}
    stages.prepare(folder, params)
    for name in params["experiments"]:
        stages.run(folder, "train", "diagnose", "evaluate", "release", name=name)
    stages.run(folder, "report")
    return folder, (folder / "out/report/index.html").read_text(), request.param


def test_the_page_needs_no_other_file_and_users_names_stay_text(report):
    _, page, _ = report
    assert {*re.findall(r'(?:src|href)="(data:|.)', page)} == {"data:", "#"}
    assert not re.search("<[bi]>|<script", page)
    assert "&lt;i&gt;id&lt;/i&gt;" in page


def test_the_page_has_the_figures_of_the_stages(report):
    folder, page, _ = report
    metrics = stages.read(folder, "out/evaluate/main/metrics.json")
    for words in ("Not for release", f"{metrics['rmse']:#.3g}", f"epsilon {metrics['epsilon']:g}"):
        assert words in page
    for baseline in (
        "Seasonal naive",
        "Mean profile",
        "Linear interpolation",
        "Ridge",
        "Its start",
        "Boosted trees",
    ):
        assert baseline in page
    assert stages.read(folder, "out/evaluate/twin/metrics.json")["epsilon"] is None
    assert not (folder / "release/twin").exists()
    plots = [base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]+)', page)]
    assert "Monday of the week of data" in plots.pop(0)
    assert len(plots) == 8
    assert "epsilon, on a log scale" in plots[0]
    assert "radius, in standard deviations" in plots[3]
    assert ">twin<" in plots[7]  # the attack on main, beside its twin


def test_only_public_records_are_drawn(report):
    folder, _, public = report
    readings = {round(float(row[2]), 6) for row in meter_rows(40)}
    drawn = [
        x
        for fan in stages.read(folder, "out/evaluate/main/examples.json")["fans"]
        for x in fan["truth"]
    ]
    share = sum(round(x, 6) in readings for x in drawn) / len(drawn)
    assert share > 0.9 if public else share < 0.1


def test_the_card_marks_a_large_epsilon_and_says_how_little_a_window_protects():
    assert "which is weak protection" in card(noise=0.3)
    assert "Treat it as you would the data" in card(noise=0.03)
    window = card(unit="window", windows_per_reading=192)
    assert "The unit is one window" in window
    assert re.search(r"lies in 192 windows.*no meaningful guarantee", window)
    # Two windows are four changes: delta grows by 1 + x + x^2 + x^3, x = e^1.9931.
    assert "epsilon 7.9724 at delta 0.0046" in card(unit="window", windows_per_reading=2)


def test_the_card_names_the_settings_that_were_declared_public():
    assert "does not cover them: classes, numbers." in card(declared=["classes", "numbers"])
    assert "declared these settings" not in card()


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("generation", {"pretrained": "maker/base"}),
        ("classification", {"pretrained": "maker/base"}),
        ("images", {"name": "pretrained", "backbone": "maker/base"}),
    ],
)
def test_the_card_names_the_model_whose_licence_applies_right_under_its_claim(name, model):
    def card_of(**keys):
        params = Params.model_validate(WORKLOADS[name].params(**keys))
        workload = workload_of(params.datasets["records"], params.experiments["main"])
        return card(usage=workload.usage())

    tuned = card_of(model=model).split("\n\n")[2]
    assert tuned == "It was tuned from `maker/base`, whose licence still applies."
    assert "licence" not in card_of()


def test_a_columns_name_cannot_become_markup_on_the_card():
    assert "one `` a` # [b](c) ``," in card(unit="a`\n# [b](c)")
