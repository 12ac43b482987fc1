import json
import math

import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from dplib.evaluation import diagnostics
from dplib.evaluation.diagnostics import summarize_blocks
from dplib.optim.muon import orthogonalize
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.training.checkpoints import load_state_dict, state_dict
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes

PRIVACY = Privacy(noise_multiplier=2, delta=1e-5)
# Each unit's gradient norm in the hidden matrix and in the rest. The last counts as zero.
PULLS = torch.tensor([[0.1, 0.0], [0.8, 0.0], [0.6, 0.6], [3.0, 4.0], [math.nan, 1.0]])


def trainer_of(model, loss, x, privacy=PRIVACY, **settings):
    training = Training(**{"steps": 4, "batch_size": len(x), "clip_norm": 1} | settings)
    objective = Objective(model, loss, TensorRecords({"x": x}, None))
    plan = plan_training(privacy, training, len(x))
    return Trainer(objective, plan, Runtime(device="cpu"), SecretStream(b"test"))


def pulled(pulls=PULLS, **settings):
    def loss(model, batch):
        x, first = batch["x"], torch.eye(2)[:1].expand(len(batch["x"]), -1)
        return x[:, 0] * model[0](first)[:, 0] + x[:, 1] * model[1](first)[:, 0]

    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    trainer = trainer_of(model, loss, pulls, **settings)
    trainer.run()
    return trainer


def deep(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(70, 70) for _ in range(9)))
    return trainer_of(model, lambda m, b: m(b["x"]).square().sum(1), torch.randn(6, 70), **settings)


def summary(trainer):
    stored = safetensors.numpy.load(to_bytes(trainer.block_history.arrays()))
    return json.loads(json.dumps(summarize_blocks(stored).model_dump(), allow_nan=False))


def test_block_figures_match_a_case_worked_on_paper():
    figures = summary(pulled(clipping="per_matrix"))
    hidden, other = figures["blocks"]
    assert (hidden["name"], other["name"], figures["spectra"]) == ("0.weight", "other", [])
    norms = [block[key] for block in (hidden, other) for key in ("norm_p50", "norm_p95")]
    assert norms == pytest.approx([0.6, 3, 0, 4], rel=0.022)
    assert (hidden["clip_rate"], other["clip_rate"]) == (0.5, 0.25)
    share, noise = 0.5**0.5, 2 * 1.879971  # the mean norm of four standard normals
    assert hidden["signal_to_noise"] == pytest.approx((0.7 + 2 * share) / noise, rel=1e-5)
    assert other["signal_to_noise"] == pytest.approx((0.6 + share) / noise, rel=1e-5)


@pytest.mark.parametrize(
    ("clipping", "rate", "lost"),
    [
        ("flat", 0.25, 1 - 1 / 5),
        ("per_matrix", 0.5, (1 - 0.5**0.5 / 0.8) + (1 - 1 / 5)),
        ("automatic", 0.25, 1 - 1 / 5.01),
    ],
)
def test_the_clip_rate_and_severity_are_those_of_the_style(clipping, rate, lost):
    history = safetensors.numpy.load(to_bytes(pulled(clipping=clipping).history.columns()))
    figures = diagnostics.summarize(history, clip_norm=1.0)
    assert (figures["clip_rate"], figures["clip_severity"]) == pytest.approx((rate, lost / 4))


def test_what_was_not_measured_is_none():
    [block, _] = summary(pulled(privacy=None))["blocks"]
    assert block["norm_p95"] == pytest.approx(3, rel=0.022)
    assert block["clip_rate"] is block["signal_to_noise"] is None
    [block, _] = summary(pulled(PULLS[-1:]))["blocks"]
    assert block["norm_p50"] is block["clip_rate"] is None


def test_spectra_span_the_depth_and_the_ranks():
    trainer = deep(optimizer="muon")
    trainer.run()
    spectra = summary(trainer)["spectra"]
    assert [each["name"] for each in spectra] == [f"{n}.weight" for n in (0, 1, 3, 4, 6, 7)]
    momentum = trainer.optimizer.muon.momenta["7.weight"]
    before = torch.linalg.svdvals(momentum / max(1, momentum.norm()))
    after = torch.linalg.svdvals(orthogonalize(momentum[None], trainer.optimizer.training.muon)[0])
    for got, expected in ((spectra[-1]["before"], before), (spectra[-1]["after"], after)):
        assert len(got) == 64
        assert [got[0], got[-1]] == pytest.approx(expected[[0, -1]].tolist(), abs=1e-4)


def test_diagnostics_survive_a_checkpoint_and_do_not_grow():
    whole, resumed = deep(optimizer="muon_bc"), deep(optimizer="muon_bc")
    size = len(to_bytes(whole.block_history.arrays()))
    for _ in range(3):
        whole.step()
    load_state_dict(resumed, safetensors.torch.load(to_bytes(state_dict(whole))))
    whole.run()
    resumed.run()
    assert summary(whole) == summary(resumed)
    assert len(to_bytes(whole.block_history.arrays())) == size
