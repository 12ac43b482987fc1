"""What the report says of a bounded arm against its vanilla twin."""

from types import SimpleNamespace

import pytest

from dplib.workloads.diffusion.bounds_study import Pair


def arm(*errors):
    return SimpleNamespace(scores=SimpleNamespace(repeats=[{"rmse": each} for each in errors]))


# With two degrees of freedom, t must pass 4.30: the mean must pass 2.48 deviations.
@pytest.mark.parametrize(("percent", "clear"), [(2.4, False), (2.6, True), (-2.6, True)])
def test_a_change_is_clear_only_beyond_students_limit(percent, clear):
    vanilla = (1.0, 2.0, 4.0)
    bounded = (each * (1 + (percent + n - 1) / 100) for n, each in enumerate(vanilla))
    pair = Pair(arm(*bounded), arm(*vanilla))
    assert pair.change("rmse")[:3] == pytest.approx((percent, percent - 1, percent + 1))
    assert pair.is_clear("rmse") == clear
