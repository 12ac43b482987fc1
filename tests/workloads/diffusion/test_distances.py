import math

import numpy as np
import pytest
import torch
from scipy.signal import periodogram
from sklearn import metrics

from dplib.workloads.diffusion.metrics import NAMES, distances
from dplib.workloads.diffusion.windows import hide_masked, hide_steps

ROWS, LENGTH, HIDDEN = 20, 16, 5
SCALE = torch.tensor([[2.0], [0.5]], dtype=torch.float64)
STARTS = torch.zeros(ROWS, dtype=torch.long)


def windows(seed):
    normal = torch.randn(ROWS, 2, LENGTH, generator=torch.Generator().manual_seed(seed))
    return torch.tensor([[30.0], [-9.0]]) + SCALE * normal


def scored(said, true):
    """The last steps, which the two kinds of mask should score alike."""
    steps = torch.arange(LENGTH).expand(ROWS, -1)
    ours = distances(said[..., -HIDDEN:], hide_steps(true, STARTS, steps[:, -HIDDEN:]), SCALE)
    papers = distances(said, hide_masked(true, STARTS, steps >= LENGTH - HIDDEN), SCALE)
    assert ours == pytest.approx(papers)
    return ours


def test_each_distance_is_its_slow_obvious_version():
    true = windows(0)
    said = torch.cat([true[..., :-HIDDEN], (0.6 * true + 0.41 * windows(1))[..., -HIDDEN:]], 2)
    raw_said, raw_true = (each[..., -HIDDEN:].mT.reshape(-1, 2).numpy() for each in (said, true))
    x, y = ((each - raw_true.mean(0)) / SCALE.numpy().T for each in (raw_said, raw_true))
    r2 = metrics.r2_score(y, x, multioutput="variance_weighted")
    x, y = np.sort(x, axis=None), np.sort(y, axis=None)
    both = np.append(x, y)
    q, p = (np.histogram(each, 50, (both.min(), both.max()))[0] for each in (x, y))
    smooth_q, smooth_p = ((each + 0.5) / (len(x) + 25) for each in (q, p))
    js = sum(n * math.log2(2 * n / (a + b)) for a, b in zip(p, q, strict=True) for n in (a, b) if n)
    gamma = 1 / (2 * y.var())
    xx, yy, xy = (
        metrics.pairwise.rbf_kernel(a[:, None], b[:, None], gamma).mean()
        for a, b in ((x, x), (y, y), (x, y))
    )
    one, other = (
        periodogram(each.numpy(), return_onesided=False)[1][..., 1 : LENGTH // 2 + 1]
        for each in (said, true)
    )
    gaps = one / one.sum(2, keepdims=True) - other / other.sum(2, keepdims=True)
    expected = {
        "mape": 100 * metrics.mean_absolute_percentage_error(raw_true, raw_said),
        "r2": r2,
        "kl": (smooth_p * np.log(smooth_p / smooth_q)).sum(),
        "js": math.sqrt(js / (2 * len(x))),
        "wasserstein": np.abs(x - y).mean(),
        "ks": max(abs((x <= at).mean() - (y <= at).mean()) for at in both),
        "mmd": pytest.approx(xx + yy - 2 * xy, rel=0.05),  # ours is on interpolated quantiles
        "spectral": np.square(gaps).mean(),
    }
    found = scored(said, true)
    assert found.pop("mmd") == expected.pop("mmd")
    assert found == pytest.approx(expected)


def test_the_truth_is_at_no_distance_from_itself():
    assert scored(windows(0), windows(0)) == pytest.approx(dict.fromkeys(NAMES, 0) | {"r2": 1})


def test_a_prediction_far_away_is_at_the_largest_distances():
    found = scored(windows(0) + 1000 * SCALE, windows(0))
    assert [found[key] for key in ("js", "ks", "wasserstein")] == pytest.approx([1, 1, 1000])
    assert found["kl"] > 1


def test_mape_divides_by_at_least_a_tenth_of_the_deviation():
    true = torch.zeros(ROWS, 2, LENGTH)
    true[::2] = 4  # so the deviation is 2
    assert scored(true + 1, true)["mape"] == pytest.approx(100 * (1 / 4 + 1 / 0.2) / 2)


def test_with_missing_readings_only_mape_depends_on_the_level():
    said, true = windows(1), windows(0)
    true[:, :, [3, -2]] = torch.nan
    low, high = (scored(said + level, true + level) | {"mape": 0} for level in (0, 1000))
    assert high == pytest.approx(low)


def test_a_figure_that_has_no_value_is_none():
    assert scored(windows(0) * math.nan, windows(0)) == dict.fromkeys(NAMES)
    flat = scored(windows(0), torch.zeros(ROWS, 2, LENGTH))
    assert [key for key in NAMES if flat[key] is None] == ["mape", "r2", "mmd"]
