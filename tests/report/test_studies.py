import re
from dataclasses import replace

import pytest

from dplib.report.page import render
from dplib.report.studies import Study
from dplib.results.run import Method
from tests.report.arms import changed, estimate


@pytest.fixture
def arm(federated):
    """A maker of arms with a deviation of one point, beside baselines of 50% and 80%."""
    _, real = federated

    def make(name, accuracy, rule="dp_lac", epsilon=3.997, start=1.0, rate=0.1, public=True):
        run = changed(
            real.run,
            epsilon=epsilon,
            method=Method(threshold_rule=rule),
            training=changed(real.run.training, clip_norm=start),
            federated=changed(real.run.federated, local_learning_rate=rate),
        )
        methods = {"model": real.scores.methods["model"]}
        for method, value in [("majority", 0.5), ("public_only", 0.8)][: 1 + public]:
            methods[method] = methods["model"] | {"accuracy": estimate(value)}
        metrics = real.metrics | {"accuracy_mean": accuracy, "accuracy_sd": 0.01}
        scores = changed(real.scores, methods=methods)
        return replace(real, name=name, study="s", run=run, metrics=metrics, scores=scores)

    return make


@pytest.mark.parametrize(
    ("accuracy", "said"),
    [
        (0.835, "and beats the public rows alone (80.0%)"),
        (0.825, "does not beat the public rows alone (80.0%) by more than the spread"),
        (0.765, "is worse than the public rows alone"),
    ],
)
def test_a_baseline_is_beaten_only_by_more_than_the_spread(arm, accuracy, said):
    result = arm("a", accuracy)
    line = result.report.summary(result)
    assert "± 1.0 in 2 repeats. It beats the majority class (50.0%)" in line
    assert said in line


def test_an_arm_wins_only_by_more_than_the_spread_and_at_its_own_epsilon(arm):
    arms = [arm("a", 0.8), arm("b", 0.815, "fixed", 3.991), arm("c", 0.7, "quantile")]
    arms += [arm("d", 0.9, epsilon=7.99), arm("e", 0.875, "fixed", 7.98)]
    assert Study("s", arms).verdicts() == [
        "At epsilon 4, no arm wins: b (81.5%) is within the spread of a.",
        "At epsilon 8, d (90.0%) beats every other arm by more than the spread.",
    ]


def test_a_grid_is_judged_at_each_local_rate(arm):
    arms = [arm("a", 0.8), arm("b", 0.7, "fixed"), arm("c", 0.6, rate=1)]
    assert len(Study("s", arms).verdicts()) == 1
    slow, fast = Study("s", [*arms, arm("d", 0.7, "fixed", rate=1)]).verdicts()
    assert slow.startswith("At epsilon 4 and local rate 0.1, a (80.0%) beats")
    assert fast.startswith("At epsilon 4 and local rate 1, d (70.0%) beats")


def test_a_rule_is_one_line_over_epsilon_unless_it_has_two_arms_at_one(arm):
    def lines(*arms):
        return {label: [a.name for a in line] for label, line in Study("s", arms).lines().items()}

    a, b, c = arm("a", 0.8), arm("b", 0.8, epsilon=2, start=3), arm("c", 0.8, "fixed")
    assert lines(a, c) == {}
    assert lines(a, b, c) == {"DP-LAC": ["b", "a"], "Fixed": ["c"]}
    assert lines(a, b, arm("d", 0.8, start=3)) == {"from 1": ["a"], "from 3": ["b", "d"]}


@pytest.mark.parametrize("epsilon", [4, 8])
def test_the_table_has_what_differs_and_both_baselines(arm, undrawn, epsilon):
    other = arm("b", 0.81, "fixed", epsilon, start=0.25, public=False)
    other.scores.truncation = {}  # as with images
    page = render({}, [arm("a", 0.81), other, arm("c", 0.8, epsilon=epsilon)])
    head, *rows = re.findall("<tr>.*?</tr>", page.split("</table>")[1], re.DOTALL)
    assert re.findall("<th>(.*?)</th>", head)[1:3] == ["Epsilon", "Threshold"]
    assert "Local rate" not in head
    first, second, _ = (" ".join(re.sub("<.*?>", " ", row).split()) for row in rows)
    assert "DP-LAC from 1 81.0% ± 1.0 in 2 50.0% beaten 80.0% not beaten" in first
    assert re.search("Fixed .* 0.25 .* 50.0% beaten none ", second)
    assert ("accuracy against epsilon" in page) == (epsilon == 8)


def test_a_large_study_has_every_plot_of_its_first_arm_alone(arm, undrawn):
    page = render({}, [arm(f"a{n}", 0.8) for n in range(15)])
    first, *others = (part.count("<img") for part in page.split(">Experiment: ")[1:])
    assert first > 4
    assert others == [2] * 14  # the threshold and its histogram, which no other arm can stand for
