"""The guarantee for one long series, checked on the real stages."""

import json
import math
import shutil
from contextlib import chdir
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

from dplib.errors import InputError
from dplib.params.fields import parse
from dplib.params.loading import Params
from dplib.release.folder import verify
from dplib.stages import train
from dplib.stages.decision import Decision
from dplib.stages.plan import planned
from dplib.stages.planning import Training
from dplib.workspace.ledgers import open_ledger
from tests.pipeline.test_guarantee import flat, record
from tests.support import stages
from tests.support.workloads import PAPER_MODEL, QUICK, Case, write_csv

START, DAYS, CLIP_NORM, STEPS = datetime(2024, 1, 1), 24, 0.01, 20
SERIES = {
    "kind": "series",
    "path": "data/records.csv",
    "time": "time",
    "values": ["kw"],
    "aggregate": "mean",
    "interval": "30min",
    "split": {"train_start": "2024-01-01", "train_end": "2024-01-19"},
    "budget": {"epsilon": 100, "delta": 1e-4},
}
WINDOWS = {"interval": None, "population": 500, "split": {"train_end": "2024-01-19"}}
EXPERIMENT = QUICK | {
    "workload": "diffusion",
    "privacy": {"epsilon": 3, "delta": 1e-6},
    "windows": {"context": "1d", "horizon": "1d", "per_unit": 1},
    "pretraining": "none",
    "training": {"steps": STEPS, "clip_norm": CLIP_NORM},
}
# In half-hours. The day touches 25 hourly steps, and the first day is followed by an outage.
DAY, FIRST_DAY, OUTAGE = slice(431, 479), slice(0, 48), slice(48, 200)


def write_series(path, span=DAY, value=None):
    values = 1 + np.sin(np.arange(48 * DAYS) * math.pi / 24)
    values += np.random.default_rng(0).random(len(values))
    values[OUTAGE] = np.nan
    if value is not None:
        values[span] = value
    times = (START + timedelta(minutes=30 * step) for step in range(len(values)))
    rows = ([str(t), f"{x:.3f}"] for t, x in zip(times, values, strict=True) if not np.isnan(x))
    write_csv(path, rows, "time,kw")


CASE = Case(EXPERIMENT, SERIES, write_series)


def params_of(data=None, **keys):
    params = CASE.params(**keys)
    merged = SERIES | (data or {})
    params["datasets"]["records"] = {k: v for k, v in merged.items() if v is not None}
    return params


def charges(folder):
    with chdir(folder):
        return open_ledger(planned()).charges()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("series"), CASE, value=1e4)
    return folder, record(folder)


def moves(first, second):
    pairs = zip(first.sums, second.sums, strict=True)
    return [float((flat(a) - flat(b)).norm()) / CLIP_NORM for a, b in pairs]


def release_of(folder):
    release = stages.contents(folder / "release/main")
    unstamped = {"id": None, "created": None}
    return release | {"statement.json": json.loads(release["statement.json"]) | unstamped}


@pytest.mark.parametrize("value", [-1e4, 1e30], ids=["opposite", "overflow"])
def test_another_day_replays_within_two_clip_norms_to_the_same_release(trained, value, tmp_path):
    folder, first = trained
    moved = moves(first, record(stages.lay_out(tmp_path, CASE, value=value), frozen=first))
    assert 0.5 < max(moved) <= 2 * (1 + 1e-4)
    if value == -1e4:  # which noise for one clip norm would not hide
        assert max(moved) > 1.5
    assert release_of(folder) == release_of(tmp_path)


def test_a_missing_first_day_moves_no_other_tile(tmp_path):
    whole = stages.lay_out(tmp_path / "whole", CASE)
    late = stages.lay_out(tmp_path / "late", CASE, span=FIRST_DAY, value=np.nan)
    first = record(whole)
    moved = moves(first, record(late, frozen=first))
    # Without that day its tile has no reading, so the tile's gradient is all that can go.
    assert 0 < max(moved) <= 1 + 1e-4
    assert release_of(whole) == release_of(late)


def test_the_noise_that_ran_gives_the_stated_epsilon(trained):
    folder, tape = trained
    divisor = (18 * 24 - 48 + 1) / (48 + 24)  # the windows of the period, over their spacing
    pairs = zip(tape.outputs, tape.sums, strict=True)
    noise = torch.cat([flat(output) * divisor - flat(total) for output, total in pairs])
    multiplier = float(noise.std()) / (2 * CLIP_NORM)
    statement = stages.read(folder, "release/main/statement.json")
    [entry] = statement["mechanisms"]
    assert (entry["sample_rate"], entry["steps"]) == (1, len(tape.outputs))
    assert entry["noise_multiplier"] == pytest.approx(multiplier, rel=5 / math.sqrt(2 * len(noise)))
    assert tape.mechanism.expected_batch_size == pytest.approx(divisor)
    accountant = PLDAccountant().compose(GaussianDpEvent(entry["noise_multiplier"]), STEPS)
    assert statement["epsilon"] == pytest.approx(accountant.get_epsilon(1e-6), abs=2e-3)


def test_the_release_and_the_plan_name_the_span(trained, dplib):
    folder, _ = trained
    statement, _ = verify(folder / "release/main")
    assert (statement.unit, statement.adjacency) == ("span of 1 day", "replace_span")
    assert (statement.span_hours, statement.population) == (24, None)
    card = (folder / "release/main/README.md").read_text()
    assert "any 24 consecutive hours" in card
    assert "Adding or removing" not in card
    assert "each span of 1 day" in dplib("plan", cwd=folder)


@pytest.mark.parametrize(
    ("changes", "entry"),
    [
        ({"adjacency": "add_or_remove"}, {}),
        ({"adjacency": "add_or_remove", "span_hours": None}, {}),
        ({"span_hours": 168}, {}),
        ({"span_hours": 168, "unit": "span of 7 days"}, {}),
        ({}, {"noise_multiplier": 0.5}),
        ({}, {"noise_multiplier": 2}),
        ({}, {"sample_rate": 0.5}),
    ],
    ids=str,
)
def test_verify_fails_on_another_adjacency_span_or_noise(trained, changes, entry, tmp_path):
    release = shutil.copytree(trained[0] / "release/main", tmp_path / "release")
    statement = stages.read(release, "statement.json") | changes
    for key, factor in entry.items():
        statement["mechanisms"][0][key] *= factor
    (release / "statement.json").write_text(json.dumps(statement))
    with pytest.raises(InputError):
        verify(release)


def test_another_span_is_another_training_and_another_unit_of_the_ledger(tmp_path):
    quick = {"training": {"steps": 1}}
    stages.run(stages.lay_out(tmp_path, CASE, params_of(**quick)), "train")
    stages.prepare(tmp_path, params_of({"span": "36h"}, **quick))
    with pytest.raises(InputError, match=r"each span of 1 day.*each span of 36 hours"):
        stages.run(tmp_path, "train")
    assert len(charges(tmp_path)) == 1


def test_a_model_that_was_paid_for_on_windows_is_kept_but_no_other_is_trained(tmp_path):
    old = params_of(WINDOWS, training={"steps": 2})
    stages.lay_out(tmp_path, CASE, old)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decision, "_refuse_windows", lambda *_: None)
        patch.setattr(train, "Training", partial(Training, has_earlier_defaults=True))
        stages.run(tmp_path, "train")
    run = stages.read(tmp_path, "out/train/main/run.json")
    assert "tiles" not in run["config"]
    assert (run["config"]["model"]["depth"], run["training"]["learning_rate"]) == (1, 0.01)

    stages.run(tmp_path, "train", "release")
    statement, _ = verify(tmp_path / "release/main")
    assert (statement.id, statement.unit) == (run["id"], "window")
    stages.prepare(tmp_path, params_of(WINDOWS, training={"steps": 3}))
    with pytest.raises(InputError, match="would protect a window"):
        stages.run(tmp_path, "train")
    stages.prepare(tmp_path, params_of())
    with pytest.raises(InputError, match="relate-units"):
        stages.run(tmp_path, "train")
    assert len(charges(tmp_path)) == 1


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ({"split": {"train_end": "2024-01-19"}}, {}, "declare the period"),
        ({"interval": None}, {}, "needs `interval`"),
        ({"cumulative": True, "aggregate": "sum"}, {}, "negative: keep"),
        ({"span": "23h"}, {}, "at least a day"),
        (WINDOWS | {"span": "2d"}, {}, "declare the period"),
        ({}, {"release": {"metrics_epsilon": 1}}, "metrics_epsilon"),
        ({}, {"model": PAPER_MODEL}, "public `mean` and `deviation`"),
        ({}, {"windows": {"stride": "2h"}}, "windows.stride"),
        ({}, {"training": {"batch_size": 8}}, "training.batch_size"),
        ({}, {"windows": {"context": "18d"}}, "shorter than one window"),
    ],
)
def test_what_would_not_hold_for_a_span_is_refused_with_the_settings(data, keys, message):
    with pytest.raises(InputError, match=message):
        parse(Params, params_of(data, **keys), "params.yaml")
