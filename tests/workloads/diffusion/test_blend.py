"""The average of two forecasters, and what `blend` does to a workspace and its release."""

import shutil
from contextlib import chdir
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from torch.testing import assert_close

import dplib as api
from dplib.errors import InputError
from dplib.params.fields import parse
from dplib.params.loading import Params, load_params
from dplib.release.folder import verify
from dplib.workloads.diffusion import pretrained_files
from dplib.workloads.diffusion.blend import CAVEAT, Average, open_pinned, pin
from dplib.workloads.diffusion.config import Blend, SeriesExperiment
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.marginals import SCORES, Marginals
from dplib.workloads.diffusion.pretrained import Pretrained
from dplib.workloads.diffusion.windows import WindowShape, hide_steps
from dplib.workspace.proposal import params_text, propose
from tasks.registry import register_releases
from tasks.tracker import open_tracker
from tests.support import stages
from tests.support.chronos import save_bolt, save_chronos_2
from tests.support.workloads import QUICK, WORKLOADS, write_meters

SHAPE = WindowShape(channels=1, period=4, context=8, horizon=4)
NOISE = torch.randn(2, 1, 4, 5, generator=torch.Generator().manual_seed(0))
# A forecast, and a gap.
BATCH = hide_steps(torch.ones(2, 1, 12), torch.zeros(2), torch.arange(4) + torch.tensor([[8], [2]]))


def normal(batch, mean, deviation):
    means = mean + torch.zeros(batch["wanted"].shape)
    return Marginals(means, means[..., None] + deviation * SCORES)


def average_of(deviation=1.0, has_marginals=True, takes_covariates=False):
    """Three quarters of N(2 + the weather, deviation), and a quarter of N(10, 5)."""

    def marginals(batch):
        weather = batch["covariates"][..., 8:] if "known" in batch else 0
        return normal(batch, 2 + weather, deviation)

    def predict(batch, noise, sampling_steps):  # whose scores are not its noise
        return Prediction(marginals(batch).mean, marginals(batch).values_of(noise.flip(2)))

    own = Forecaster(predict, SHAPE, None, 1, "cpu", marginals if has_marginals else None)
    pretrained = SimpleNamespace(
        marginals=lambda batch, context: normal(batch, 10, 5), takes_covariates=takes_covariates
    )
    return Average(own, pretrained, 0.25)


def test_forecasts_are_averaged_with_their_paths_and_gaps_are_left_alone():
    average, scores = average_of(), NOISE.flip(2)
    found, (mean, paths) = average.marginals(BATCH), average.predict(BATCH, NOISE, 1)
    assert mean[:, 0, 0].tolist() == found.mean[:, 0, 0].tolist() == [4, 2]
    assert_close(found.quantiles[:, 0, 0], torch.stack([4 + 2 * SCORES, 2 + SCORES]))
    assert_close(average.predict(BATCH, NOISE, 0).mean, mean)
    assert_close(paths, torch.stack([4 + 2 * scores[0], 2 + scores[1]]))


@pytest.mark.parametrize("has_marginals", [True, False])
@pytest.mark.parametrize(
    ("history", "takes_covariates", "weight"),
    [
        ([0, 9, 3, 4, 0, 9, 3, 4], False, 0),
        ([0, 9, 3, 4, 0, 9, torch.nan, 4], False, 0),
        ([1, 1, -1, -1, 1, 0, -1, 0], False, 0.25 * 2 * (1 - 2 / 3) ** 2),
        ([1, 1, -1, -1, 1, -1, -1, 1], False, 0.25),
        ([torch.nan] * 4 + [0, 9, 3, 4], False, 0.25),
        ([0, 9, 3, 4, 0, 9, 3, 4], True, 0.25),
    ],
)
def test_bolt_counts_less_for_a_series_that_repeats_itself(
    history, takes_covariates, weight, has_marginals
):
    windows = torch.tensor([[[*history, 50.0, 0, 0, 0]], [[1.0] * 12]])
    batch = hide_steps(windows, torch.zeros(2), torch.arange(8, 12).expand(2, -1))
    average = average_of(has_marginals=has_marginals, takes_covariates=takes_covariates)
    means = average.predict(batch, NOISE, 1).mean[:, 0, 0]
    assert means.tolist() == pytest.approx([2 + 8 * weight, 4])


def test_the_paths_of_a_certain_model_take_the_spread_of_the_average():
    assert_close(average_of(deviation=0).predict(BATCH, NOISE, 1).samples[0], 4 + 1.25 * NOISE[0])


def test_the_paths_of_a_model_that_only_samples_move_with_the_mean():
    mean, paths = average_of(has_marginals=False).predict(BATCH, NOISE, 1)
    assert mean[:, 0, 0].tolist() == [4, 2]
    assert_close(paths, mean[..., None] + NOISE.flip(2))


@pytest.mark.parametrize("has_marginals", [True, False])
@pytest.mark.parametrize(("takes_covariates", "effect"), [(False, 8), (True, 6)])
def test_a_pretrained_model_without_covariates_does_not_dilute_their_effect(
    has_marginals, takes_covariates, effect
):
    batch = BATCH | {"covariates": torch.full((2, 1, 12), 8.0), "known": torch.ones(2, 1, 12) > 0}
    average = average_of(has_marginals=has_marginals, takes_covariates=takes_covariates)
    assert average.predict(batch, NOISE, 1).mean[0, 0, 0] == 4 + effect


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"blend": True}, "name a pretrained model, like amazon/"),
        ({"blend": {"weight": 0.3}}, "blend.model is required"),
        ({"blend": {"model": "m", "weight": 1}}, "less than 1"),
        (
            {"blend": "m", "model": {"preset": "paper", "scaling": {"low": [0], "high": [1]}}},
            "remove `blend`",
        ),
    ],
)
def test_a_blend_that_means_nothing_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        parse(SeriesExperiment, QUICK | {"workload": "diffusion"} | keys, "params.yaml")


@pytest.mark.parametrize(("save", "weight"), [(save_bolt, 0.3), (save_chronos_2, 0.7)])
def test_the_default_weight_follows_the_kind_of_model(save, weight, tmp_path):
    assert pin(Blend(model=str(save(tmp_path)))).weight == weight
    assert pin(Blend(model=str(tmp_path), weight=0.5)).weight == 0.5


@pytest.mark.parametrize(
    ("frequency", "given", "attacked"),
    [("1h", {}, 30), ("15min", {}, 10), ("15min", {"records": 90}, 90)],
)
def test_a_blend_attacks_fewer_long_windows_by_default(frequency, given, attacked):
    params = WORKLOADS["diffusion"].params(blend="m", evaluation={"robustness": given})
    params["datasets"]["records"]["frequency"] = frequency
    experiment = parse(Params, params, "params.yaml").experiments["main"]
    assert experiment.evaluation.robustness.records == attacked


CASE, FILE = WORKLOADS["diffusion"], "data/records.csv"
PUBLISHED = {"release": {"metrics_epsilon": 1}}


def released(folder, **keys):
    stages.prepare(folder, CASE.params(**PUBLISHED, **keys))
    stages.run(folder, "evaluate", "release")
    return folder


@pytest.fixture(scope="module")
def workspaces(tmp_path_factory):
    """One that was released without a blend, and its copy with one."""
    plain = stages.lay_out(tmp_path_factory.mktemp("plain"), CASE)
    save_bolt(plain / "bolt")
    stages.run(plain, "train")
    blended = shutil.copytree(released(plain), tmp_path_factory.mktemp("blended") / "copy")
    return plain, released(blended, blend={"model": "bolt", "weight": 0.3})


@pytest.fixture
def readings(workspaces):
    """Two meters, with a gap in the first."""
    frame = pl.read_csv(workspaces[0] / FILE).head(480)
    return frame.filter(~pl.int_range(480).is_between(200, 203))


def test_adding_a_blend_makes_a_new_release_of_the_same_paid_model(workspaces):
    plain, blended = workspaces
    for folder in ("out/plan/train", "out/fingerprint/main"):
        assert stages.contents(plain / folder) == stages.contents(blended / folder)
    stages.run(blended, "train")
    assert stages.contents(plain / "out/train") == stages.contents(blended / "out/train")
    assert stages.count_charges(plain) == stages.count_charges(blended)
    for stage in ("evaluate", "release"):
        assert stages.read(blended, f"out/plan/{stage}/main.json")["blend"]["weight"] == 0.3

    before, after = (verify(each / "release/main")[0] for each in workspaces)
    assert (before.id, before.epsilon) == (after.id, after.epsilon)
    assert {*after.not_covered} - {*before.not_covered} == {CAVEAT}
    assert before.metrics
    assert not after.metrics  # which were of other forecasts
    assert (
        "with those of `bolt`, at a weight of 0.3"
        in (blended / "release/main/README.md").read_text()
    )
    assert "blend" not in stages.read(plain, "release/main/config.json")


def test_the_evaluation_and_the_attack_are_of_the_blend(workspaces):
    before, after = (stages.read(each, "out/evaluate/main/metrics.json") for each in workspaces)
    assert before["rmse"] != after["rmse"]
    scores = stages.read(workspaces[1], "out/evaluate/main/scores.json")
    alone = scores["tasks"]["forecast"]["methods"]["unblended"]
    assert alone["pinball"]["value"] == pytest.approx(before["pinball"])
    assert before["gaps_rmse"] == after["gaps_rmse"]
    [before], [after] = (stages.read(x, "out/evaluate/main/robustness.json") for x in workspaces)
    assert after["clean"]["value"] != before["clean"]["value"]
    assert not after["reason"]


def test_a_release_forecasts_the_weighted_mean_and_fills_gaps_alone(
    workspaces, readings, monkeypatch
):
    monkeypatch.chdir(workspaces[1])
    plain, blended = (api.load(each / "release/main") for each in workspaces)
    last = readings.tail(240)
    context = stages.read(workspaces[0], "release/main/config.json")["shape"]["context"]
    window = torch.cat([torch.full([context], torch.nan), last["kwh"].to_torch().float()])
    window = torch.cat([window[-context:], torch.zeros(24)])[None, None]
    batch = hide_steps(window, torch.zeros(1), context + torch.arange(24)[None])
    theirs = Pretrained.open("bolt").marginals(batch, context).mean[0, 0]
    ours, found = (each.predict(last)["mean"].to_torch() for each in (plain, blended))
    history = last.tail(context)["kwh"].to_numpy()
    later, earlier = history[24:] - history.mean(), history[:-24] - history.mean()
    unlike = ((later - earlier) ** 2).sum() / (later**2 + earlier**2).sum()
    weight = 0.3 * min(2 * float(unlike) ** 2, 1)
    assert_close(found, ours.lerp(theirs, weight).clamp(min=0), atol=1e-4, rtol=1e-4)
    assert (found - ours).abs().max() > 0.01

    monkeypatch.setattr(pretrained_files, "find_spec", lambda name: None)
    assert blended.predict(readings, task="impute").equals(plain.predict(readings, task="impute"))
    with pytest.raises(InputError, match=r"install the extra dplib-pipeline\[forecast\]"):
        blended.predict(readings)


def test_a_release_takes_only_the_weights_that_it_pinned(
    workspaces, readings, tmp_path, monkeypatch
):
    release = api.load(workspaces[1] / "release/main")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bolt").mkdir()
    with pytest.raises(InputError, match="set DPLIB_PRETRAINED_FORECASTER to a folder"):
        release.predict(readings)
    save_bolt(tmp_path / "bolt", seed=1)
    with pytest.raises(InputError, match="not those that the release was made with"):
        release.predict(readings)
    monkeypatch.setenv(pretrained_files.VARIABLE, str(workspaces[0] / "bolt"))
    assert release.predict(readings)["mean"].is_not_null().sum() == 48


def test_a_release_does_not_show_where_the_machines_default_model_lies(workspaces, monkeypatch):
    monkeypatch.setenv(pretrained_files.VARIABLE, folder := str(workspaces[0] / "bolt"))
    pinned = pin(Blend(model=folder))
    assert "/" not in pinned.model_dump_json()
    assert open_pinned(pinned.model, pinned.revision, pinned.sha256).name == "bolt"


def test_a_model_of_the_hub_is_pinned_by_its_commit(workspaces, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, first, second = tmp_path / "models--maker--bolt", "a" * 40, "b" * 40
    (cached / "refs").mkdir(parents=True)
    for seed, commit in enumerate((first, second)):
        save_bolt(cached / "snapshots" / commit, seed)
    (cached / "refs/main").write_text(first)
    pinned = pin(Blend(model="maker/bolt"))
    (cached / "refs/main").write_text(second)
    assert (pinned.revision, pin(Blend(model="maker/bolt")).revision) == (first, second)
    assert open_pinned(pinned.model, pinned.revision, pinned.sha256).name == "maker/bolt"
    with pytest.raises(InputError, match="The hub is needed at first use"):
        pin(Blend(model="maker/other"))


def test_a_blend_that_cannot_be_opened_is_refused_before_any_charge(tmp_path):
    stages.lay_out(tmp_path, CASE, CASE.params(blend="data"))
    with pytest.raises(InputError, match="Or remove `blend`"):
        stages.run(tmp_path, "train")
    assert stages.count_charges(tmp_path) == 0


def test_a_registered_version_asks_for_the_extra_once_it_blends(workspaces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stages.provide_tracker(tmp_path / "mlflow.db")
    for workspace, extra in zip(workspaces, ("", "[forecast]"), strict=True):
        shutil.copytree(workspace / "release", "release", dirs_exist_ok=True)
        with open_tracker() as tracker:
            register_releases(tracker, ["main"], {})
        [requirements] = tmp_path.rglob("requirements.txt")
        assert f"dplib-pipeline{extra}==" in requirements.read_text()
    assert "chronos-forecasting==" in requirements.read_text()


def test_init_proposes_a_blend_only_where_it_can_be_made(workspaces, tmp_path, monkeypatch):
    write_meters(tmp_path / "meters.csv", units=12)

    def proposed():
        text = params_text(propose(str(tmp_path / "meters.csv"), {"population": 12}, None), True)
        (tmp_path / "params.yaml").write_text(text)
        with chdir(tmp_path):
            return load_params(tmp_path / "params.yaml").experiments["main"].blend, text

    monkeypatch.setenv(pretrained_files.VARIABLE, bolt := str(workspaces[0] / "bolt"))
    assert proposed()[0].model == bolt
    monkeypatch.setattr(pretrained_files, "find_spec", lambda name: None)
    blend, text = proposed()
    assert blend is None
    assert "needs the extra dplib-pipeline[forecast]" in text
