"""What the report says of a bounded arm against its vanilla twin."""

from types import SimpleNamespace

import pytest
from scipy.stats import ttest_rel

from dplib.workloads.diffusion.bounds_study import Pair, _change
from dplib.workloads.diffusion.results import RMSE


def change(bounded, vanilla):
    scores = (SimpleNamespace(repeats=[{"rmse": x} for x in each]) for each in (bounded, vanilla))
    return _change(Pair(*(SimpleNamespace(scores=each) for each in scores)), RMSE)


@pytest.mark.parametrize(("shift", "style"), [(0.024, None), (0.026, "clear"), (-0.026, "clear")])
def test_a_change_has_the_interval_of_a_paired_t_test(shift, style):
    vanilla = (1.0, 2.0, 3.0)
    bounded = [each + shift + (each - 2) / 100 for each in vanilla]
    low, high = (50 * end for end in ttest_rel(bounded, vanilla).confidence_interval())
    cell = change(bounded, vanilla)
    assert cell.text == f"{50 * shift:+.1f}%"
    assert [*cell.notes[0]] == [f"{low:+z.1f} to {high:+z.1f}", style]


def test_one_pair_has_no_interval_and_a_diverged_repeat_no_change():
    assert change([1.1], [1.0]).notes == ["one pair"]
    assert change([1.1, None], [1.0, 1.0]).text == "n/a"
