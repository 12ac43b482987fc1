import pytest

from dplib.report.sections.sweeps import NOISE, sweep, sweep_plots
from dplib.workloads.classification.sweeps import ROTATION
from tests.report.arms import IMAGES, NAMES


def drawn(arms):
    return {each.name: each.plot.draw() for each in sweep_plots(arms)}


def lines(panel):
    return {each.get_label(): each.lines[0].get_xydata().ravel() for each in panel.containers}


def names(found):
    return {label: [arm.name for arm in arms] for label, arms in found.lines}


def test_remedies_at_one_level_of_noise_are_no_sweep(made):
    arms = [made("a", 0.1), made("b"), made("c", training={"keep_clipping": True})]
    assert drawn([*arms, made("d", 0.1, augmentation=2)]) == {}


def test_groups_are_drawn_against_the_noise_from_clipping_alone_and_against_the_ratio(made):
    arms = [made("a", 0.1, small=0.6), made("b", 0.01, small=0.7), made("plain")]
    figures = drawn([*arms, made("c", small=0.8, training={"keep_clipping": True})])
    assert figures.keys() == {"noise", "ratio"}
    accuracy, loss, attacked = (lines(panel)[NAMES[1]] for panel in figures["noise"].axes)
    assert accuracy == pytest.approx([0, 0.8, 0.01, 0.7, 0.1, 0.6])
    assert (loss[-1], attacked[-1]) == pytest.approx((0.4, 0.3))
    assert lines(figures["ratio"].axes[0])[NAMES[1]] == pytest.approx([5, 0.6, 50, 0.7])
    assert [text.get_text() for text in figures["noise"].legends[0].texts] == [*NAMES]


def test_a_number_tuned_along_the_axis_makes_no_line_but_a_choice_does(made):
    arms = [made("a", 0.1), made("b", 0.2, training={"learning_rate": 3})]
    found = sweep([*arms, made("c", 0.3, training={"freeze": "largest"})], NOISE)
    assert names(found) == {"freeze none": ["a", "b"], "freeze largest": ["c"]}
    assert found.tuned == ["training.learning_rate"]


def test_error_under_attack_is_drawn_against_root_steps_times_noise(made):
    arms = [made(f"{t}{n}", n, big=0.8, training={"steps": t}) for t in (4, 9) for n in (0.1, 1)]
    assert lines(drawn(arms)["steps"].axes[0]) == {
        "steps 4": pytest.approx([0.2, 0.6, 2, 0.6]),
        "steps 9": pytest.approx([0.3, 0.6, 3, 0.6]),
    }


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (lambda x: {"norms": [x] * 4}, "phase of feature_norm"),
        (lambda x: IMAGES | {"padding": x}, "phase of data.padding"),
    ],
)
def test_the_phase_map_has_a_cell_for_each_arm(made, data, name):
    arms = [made(f"{x}{n}", n, big=x + n, data=data(x)) for x in (0.5, 0.25) for n in (0.2, 0.1)]
    [cells] = drawn(arms[:3])[name].axes[0].collections
    assert cells.get_array().filled(0).ravel() == pytest.approx([0, 0.45, 0.6, 0.7])
    assert name not in drawn([arms[0], arms[3]])  # a diagonal is no map


def test_rotation_sets_pretraining_beside_a_fresh_start(made):
    arms = [
        made(f"{start}{angle}", 0.1, data={"rotation": angle}, pretraining=pretraining)
        for start, pretraining in (("tuned", {"steps": 5}), ("fresh", "none"))
        for angle in (90, 0)
    ]
    assert drawn(arms).keys() == {"rotation"}
    assert names(sweep(arms, ROTATION)) == {
        "pre-trained": ["tuned0", "tuned90"],
        "fresh start": ["fresh0", "fresh90"],
    }


def test_padding_has_clean_and_attacked_accuracy_for_each_kind_of_arm(made):
    arms = [
        made(f"{n}{x}", n, big=0.9 - x, data=IMAGES | {"padding": x})
        for n in (None, 0.25)
        for x in (0, 0.5)
    ]
    clean, attacked = map(lines, drawn(arms)["padding"].axes)
    assert clean["no privacy"] == pytest.approx([0, 0.9, 0.5, 0.4])
    assert attacked["epsilon 2"] == pytest.approx([0, 0.45, 0.5, 0.2])
