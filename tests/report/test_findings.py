import math
from dataclasses import replace

import pytest
from scipy.stats import binomtest

from dplib.params.loading import Params
from dplib.report import findings
from dplib.report.findings import KINDS, by_kind, findings_of, preflight_findings
from dplib.report.results import DatasetResult
from dplib.report.studies import twin_of
from dplib.results.diagnostics import BlockFigures, Blocks
from dplib.results.evaluation import Estimate, Membership, Scores
from dplib.results.run import GateResults, Method
from dplib.workloads.classification import verdicts
from dplib.workloads.classification.results import CalibrationBin
from dplib.workloads.diffusion.report import ForecastReport
from tests.report.arms import changed, estimate, group, with_diagnostics
from tests.support.workloads import VISITS

CALM = {"clip_rate": 0.5, "clip_severity": 0.1}


def with_majority(result, accuracy, logistic=0.99):
    model = result.scores.methods["model"]
    methods = {"model": model, "majority": model | {"accuracy": estimate(accuracy)}}
    methods["logistic"] = model | {"accuracy": estimate(logistic)}
    return replace(result, scores=changed(result.scores, methods=methods))


def with_run(result, **facts):
    return replace(result, statement=None, run=changed(result.run, **facts))


def signal(*ratios):
    return Blocks(blocks=[BlockFigures.model_construct(signal_to_noise=each) for each in ratios])


def kinds(result, twin=None):
    return [each.kind for each in findings_of(result, twin)]


@pytest.fixture
def sound(made):
    """Accuracy 90% ± 1 against a baseline's 50%, from 100 steps of 200 units at noise 10."""
    result = with_majority(made("a", 0.1, training={"steps": 100}), 0.5)
    result = with_diagnostics(result, gradients=CALM, blocks=signal(1))
    return replace(result, membership=None, statement=None)


def test_a_sound_run_has_none(sound):
    assert kinds(sound) == []


def test_every_remedy_names_its_key():
    own = (verdicts.FAR_SHORT, verdicts.NEVER_RIGHT, verdicts.BIASED)
    assert all(f"`{kind.key}`" in kind.remedy for kind in (*KINDS, *own))


@pytest.mark.parametrize(
    ("epsilon", "found"),
    [(10, []), (10.1, [findings.WEAK]), (100, [findings.WEAK]), (1e6, [findings.NO_GUARANTEE])],
)
def test_epsilon(sound, epsilon, found):
    assert kinds(with_run(sound, epsilon=epsilon)) == found


def test_epsilon_counts_the_published_metrics(sound, federated):
    statement = federated[1].statement.model_copy(update={"epsilon": 100.1})
    assert kinds(replace(sound, statement=statement)) == [findings.NO_GUARANTEE]


def test_delta(sound):
    assert kinds(with_run(sound, population=999, delta=1e-3)) == []
    assert kinds(with_run(sound, population=1000, delta=1e-3)) == [findings.LARGE_DELTA]


def test_clipping(sound):
    assert kinds(with_diagnostics(sound, gradients=CALM | {"clip_rate": 0.949})) == []
    clipped = with_diagnostics(sound, gradients=CALM | {"clip_rate": 0.95})
    assert kinds(clipped) == [findings.CLIPPED]
    assert kinds(with_run(clipped, method=Method(threshold_rule="automatic"))) == []


def test_noise_is_judged_by_the_best_block_over_all_steps(sound):
    assert kinds(with_diagnostics(sound, blocks=signal(0.001, 0.026))) == []
    [found] = findings_of(with_diagnostics(sound, blocks=signal(0.001, 0.024, None)), None)
    assert found.kind == findings.NOISE
    assert "100 steps, the best block's signal is 24% of its noise" in found.evidence


def test_noise_that_no_data_could_rise_above(sound):
    assert kinds(with_run(sound, expected_batch_size=101)) == []
    assert kinds(with_run(sound, expected_batch_size=99)) == [findings.NOISE]


def test_a_baseline_has_to_be_beaten_by_more_than_both_spreads(sound):
    assert kinds(with_majority(sound, 0.869, logistic=0.92)) == []
    for accuracy, said in ((0.871, "within the spread of 87.1%"), (0.94, "worse than 94.0%")):
        [found] = findings_of(with_majority(sound, accuracy), None)
        assert found.kind == findings.BASELINE
        assert said in found.evidence


def test_a_small_gain_over_the_majority_class_is_no_win(sound, made):
    weak = with_majority(replace(sound, metrics=made("a", big=0.13).metrics), 0.08, logistic=0.92)
    assert kinds(weak) == [verdicts.FAR_SHORT]
    summary = weak.report.summary(weak)
    assert "beats" not in summary
    assert "That is no win: over the majority class it gains only 6% as much as" in summary
    assert weak.report.best_yardstick(weak) == ("Logistic, not private", "92.0%", "worse")


def test_classes_that_are_never_right_are_counted_and_most_of_them_is_no_win(sound):
    confusion = [[90, 0, 0, 0, 0], [5, 0, 0, 0, 0], [4, 5, 0, 0, 0], [3, 0, 0, 0, 0], [0] * 5]
    result = replace(sound, scores=changed(sound.scores, classes=[*"abcde"], confusion=confusion))
    assert "never right: 3 of 4 (b, c, d); never predicted: 2." in result.report.summary(result)
    assert findings_of(result, None) == [
        (verdicts.FAR_SHORT, "it gets 3 of 4 classes wrong every time"),
        (verdicts.NEVER_RIGHT, "no held-out record of b, c gets its label"),
    ]


@pytest.mark.parametrize(("auroc", "found"), [(0.85, []), (0.55, [findings.BASELINE])])
def test_a_model_that_ranks_well_is_not_given_up_for_its_accuracy(sound, auroc, found):
    result = with_majority(sound, 0.9, logistic=0.9)
    for method, value in (("majority", 0.5), ("logistic", 0.86)):
        result.scores.methods[method]["auroc"] = estimate(value)
    result = replace(result, metrics=result.metrics | {"auroc_mean": auroc, "auroc_sd": 0.01})
    assert kinds(result) == found


def test_noise_is_not_blamed_where_the_model_matches_one_without_privacy(sound):
    quiet = with_diagnostics(sound, blocks=signal(0.001))
    assert kinds(quiet) == [findings.NOISE]
    assert kinds(with_majority(quiet, 0.5, logistic=0.91)) == []


@pytest.mark.parametrize(("predicted", "found"), [(0.011, []), (0.009, [verdicts.BIASED])])
def test_a_mean_risk_that_is_off_by_a_factor_of_two(sound, predicted, found):
    rare = sound.scores.classes[1]
    bins = [CalibrationBin(predicted=predicted, observed=0.02, records=1000)]
    figures = {"confusion": [[980, 0], [10, 10]], "calibration": {"model": bins}}
    scores = changed(sound.scores, rarest=rare, positive=rare, **figures)
    assert kinds(replace(sound, scores=scores)) == found


def test_epsilon_is_not_blamed_where_the_twin_fails_too(sound, made):
    beaten = with_majority(sound, 0.9)
    for accuracy, kind in ((0.95, findings.BASELINE), (0.9, findings.UNTRAINED)):
        assert kinds(beaten, with_majority(made("twin", big=accuracy), 0.9)) == [kind]


@pytest.mark.parametrize(("high", "standing"), [(0.999, "better"), (1.001, "no clear gap")])
def test_a_forecast_meets_its_best_baseline_on_the_same_windows(sound, high, standing):
    def method(rmse, ratio):
        return {"rmse": Estimate(value=rmse, low=0.1, high=9), "rmse_ratio": ratio}

    methods = {
        "mean_profile": method(2.0, estimate(0.5)),
        "seasonal_naive": method(1.05, Estimate(value=0.95, low=0.9, high=high)),
        "ridge": method(0.5, estimate(2)),
    }
    result = replace(sound, scores=Scores(methods=methods))
    assert ForecastReport().best_baseline(result) == ("Seasonal naive", "1.05", standing)


def test_the_twin_is_the_plain_arm_that_differs_least(made):
    arms = [made("clipped", training={"keep_clipping": True}), made("slow", training={"steps": 9})]
    arms += [made("twin"), made("main", 0.1)]
    assert twin_of(arms[-1], arms).name == "twin"
    assert twin_of(arms[0], arms) is None


def test_a_small_group(sound):
    groups = sound.fairness[0].groupings["class"].groups
    groups.append(group("few", 0.9, 20))
    assert kinds(sound) == []
    groups[-1] = group("few", 0.9, 19)
    assert findings_of(sound, None) == [
        (findings.SMALL_GROUP, "1 of 3 groups too small to judge: class: few")
    ]


@pytest.mark.parametrize(("population", "found"), [(200, []), (195, [findings.SMALL_GROUP])])
def test_a_small_group_is_foreseen_from_the_population(population, found):
    experiment = {"dataset": "d", "workload": "classification", "privacy": "none"}
    params = Params.model_validate(
        {"datasets": {"d": VISITS | {"population": population}}, "experiments": {"e": experiment}}
    )
    foreseeable = preflight_findings(params.datasets["d"], params.experiments["e"], {}, None, [])
    assert [each.kind for each in foreseeable] == found


def test_a_group_is_left_behind_below_half_of_the_overall_accuracy(sound, made):
    assert kinds(replace(sound, fairness=made("a", small=0.441).fairness)) == []
    behind = replace(sound, fairness=made("a", small=0.439).fairness)
    [found] = findings_of(behind, made("twin", small=0.85))
    assert found.kind == findings.LEFT_BEHIND
    assert found.evidence.endswith("43.9%, against 90.0% overall; without privacy it has 85.0%")


@pytest.mark.parametrize("others", [8, 10_000])
def test_an_attack_whose_whole_interval_is_above_the_ceiling(sound, others):
    seen = binomtest(others // 100, others).proportion_ci().high
    for factor, found in ((0.99, []), (1.01, [findings.LEAK])):
        rate = Estimate(value=0.9, low=factor * 1.1 * seen, high=1)
        attack = Membership.model_construct(true_positive_rate=rate, others=others)
        assert kinds(replace(with_run(sound, epsilon=math.log(1.1)), membership=attack)) == found


def test_a_doubt_of_ingest_is_a_finding(sound):
    for rising, found in ((0, []), (3, [findings.MISREAD])):
        dataset = DatasetResult("d", {"units": 3, "rising_series": rising}, {})
        assert [each.kind for each in findings_of(sound, None, dataset)] == found


def test_arms_with_the_same_finding_are_listed_once_and_the_gravest_first(sound):
    clipped = with_diagnostics(sound, gradients=CALM | {"clip_rate": 1})
    clipped = replace(clipped, to_confirm=["classes"])
    gated = replace(sound, gates=GateResults(required=["nll"], failed=["nll is 2"]))
    arms = {"a": clipped, "b": clipped, "c": gated}
    found = by_kind({name: findings_of(arm, None) for name, arm in arms.items()})
    assert [*found] == [findings.GATE, findings.UNCONFIRMED, findings.CLIPPED]
    assert [*found[findings.CLIPPED].values()] == [["a", "b"]]
    assert found[findings.UNCONFIRMED] == {"epsilon does not cover classes": ["a", "b"]}
