"""The guarantee, checked on the real stages for every workload."""

import math
from contextlib import chdir
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy import stats

from dplib.optim.scheduled import ScheduledOptimizer
from dplib.params.training import Runtime
from dplib.privacy.clipping import ClippedSum, Clipper
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.stages.plan import planned
from dplib.stages.trained import ExperimentContext
from dplib.workloads.classification.workload import COUNTS
from dplib.workloads.common.arrays.built_in import HISTOGRAMS
from dplib.workloads.common.head import CENTRE
from dplib.workloads.common.series.config import QUANTITIES
from dplib.workloads.diffusion.paper import STATISTIC
from dplib.workloads.regression.calibration import ERRORS
from dplib.workloads.regression.model import SHARES as LABEL_SHARES
from dplib.workloads.synthesis.population import TEXTURED_SHARES
from tests.support import stages
from tests.support.workloads import OWN_MODELS, PAPER, PAPER_MODEL, WORKLOADS, Case, every_workload

CLIP_NORM = 0.5
STYLES = ["flat", "per_matrix", "automatic"]
STATISTICS = {CENTRE, STATISTIC, COUNTS, HISTOGRAMS, *TEXTURED_SHARES, *LABEL_SHARES, ERRORS}
FIXED_BOUNDS = {"bounds": dict.fromkeys(QUANTITIES, 1)}
MODELS = WORKLOADS | {"paper": Case(PAPER | {"model": PAPER_MODEL | FIXED_BOUNDS})}
MODELS |= {"own-text": OWN_MODELS["text-amounts"]}
every_model = pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)


@dataclass
class Tape:
    """What went into the mechanism and what came out, at each step."""

    sums: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    mechanism: GaussianSum | None = None
    statistics: dict = field(default_factory=dict)  # each paid one's sum, output and mechanism


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def as_double(batch):
    return {key: each.double() if each.is_floating_point() else each for key, each in batch.items()}


def record(folder, frozen=None):
    """Train and release with the key fixed and, given a tape, with its noised outputs."""
    tape, privatize = Tape(), GaussianSum.privatize

    def listen(mechanism, clipped_sum, stream):
        for name in STATISTICS & clipped_sum.keys():
            noised = privatize(mechanism, clipped_sum, stream)[name]
            output = frozen.statistics[name][1] if frozen else noised
            tape.statistics[name] = (clipped_sum[name].clone(), output, mechanism)
            return {name: output.clone()}
        tape.mechanism = mechanism
        tape.sums.append({name: each.clone() for name, each in clipped_sum.items()})
        noised = privatize(mechanism, clipped_sum, stream)
        tape.outputs.append(frozen.outputs[len(tape.outputs)] if frozen else noised)
        return {name: each.clone() for name, each in tape.outputs[-1].items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaussianSum, "privatize", listen)
        patch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(b"replay"))
        stages.run(folder, "train", "release")
    return tape


def trained_objective(folder):
    with chdir(folder):
        context = ExperimentContext(planned(), "main")
        workload = context.workload()
        return workload.objective(
            workload.from_weights(context.weights()), context.splits()["train"]
        )


@every_model
@pytest.mark.parametrize("style", STYLES)
def test_a_neighbour_replays_within_the_clip_norm_to_the_same_release(case, style, tmp_path):
    training = {"steps": 8, "batch_size": 24, "clipping": style, "clip_norm": CLIP_NORM}
    params = case.params(training=training)
    without = stages.lay_out(tmp_path / "without", case, params)
    with_one = stages.lay_out(tmp_path / "with", case, params, extreme=True)
    first = record(without)
    second = record(with_one, frozen=first)

    moves = [(flat(a) - flat(b)).norm() for a, b in zip(first.sums, second.sums, strict=True)]
    assert len(moves) == 8
    assert 0.1 * CLIP_NORM < max(moves) <= CLIP_NORM * (1 + 1e-4)
    for name, (total, *_) in first.statistics.items():
        assert 0 < (second.statistics[name][0] - total).norm() <= 1 + 1e-9

    releases = [stages.contents(folder / "release/main") for folder in (without, with_one)]
    for release in releases:
        stages.blank_identity(release)
    assert releases[0] == releases[1]


@every_model
@pytest.mark.parametrize("style", STYLES)
def test_every_tensor_gets_the_noise_that_the_statement_claims(case, style, tmp_path):
    # At this rate most batches are empty, and those get their noise too.
    params = case.params(training={"steps": 150, "batch_size": 2, "clipping": style})
    params["datasets"]["records"]["population"] = 800
    tape = record(stages.lay_out(tmp_path, case, params))
    stated, *paid = stages.read(tmp_path, "release/main/statement.json")["mechanisms"]
    assert {each["statistic"]: each["noise_multiplier"] for each in paid} == {
        name: noise.noise_multiplier * noise.bound for name, (*_, noise) in tape.statistics.items()
    }
    assert len(tape.outputs) == stated["steps"]
    assert any(not flat(each).any() for each in tape.sums)

    deviation = stated["noise_multiplier"] * stated["clip_norm"]
    divisor = stated["sample_rate"] * 800 * 0.8
    trainable = [name for name, _ in trained_objective(tmp_path).model.named_parameters()]
    for name in trainable:
        pairs = zip(tape.outputs, tape.sums, strict=True)
        noise = torch.stack([out[name] * divisor - total[name] for out, total in pairs]).double()
        ratio = noise.square().mean().sqrt() / deviation
        assert abs(ratio - 1) < 4.5 / math.sqrt(2 * noise.numel()), name
        assert len(noise.flatten(1).unique(dim=0)) == len(noise)  # never the same noise twice


@every_workload
def test_the_divisor_is_the_expected_batch_size_whatever_was_drawn(case, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "dplib.privacy.statement._TAIL", math.inf
    )  # so that this little noise may run
    params = case.params(privacy={"noise_multiplier": 0.001, "delta": 1e-6})
    params["datasets"]["records"]["budget"] = {"epsilon": 1e9, "delta": 1e-5}
    tape = record(stages.lay_out(tmp_path, case, params))
    for output, total in zip(tape.outputs, tape.sums, strict=True):
        assert flat(output) @ flat(total) / flat(total).square().sum() == pytest.approx(
            1 / 24, 0.01
        )


@every_workload
def test_the_exact_number_of_units_changes_nothing_public(case, tmp_path):
    params = case.params(
        training={"steps": 1, "batch_size": 16}, privacy={"epsilon": 3, "delta": 1e-6}
    )
    params["datasets"]["records"]["population"] = 100
    noises = set()
    for units in (99, 100, 101):
        folder = stages.lay_out(tmp_path / str(units), case, params, units=units)
        noises.add(record(folder).mechanism)
        stated, *_ = stages.read(folder, "release/main/statement.json")["mechanisms"]
        assert stated["sample_rate"] == 16 / 80
    assert [each.expected_batch_size for each in noises] == [16]


@every_model
def test_the_clipped_sum_is_that_of_a_loop_at_any_microbatch_size(case, tmp_path):
    record(stages.lay_out(tmp_path, case, extreme=True))
    objective = trained_objective(tmp_path)
    model, records = objective.model.double(), objective.records
    chosen = np.arange(len(records.unit_ids))
    batch, units = records.rows(chosen, UnitDraws(SecretStream(b"loop"), records.unit_ids))
    batch = as_double(batch)
    poisoned = [key for key in batch if batch[key].is_floating_point()][:1]  # text has none
    for key in poisoned:
        batch[key][units == 3] = math.nan

    expected = 0
    for unit in chosen[chosen != 3] if poisoned else chosen:
        loss = objective.loss_fn(model, {k: v[units == unit] for k, v in batch.items()}).mean()
        gradient = flat(dict(enumerate(torch.autograd.grad(loss, [*model.parameters()]))))
        expected += gradient * min(1, CLIP_NORM / gradient.norm())

    example_batch, ragged = as_double(records.example_batch()), objective.ragged
    clipper = Clipper(model, objective.loss_fn, example_batch, clip_norm=CLIP_NORM, ragged=ragged)
    assert clipper.path == "fast"
    for size in (1, 7, Runtime().microbatch_size):
        actual = flat(clipper(batch, units, size).gradients)
        assert (actual - expected).norm() < 1e-9 * expected.norm()


@every_workload
def test_each_unit_joins_each_step_by_a_coin_of_its_own(case, tmp_path, monkeypatch):
    drawn = []

    def listen(clipper, batch, units, size):
        drawn.append(units.unique())
        total = {name: torch.zeros_like(x) for name, x in clipper.row_loss.parameters.items()}
        by_unit = torch.zeros(len(drawn[-1]), len(total))
        return ClippedSum(total, norms=by_unit, losses=by_unit[:, 0], weights=by_unit)

    monkeypatch.setattr(Clipper, "__call__", listen)
    # Only the draws matter here, and these two would take half of the time.
    monkeypatch.setattr(SecretStream, "add_noise_by_name", lambda *_: None)
    monkeypatch.setattr(ScheduledOptimizer, "step", lambda *_: None)
    record(stages.lay_out(tmp_path, case, case.params(training={"steps": 300, "batch_size": 8})))
    stated, *_ = stages.read(tmp_path, "release/main/statement.json")["mechanisms"]
    rate, joined = stated["sample_rate"], np.zeros((300, int(torch.cat(drawn).max()) + 1))
    for step, units in enumerate(drawn):
        joined[step, units] = 1

    assert stats.binomtest(int(joined.sum()), joined.size, rate).pvalue > 1e-3
    # Shuffling fixes the size of a batch, and how often a unit is seen. Poisson fixes neither.
    for axis in (0, 1):
        variance = joined.shape[axis] * rate * (1 - rate)
        assert 0.5 < joined.sum(axis).var() / variance < 1.7


@every_workload
def test_two_trainings_never_share_their_noise(case, tmp_path, dplib):
    def released():
        stages.run(stages.prepare(tmp_path, case.params()), "train", "release")
        return (tmp_path / "release/main/model.safetensors").read_bytes()

    stages.lay_out(tmp_path, case)
    first = released()
    dplib("retrain", "main", cwd=tmp_path)  # or the paid model would come back
    assert released() != first
