import re
from contextlib import chdir
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import pytest
from safetensors.numpy import load_file

from dplib.report.bounds import Pair, pairs, tails_figure
from dplib.report.page import render
from tasks.plan import planned
from tasks.results import dataset_results, experiment_results
from tests import stages
from tests.pipeline.test_starts import PUBLIC
from tests.workloads import PAPER_MODEL

BOUNDS = {"condition": 0.01, "gamma": 1000, "beta": "none", "alpha": 1}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The folder, the data sets, and a bounded and a vanilla arm of the paper's model."""
    params = PUBLIC.params(paired=True, study="s", model=PAPER_MODEL | {"bounds": BOUNDS})
    params["experiments"]["twin"] = {"extends": "main", "model": {"adaln": "vanilla"}}
    folder = stages.lay_out(tmp_path_factory.mktemp("bounds"), PUBLIC, params)
    for name in params["experiments"]:
        stages.run(folder, "train", "diagnose", "evaluate", "release", name=name)
    with chdir(folder):
        return folder, dataset_results(planned()), experiment_results(planned())


def like(arm, name, **settings):
    changed = {key.replace("__", "."): value for key, value in settings.items()}
    return replace(arm, name=name, settings=arm.settings | changed)


def cells(page, heading):
    """The texts in the first row of the table under a heading."""
    row = re.search(f"{heading}</h4>.*?<tbody>(.*?)</tr>", page, re.DOTALL)[1]
    found = re.findall("<td>(.*?)</td>", row, re.DOTALL)
    return [" ".join(re.sub("<.*?>", " ", cell).split()) for cell in found]


def test_the_tables_hold_the_papers_diagnostics(study):
    folder, datasets, arms = study
    page = render(datasets, arms)
    norms = []
    for arm in arms:
        history = load_file(folder / "out" / "train" / arm.name / "history.safetensors")
        late = [history[f"norm/{part}"][history["step"] >= 1] for part in ("conditioning", "other")]
        norms.append([*late, np.hypot(*late)])

    quantiles = [(0, 0.95), (0, 0.99), (1, 0.95), (1, 0.99), (2, 0.99)]
    for cell, (part, level) in zip(cells(page, "ratios to vanilla's"), quantiles, strict=True):
        own, other = (np.quantile(each[part], level) for each in norms)
        shown = [*map(float, cell.replace("/", "").split())]
        assert shown == pytest.approx([own / other, own, other], rel=0.006)

    forecast, _, _, rate, severity = cells(page, "against vanilla AdaLN-Zero")
    change = 100 * (arms[0].metrics["rmse"] / arms[1].metrics["rmse"] - 1)
    assert forecast == f"{change:+z.1f}% no spread"
    assert rate == "{:.1%} vanilla {:.1%}".format(*((each[2] > 1).mean() for each in norms))
    lost = (1 - np.minimum(1, 1 / each[2]).mean() for each in norms)
    assert severity == "{:.1%} vanilla {:.1%}".format(*lost)

    acts = ["100.0% limit 0.0100", "0.0% limit 1,000", "no bound", "0.0% limit 1.00"]
    assert cells(page, "each bound acts") == acts
    assert 'alt="Tails of the gradient norms, with and without bounds"' in page
    assert "MMD²" in page
    assert "90% interval covers" not in page  # which eight samples cannot span


def test_arms_are_paired_only_where_nothing_but_the_bounds_differs(study):
    bounded, vanilla = study[2]
    arms = [bounded, like(bounded, "hard", model__bounds__operator="hard_clamp")]
    arms += [like(bounded, "wide", model__width=8), vanilla, like(vanilla, "other", seed=1)]
    names = [(pair.bounded.name, pair.vanilla.name) for pair in pairs(arms)]
    assert names == [("main", "twin"), ("hard", "twin")]


def test_a_change_is_taken_repeat_by_repeat(study):
    def pair(*errors):
        scores = ({"repeats": [{"rmse": each} for each in arm]} for arm in errors)
        return Pair(*(replace(study[2][0], scores=each) for each in scores))

    changes = [-10, -20, -15]
    expected = [fmean(changes) + sign * stdev(changes) for sign in (0, -1, 1)]
    assert [*pair([0.9, 8, 85], [1, 10, 100]).change("rmse")] == pytest.approx(expected)
    assert pair([1, None], [1, 1]).change("rmse") is None


def test_each_twin_has_a_panel_of_survival_curves_on_log_axes_in_the_order_of_the_arms(study):
    bounded, vanilla = study[2]
    twins = [like(vanilla, f"twin {seed}", seed=seed) for seed in range(4)]
    arms = [like(bounded, f"arm {n}", seed=n % 4) for n in range(5)]
    panels = tails_figure(pairs(arms + twins)).axes
    assert [each.get_title().split("\n")[0] for each in panels] == [f"arm {n}" for n in range(4)]
    assert {(each.get_xscale(), each.get_yscale()) for each in panels} == {("log", "log")}
    assert {line.get_label(): [*line.get_xdata()] for line in panels[0].lines} == {
        f"{form}, {part}": arm.tails[part]["norm"]
        for form, arm in (("bounded", bounded), ("vanilla", vanilla))
        for part in ("conditioning", "other")
    }
