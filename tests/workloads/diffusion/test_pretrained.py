"""The zero-shot forecaster, against Chronos's own pipelines and known distributions."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close

from dplib.errors import InputError
from dplib.workloads.diffusion import pretrained_files
from dplib.workloads.diffusion.marginals import LEVELS
from dplib.workloads.diffusion.pretrained import (
    Pretrained,
    _with_tails,
    are_forecasts,
    open_default,
)
from dplib.workloads.diffusion.windows import hide_steps
from tests.support.chronos import save_bolt, save_chronos_2

DECILES = slice(2, 11)  # of LEVELS


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    savers = {"bolt": save_bolt, "chronos-2": save_chronos_2}
    return {name: str(save(tmp_path_factory.mktemp(name))) for name, save in savers.items()}


def windows_of(context=100, horizon=24, channels=2):
    """Three rows: a whole one, one with gaps, and one with a short history."""
    shape = (3, channels, context + horizon)
    windows = 5 + 3 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
    windows[1, :, 40:75], windows[2, :, : context - 30] = torch.nan, torch.nan
    return windows


def forecasts(windows, context=100):
    positions = torch.arange(context, windows.shape[2]).expand(len(windows), -1)
    return hide_steps(windows, torch.zeros(len(windows), dtype=torch.long), positions)


@pytest.mark.parametrize(("context", "horizon"), [(100, 24), (300, 24), (150, 70)])
def test_bolt_gives_the_deciles_of_its_own_pipeline(folders, context, horizon):
    from chronos import ChronosBoltPipeline

    windows = windows_of(context, horizon)
    found = Pretrained.open(folders["bolt"]).marginals(forecasts(windows, context), context)
    pipeline = ChronosBoltPipeline.from_pretrained(folders["bolt"])
    history = windows[..., :context].flatten(0, 1)
    # Past its horizon of 32, the earlier steps of the forecast count as a gap.
    gapped = [F.pad(history, (0, gap), value=torch.nan) for gap in range(0, horizon, 32)]
    expected = torch.cat([pipeline.predict(each) for each in gapped], 2)[..., :horizon]
    expected = expected.mT.sort().values
    assert_close(found.quantiles[..., DECILES].flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


def test_chronos_2_reads_channels_and_covariates_as_its_own_pipeline_does(folders):
    from chronos import Chronos2Pipeline

    windows, weather = windows_of(), windows_of(channels=3)[:1, 2:].expand(3, -1, -1) * 4
    batch = forecasts(windows) | {"covariates": weather, "known": weather.isfinite()}
    found = Pretrained.open(folders["chronos-2"]).marginals(batch, 100)
    inputs = [
        {
            "target": row[:, :100],
            "past_covariates": {"weather": known[0, :100]},
            "future_covariates": {"weather": known[0, 100:]},
        }
        for row, known in zip(windows, weather, strict=True)
    ]
    expected = torch.stack(
        Chronos2Pipeline.from_pretrained(folders["chronos-2"]).predict(inputs, 24)
    )
    at_levels = [0, 1, *range(2, 19, 2), 19, 20]
    assert_close(found.quantiles, expected.mT.sort().values[..., at_levels], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["bolt", "chronos-2"])
@pytest.mark.parametrize("other", [3e38, torch.nan, 0.0])
def test_a_row_is_answered_alike_beside_any_other(folders, name, other):
    model, windows = Pretrained.open(folders[name]), windows_of()
    windows[0, :, ::2] = other
    windows[0, :, 1::2] = -other
    beside, alone = (model.marginals(forecasts(each), 100) for each in (windows, windows[2:]))
    assert_close(beside.quantiles[2:], alone.quantiles, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["bolt", "chronos-2"])
def test_a_flat_history_stays_flat_and_gaps_leave_a_finite_gradient(folders, name):
    windows = windows_of()
    windows[0] = 0.7
    batch = forecasts(windows)
    found = Pretrained.open(folders[name]).marginals(
        batch | {"values": batch["values"].requires_grad_()}, 100
    )
    assert_close(found.quantiles[0], torch.full_like(found.quantiles[0], 0.7))
    [gradient] = torch.autograd.grad(found.mean.square().sum(), batch["values"])
    assert gradient.isfinite().all()
    assert gradient[1:][batch["observed"][1:]].all()


@pytest.mark.parametrize("law", [stats.expon(), stats.norm(3), stats.lognorm(0.7)])
def test_deciles_give_the_mean_and_the_outer_levels_of_a_known_law(law):
    levels = torch.arange(1, 10) / 10
    mean, quantiles = _with_tails(torch.tensor(law.ppf(levels)).float(), levels)
    assert mean.item() == pytest.approx(law.mean(), rel=0.02)
    assert quantiles[1:-1].tolist() == pytest.approx(law.ppf(LEVELS[1:-1]), abs=0.15 * law.std())
    assert law.cdf(quantiles[-2]) == pytest.approx(0.95, abs=0.01)


def test_only_rows_that_hide_their_end_are_forecasts():
    positions = torch.stack([torch.arange(100, 124), torch.arange(10, 34), torch.arange(90, 114)])
    windows = windows_of()
    windows[2, :, 114:] = torch.nan
    batch = hide_steps(windows, torch.zeros(3, dtype=torch.long), positions)
    assert are_forecasts(batch, 100).tolist() == [True, False, False]


def test_another_kind_of_model_or_a_missing_file_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["bolt"], tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    with pytest.raises(InputError, match="not a Chronos-Bolt or Chronos-2"):
        Pretrained.open(str(folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"or a folder with its config\.json"):
        Pretrained.open(str(folder))


def test_the_baseline_is_left_out_where_it_cannot_be_had(folders, tmp_path, monkeypatch):
    assert open_default() is None  # turned off for the tests
    monkeypatch.setenv(pretrained_files.VARIABLE, str(tmp_path))
    assert open_default() is None
    monkeypatch.setenv(pretrained_files.VARIABLE, folders["bolt"])
    assert open_default().name == folders["bolt"]
    monkeypatch.setattr(pretrained_files, "find_spec", lambda name: None)
    assert open_default() is None
    with pytest.raises(InputError, match=r"dplib-pipeline\[forecast\]"):
        Pretrained.open(folders["bolt"])
