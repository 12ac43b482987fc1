import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.stats import ttest_rel

from dplib.errors import InputError
from dplib.params.claims import Claim
from dplib.params.loading import Params, load_params
from dplib.report.claims import judge, verdict_of
from dplib.report.scores import Score
from dplib.stages.dependencies import given
from dplib.stages.trained import HISTORY
from tests.report.arms import changed, estimate, text_of
from tests.report.conftest import DATASET, EXPERIMENT, write_labelled
from tests.support import stages
from tests.support.workloads import Case


@pytest.fixture
def arm(federated):
    """A maker of arms with these accuracies, beside a majority class of 50%."""
    _, real = federated

    def make(accuracies):
        model = real.scores.methods["model"]
        methods = {"model": model, "majority": model | {"accuracy": estimate(0.5)}}
        repeats = [{"accuracy": each} for each in accuracies]
        scores = changed(
            real.scores, methods=methods, repeats=repeats, headline=None, never_right=[]
        )
        metrics = real.metrics | {"accuracy_mean": accuracies[0], "accuracy_sd": 0.01}
        return replace(real, scores=scores, metrics=metrics)

    return make


def claim(change, **keys):
    return Claim(arm="a", control="b", metric="accuracy", change=change, **keys)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (8, 12, "reproduced"),
        (6, 40, "reproduced"),
        (2, 11, "reproduced"),
        (1, 9, "smaller than claimed"),
        (-20, 4, "absent"),
        (-3, -1, "reversed"),
        (-1, 6, "inconclusive"),
        (1, 30, "inconclusive"),
    ],
)
def test_the_verdict_on_a_claim_of_ten(low, high, verdict, sign):
    ends = sorted([sign * low, sign * high])
    assert verdict_of(Score(sum(ends) / 2, *ends), sign * 10) == verdict


def test_the_interval_is_that_of_a_paired_t_test(arm):
    rng = np.random.default_rng(0)
    control = rng.uniform(0.7, 0.9, 6)  # a spread that would hide the gain, but for the pairing
    own = control + rng.normal(0.02, 0.002, 6)
    expected = np.array(ttest_rel(own, control).confidence_interval())
    for change, scale in [(0.02, 1), ("2.5%", 100 / control.mean())]:
        found = judge("gain", claim(change), arm(own.tolist()), arm(control.tolist()))
        assert found.interval[1:] == pytest.approx(scale * expected)
        assert found.verdict == "reproduced"


@pytest.mark.parametrize(
    ("own", "control", "said"),
    [
        ([0.5, 0.501], [0.4, 0.4], "neither model beats the simple baselines"),
        ([0.9, None, 0.9], [0.8, 0.8, 0.8], "some training has no such figure"),
        ([0.9, 0.7], [0.7, 0.7], "the interval is too wide"),
    ],
)
def test_a_study_that_could_not_see_the_effect_is_inconclusive(arm, own, control, said):
    line = judge("gain", claim(0.1), arm(own), arm(control)).describe()
    assert line.startswith(f"inconclusive, since {said}.")


@pytest.mark.parametrize(("change", "end"), [(0.05, "-0.01)"), ("5%", "-0.01%)")])
def test_an_interval_that_ends_just_below_zero_is_written_so(arm, change, end):
    own = [0.7872, 0.7892]  # whose mean has a margin of 0.0127
    line = judge("gain", claim(change), arm(own), arm([0.801, 0.801])).describe()
    assert line.startswith("reversed")
    assert f" to {end}" in line


def test_a_claim_on_the_long_tail_is_of_what_it_loses_beyond_the_rest(made):
    own, control = made("own", big=0.8, small=0.5), made("control", big=0.9, small=0.8)
    found = judge("tail", claim(-0.2, long_tail=True), own, control)
    assert found.differences == pytest.approx([(0.5 - 0.8) - (0.8 - 0.9)] * 3)
    without = replace(own, fairness=[changed(each, long_tail={}) for each in own.fairness])
    assert judge("tail", claim(-0.2, long_tail=True), without, control).interval is None


def params_with(**keys):
    params = Case(EXPERIMENT, DATASET, write_labelled).params()
    params["experiments"] |= {"other": {"extends": "main", "seed": 1}}
    usual = {"arm": "other", "control": "main", "metric": "Accuracy", "change": "5 %"}
    return params | {"claims": {"seeds-matter": usual | keys}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"arm": "othr"}, "no experiment 'othr'; did you mean 'other'"),
        ({"arm": "main"}, "are one experiment"),
        ({"metric": "acuracy"}, "did you mean 'accuracy'"),
        ({"change": 5}, "write five points as 0.05"),
        *(({"change": each}, "is not a change") for each in (0, "lots", "nan%", True, None)),
        ({"arm": "once"}, "the same `repeats`"),
    ],
)
def test_a_claim_that_could_not_be_judged_is_refused(tmp_path, keys, said):
    params = params_with(**keys)
    params["experiments"]["once"] = {"extends": "main", "repeats": 1}
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    with pytest.raises(InputError, match=f"claims.seeds-matter.*{said}"):
        load_params(tmp_path / "params.yaml")


@pytest.mark.parametrize("change", ["\N{MINUS SIGN}8.25%", -0.05])
def test_the_stages_get_the_claim_that_was_written(tmp_path, change):
    (tmp_path / "params.yaml").write_text(json.dumps(params_with(change=change)))
    passed_on = Params.model_validate(given(load_params(tmp_path / "params.yaml")))
    expected = (-8.25, True) if isinstance(change, str) else (-0.05, False)
    assert passed_on.claims["seeds-matter"].change == expected


def test_a_claim_about_the_gradients_pairs_the_second_half_of_each_repeat(tmp_path, capsys):
    params = params_with(metric="total_norm_p99", change=-0.5)
    stages.lay_out(tmp_path, Case(EXPERIMENT, DATASET, write_labelled), params)
    tails = {}
    for name in params["experiments"]:
        stages.run(tmp_path, "train", "diagnose", "evaluate", "release", name=name)
        histories = map(load_file, (tmp_path / "out/train" / name).rglob(HISTORY))
        tails[name] = []
        for history in histories:
            norms = np.linalg.norm([v for k, v in history.items() if "norm/" in k], axis=0)
            late = history["step"] >= EXPERIMENT["training"]["steps"] // 2
            tails[name].append(np.quantile(norms[late], 0.99))
    stages.run(tmp_path, "report")
    measured = np.mean(tails["other"]) - np.mean(tails["main"])
    assert f"Gradient norm, p99: {measured:+z.2g} (" in capsys.readouterr().out


def test_the_report_and_the_summary_judge_a_claim(tmp_path, capsys):
    params = params_with(metric="nll", change=-0.5)
    stages.lay_out(tmp_path, Case(EXPERIMENT, DATASET, write_labelled), params)
    means = {}
    for name in params["experiments"]:
        stages.run(tmp_path, "train", "diagnose", "evaluate", "release", name=name)
        means[name] = stages.read(tmp_path, f"out/evaluate/{name}/metrics.json")["nll_mean"]
    stages.run(tmp_path, "report")
    measured = f"{means['other'] - means['main']:+z.2g}"
    [line] = (each for each in capsys.readouterr().out.splitlines() if "Claim seeds-matter" in each)
    assert f"NLL: {measured} (" in line
    page = (tmp_path / "out/report/index.html").read_text()
    assert f"-0.5 {measured} " in text_of(page)
    assert "Each paired difference" in page
