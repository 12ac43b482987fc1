import base64
import re
from dataclasses import replace

import pytest

from dplib.report.page import render
from dplib.report.scores import (
    Place,
    Score,
    figure_of,
    gap_is_clear,
    group_score,
    is_clear,
    worst_score,
)
from dplib.report.sections import study_groups
from dplib.report.sections.groups import groups_figure
from dplib.results.diagnostics import Blocks
from dplib.results.evaluation import Estimate, Gradients
from dplib.results.metrics import Metric
from dplib.stages.results import Finished
from dplib.workloads.classification.results import ACCURACY, ATTACKED
from tasks import summary
from tests.report.arms import NAMES, changed, group, part, text_of, with_diagnostics

BIG, SMALL = (Place("class", name) for name in NAMES)


@pytest.fixture
def study(made):
    return [
        made("main", 0.1, big=0.9, small=0.6),
        made("plain", big=0.98, small=0.94),
        made("clipped", big=0.98, small=0.85, training={"keep_clipping": True}),
        made("views", 0.1, big=0.9, small=0.8, augmentation=4),
        made("frozen", 0.1, big=0.9, small=0.61, training={"freeze": "smallest"}),
    ]


def test_a_groups_loss_is_split_between_clipping_and_noise(study, made):
    elsewhere = made("elsewhere", 0.1, data={"rotation": 9})
    [split] = study_groups.breakdowns([made("other", model={"width": 2}), *study, elsewhere])
    assert [arm.name for arm in (*split[:2], *split.private)] == ["plain", "clipped", "main"]
    losses = split.losses()
    assert losses["to clipping"] == {
        BIG: pytest.approx((0, 0, 0)),
        SMALL: pytest.approx((0.09, 0.07, 0.11)),
    }
    assert losses["to noise"][SMALL] == pytest.approx((0.25, 0.23, 0.27))
    assert study_groups.breakdowns(study[:2]) == []


def test_where_less_is_better_a_loss_is_a_rise_and_the_worst_is_the_highest(study):
    by_nll = [
        replace(a, fairness=[changed(each, metric="nll") for each in a.fairness]) for a in study
    ]
    assert study_groups.breakdowns(by_nll)[0].losses()["to noise"][SMALL].value == pytest.approx(
        0.25
    )
    assert study_groups.remedies(by_nll)[1].worst_gain.value == pytest.approx(0.2)


def test_a_remedy_is_measured_on_the_worst_group_and_on_the_extra_gap(study, made):
    other_budget = made("loud", 0.3, augmentation=4)
    base, views, frozen = study_groups.remedies([*study, other_budget])
    assert (base.place, views.base.name, frozen.label) == (SMALL, "main", "freeze smallest")
    # The small group has a quarter of the records, so a gap is three quarters of the difference.
    assert base.extra_gap.value == pytest.approx(0.75 * (0.3 - 0.04))
    assert views.extra_gap.value == pytest.approx(0.75 * (0.1 - 0.04))
    assert (views.worst_gain.value, views.gap_closed.value) == pytest.approx((0.2, 0.15))


def test_a_group_of_a_few_units_has_a_name_and_no_figures(study, undrawn):
    few = group("few", 0, 3, figures={})
    for repeat in (each for arm in study for each in arm.fairness):
        big, small = (groups := repeat.groupings["class"].groups)
        big.trained_gradients = small.trained_gradients = Gradients(
            units=9, median_norm=2, clip_factor=1
        )
        groups.append(few)
    assert study_groups.remedies(study)[0].extra_gap.value == pytest.approx(0.75 * (0.3 - 0.04))
    assert study_groups.breakdowns(study)[0].losses()["to noise"][Place("class", "few")] is None
    assert groups_figure(study[0]).axes[0].get_yticklabels()[2].get_text().endswith("(too small)")
    text = text_of(render({}, study))
    assert "few too small to judge 3 1.0% n/a n/a n/a n/a n/a" in text


def test_a_group_of_which_few_records_were_attacked_has_no_figure_under_attack():
    subset = part(0.5)
    assert figure_of(subset, ATTACKED).value == 0.25
    subset.figures[ATTACKED.key] = Estimate(value=0.25)
    assert figure_of(subset, ATTACKED).value is None


def test_a_change_is_clear_only_where_its_written_spread_leaves_out_zero():
    assert is_clear(Score(-0.002, -0.003, -0.001), ACCURACY)
    assert not is_clear(Score(-0.002, -0.003, -0.0001), ACCURACY)
    assert not is_clear(Score(0.02, -0.01, 0.05), ACCURACY)
    assert is_clear(Score(0.002, 0.0001, 0.003), Metric("rmse", "RMSE"))


def test_a_gap_within_the_intervals_is_not_clear_and_no_spread_passes_100_percent(made):
    for small, clear in ((0.87, False), (0.85, True)):
        found = made("a", small=small).fairness[0].groupings["class"]
        assert gap_is_clear(found, ACCURACY) == clear
    assert group_score(made("a", small=0.995), SMALL) == pytest.approx((0.995, 0.985, 1))


def test_a_remedy_that_every_private_arm_has_is_none(made):
    arms = [made("a", 0.1, augmentation=4)]
    arms += [made("b", 0.1, augmentation=4, training={"clipping": "automatic"})]
    assert [row.label for row in study_groups.remedies(arms)] == ["none", "clipping automatic"]


def test_the_long_tail_is_set_against_the_rest(study):
    arm, plain, lost = study_groups.tail_losses(study)[0]
    assert (arm.name, plain.name) == ("main", "plain")
    assert [each.value for each in lost] == pytest.approx([0.34, 0.08, 0.26])


def test_the_page_calls_only_a_clear_gain_better_and_names_the_arm_that_clips(study, undrawn):
    text = text_of(render({}, study))
    assert re.search(r"views augmentation 4 80.0% \S+ \+20.0 \+18.0 to \+22.0 better", text)
    assert re.search(r"frozen freeze smallest 61.0% \S+ \+1.0 -1.0 to \+3.0 not clear", text)
    assert "clipping only not released" in text
    assert "clipping only, at 1: no noise" in text


def test_an_experiment_has_its_groups_and_attacks_and_names_stay_text(made, capsys):
    result = made("main", 0.1, small=0.6)
    found = result.fairness[0].groupings["class"]
    found.groups.append(group("tiny", 0.1, 3))
    found.demographic_parity, found.equalized_odds = 0.123, 0.234
    result = replace(result, fairness=result.fairness[:1])
    result = with_diagnostics(result, curves=[], blocks=Blocks())
    assert worst_score(result) == pytest.approx((0.6, 0.58, 0.62))
    page = render({}, [result])
    assert "<b>" not in page
    for said in ("tiny too small to judge", "30.0 points from the best", "is 12.3 points", "45.0%"):
        assert said in text_of(page)
    plots = "".join(base64.b64decode(each).decode() for each in re.findall('base64,([^"]+)', page))
    assert all(said in plots for said in (f"{SMALL}<", "tiny (too small)", "l-infinity radius"))
    summary.show(Finished({}, [result], {}))
    printed = capsys.readouterr().out
    assert f"Worst group ({SMALL}): accuracy 60.0%" in printed
    assert "radius 0.1): accuracy 45.0%, from 90.0%" in printed
