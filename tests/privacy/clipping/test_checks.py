"""What is refused, what goes to the loop, and what the checks leave behind."""

import copy
import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dplib.errors import InputError
from dplib.privacy.clipping import Clipper, clipped_sum, stand_in_like
from tests.privacy.clipping import models
from tests.privacy.clipping.models import ROWS, WIDTH, Net, bare, linear, sequences, squares
from tests.privacy.clipping.reference import reference_sum, relative_error


def around(middle):
    return nn.Sequential(linear(), Net(lambda _, x: middle(x)), linear()).double()


def make(model, loss=squares, batch=None):
    return Clipper(model, loss, stand_in_like(batch or sequences()), clip_norm=0.1)


def assert_exact(clipper, model, batch, loss=squares):
    assert relative_error(clipper(batch).gradients, reference_sum(model, loss, batch, 0.1)) < 1e-9


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(5), nn.BatchNorm1d(5, track_running_stats=False).eval()]
)
def test_batch_norm_is_refused_with_its_name_and_a_remedy(norm):
    with pytest.raises(InputError, match=r"norm \(BatchNorm1d\).*GroupNorm"):
        make(Net(lambda m, x: m.norm(x), norm=norm).double())


def test_batch_norm_is_refused_when_training_starts_later():
    model = nn.Sequential(linear(), nn.BatchNorm1d(5)).double().eval()
    clipper = make(model)
    model.train()
    with pytest.raises(InputError, match="BatchNorm1d"):
        clipper(sequences())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x - x.mean(0).detach(),
        lambda x: x / x.abs().max(),
        lambda x: x + x.flip(0),
        lambda x: x.cumsum(0),
        lambda x: x * len(x),
        lambda x: x + torch.arange(len(x))[:, None, None],
        lambda x: x + x[torch.randperm(len(x))],
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_a_layer_that_mixes_rows_is_refused(mix):
    with pytest.raises(InputError, match=r"rest of the batch, through (1 \(Net\)|loss_fn)"):
        make(around(mix))


def test_the_mixing_layer_is_named_even_behind_a_zero_gate():
    mix = Net(lambda _, x: x - x.mean(0))
    model = Net(lambda m, x: x + m.gate * m.mix(x), gate=nn.Parameter(torch.zeros(1)), mix=mix)
    with pytest.raises(InputError, match=r"through mix \(Net\)"):
        make(model.double())


def test_attention_across_the_batch_is_refused():
    model = Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(WIDTH, 2, dropout=0.5))
    with pytest.raises(InputError, match="rest of the batch"):
        make(model.double())


def contrastive(model, batch):
    codes = model(batch["x"]).flatten(1)
    return F.cross_entropy(codes @ codes.T, torch.arange(len(codes)), reduction="none")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (contrastive, "through loss_fn"),
        (lambda m, b: squares(m, b) / len(b["x"]), "through loss_fn"),
        (lambda m, b: squares(m, b).mean().expand(len(b["x"])), "through loss_fn"),
        (lambda m, b: squares(m, b).mean(), "one loss per row"),
        (lambda m, b: m(b["x"]).flatten(), "one loss per row"),
        (lambda m, b: squares(m, b).tolist(), "floating-point tensor"),
        (lambda m, b: squares(m, b) * np.random.default_rng().random(), "other than torch's"),
        (lambda m, b: m(b["x"]).squeeze().sum((1, 2)), "one row"),
        (lambda m, b: checkpoint(m, m(b["x"]), use_reentrant=True).sum((1, 2)), "reentrant"),
    ],
)
def test_an_unusable_loss_is_refused(loss, message):
    with pytest.raises(InputError, match=message):
        make(linear().double(), loss)


def remembering(store):
    def forward(model, x):
        store(model, x.detach())
        return model.a(x)

    model = Net(forward, a=linear(), frozen=nn.Parameter(torch.zeros(()), requires_grad=False))
    model.register_buffer("seen", torch.zeros(()))
    return model.double()


@pytest.mark.parametrize(
    "model",
    [
        remembering(lambda m, x: m.seen.add_(x.sum())),
        remembering(lambda m, x: m.seen.data.copy_(x.max())),
        remembering(lambda m, x: setattr(m, "seen", x.mean())),
        remembering(lambda m, x: m.register_buffer("new", x)),
        nn.Sequential(linear(), nn.InstanceNorm1d(5, track_running_stats=True)).double(),
    ],
)
def test_a_buffer_that_the_forward_pass_changes_is_refused_and_put_back(model):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match="changes buffer"):
        make(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_parameter_that_the_forward_pass_changes_is_refused():
    with pytest.raises(InputError, match="changes parameter frozen"):
        make(remembering(lambda m, x: m.frozen.data.add_(1e-9 * x.sum())))
    with pytest.raises(InputError, match="max_norm=None"):
        make(nn.Embedding(models.VOCABULARY, 2, max_norm=1), batch=models.ids())


@pytest.mark.parametrize(
    ("start", "update", "message"),
    [
        (torch.tensor(9.0), lambda top, x: torch.maximum(top, x.max()), "keeps a tensor"),
        (torch.tensor(9.0), lambda top, x: top.clamp_(min=x.max()), "keeps a tensor"),
        (1.0, lambda top, x: max(top, x.max().item()), "changes attribute 'top'"),
    ],
)
def test_statistics_kept_in_plain_attributes_are_refused(start, update, message):
    def forward(model, x):
        model.top = update(model.top, x)
        return model.a(x / model.top)

    with pytest.raises(InputError, match=message):
        clipped_sum(Net(forward, a=linear(), top=start).double(), squares, sequences())


def test_a_buffer_that_only_real_rows_change_is_refused_and_put_back():
    model = remembering(lambda m, x: m.seen.add_(x.sum()) if (x > 1).any() else None)
    clipper = make(model)
    with pytest.raises(InputError, match="changes buffer 'seen'"):
        clipper(sequences())
    assert model.seen == 0


def by_size(m, x):
    order = (x > 1).sum((1, 2)).argsort(stable=True)
    return m.a(x[order])[order.argsort()]


# Each looks innocent on the stand-in, whose values lie in (0, 1).
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x / x.max().clamp(min=1)),
        lambda m, x: m.a(x / max(x.max().item(), 1)),
        lambda m, x: m.a(x - x.mean(0) if x.max() > 1 else x),
        lambda m, x: m.a(2 * x if (x > 1).sum() > 20 else x),
        lambda m, x: m.a(2 * x if (x[:, 0, 0] < 0).all() else x),
        lambda m, x: m.a(torch.where(x > 1, x.roll(1, 0), x)),
        lambda m, x: m.a(x + 1e-12 * x[[*range(1, len(x)), 0]]),
        lambda m, x: (y := m.a(x)) + (y - y.detach())[[*range(1, len(x)), 0]] * 1e-12,
        by_size,
    ],
)
def test_mixing_that_the_stand_in_hides_goes_to_the_loop(forward):
    model = Net(forward, a=linear()).double()
    clipper = make(model)
    assert clipper.path == "loop"
    assert_exact(clipper, model, sequences())


@pytest.mark.parametrize(
    "branch",
    [
        lambda m, x: m.a(x - x.mean(0)),
        lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
        lambda m, x: torch.einsum("btn,mn->btm", x, m.a.weight),
    ],
)
def test_a_branch_that_the_stand_in_did_not_take_goes_to_the_loop(branch, caplog):
    model = Net(lambda m, x: branch(m, x) if (x > 5).any() else m.a(x), a=linear()).double()
    clipper, batch = make(model), sequences()
    assert_exact(clipper, model, batch)
    assert (clipper.path, caplog.text) == ("fast", "")

    batch["x"][2, 0, 0] = 9
    assert_exact(clipper, model, batch)
    assert_exact(clipper, model, batch)
    assert caplog.text.count("took a branch") == 1


def test_batches_with_and_without_padding_both_stay_on_the_fast_path(caplog):
    _, model, padded, loss = models.build("GPT-2 with padding")
    full = models.text() | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    for example_batch in (padded, full):
        clipper = Clipper(model, loss, example_batch, clip_norm=0.1)
        assert_exact(clipper, model, full, loss)
        assert_exact(clipper, model, {key: x[:, :4] for key, x in padded.items()}, loss)
    assert "one unit at a time" not in caplog.text


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda m, b: squares(m, b) * torch.log(b["x"][:, 0, 0] - 1), "not finite"),
        (
            lambda m, b: (
                squares(m, b) * torch.distributions.Pareto(1.0, 1).log_prob(b["x"][:, 0, 0])
            ),
            "failed",
        ),
        (lambda m, b: squares(m, b) * (b["x"][:, 0, 0] > 1), "same loss"),
    ],
)
def test_without_a_usable_stand_in_the_loop_is_exact(loss, reason):
    model, batch = linear().double(), {"x": 2 + sequences()["x"].abs()}
    clipper = make(model, loss)
    assert (clipper.path, reason in clipper.reason) == ("loop", True)
    assert_exact(clipper, model, batch, loss)


def test_the_reason_names_the_parameter_and_is_logged_once(caplog):
    _, model, batch, loss = models.build("scaled in place")
    clipper = make(model)
    clipper(batch)
    clipped_sum(model, loss, batch)
    assert "s is used by mul_" in clipper.reason
    assert caplog.text.count(clipper.reason) == 1


def diffusion_loss(model, batch):
    x = batch["x"]
    level = torch.linspace(0.1, 1, 10)[torch.randint(1, 10, (len(x),))][:, None, None]
    noise, seen = torch.randn_like(x), torch.rand(x.shape) < 0.8
    return (model(seen * x + level * noise) - noise).square().mean((1, 2))


def test_a_random_loss_takes_the_fast_path_and_keeps_its_randomness():
    model, batch = nn.Sequential(linear(), nn.Dropout(0.5), linear()).double(), sequences()
    state = torch.get_rng_state()
    clipper = make(model, diffusion_loss, batch)
    assert clipper.path == "fast", clipper.reason
    assert torch.equal(torch.get_rng_state(), state)

    result = clipper(batch)
    torch.set_rng_state(state)
    losses = diffusion_loss(model, batch)
    torch.testing.assert_close(result.losses, losses)
    for row, loss in enumerate(losses):
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        torch.testing.assert_close(result.norms[row], torch.stack([g.norm() for g in gradients]))


def test_gpt2_with_dropout_takes_the_fast_path(caplog):
    batch = models.text(padded=True)
    clipper = make(models.gpt2(dropout=0.1).train(), models.next_token, batch)
    clipper(batch)
    assert clipper.path == "fast"
    assert "one unit at a time" not in caplog.text


@pytest.mark.parametrize(
    "draw", [lambda x: torch.rand(()), lambda x: torch.empty_like(x).exponential_()]
)
def test_draws_that_are_shared_or_cannot_be_fixed_go_to_the_loop(draw):
    assert make(around(lambda x: x * draw(x))).path == "loop"


@pytest.mark.parametrize("name", ["GPT-2 with padding", "LSTM", "Bilinear", "scaled in place"])
def test_the_model_and_the_batch_are_left_as_found(name):
    _, model, batch, loss = models.build(name)
    first, *others = parameters = list(model.parameters())
    first.grad = torch.ones_like(first)
    before = copy.deepcopy((model.state_dict(), batch))
    layout = [(m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()]
    addresses = [p.data_ptr() for p in parameters]

    clipped_sum(model, loss, batch)
    torch.testing.assert_close((model.state_dict(), batch), before, rtol=0, atol=0)
    assert layout == [(m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()]
    assert addresses == [p.data_ptr() for p in model.parameters()]
    assert (first.grad == 1).all()
    assert all(p.grad is None for p in others)


def test_a_clipper_follows_updates_in_place_and_refuses_new_parameters():
    model = Net(lambda m, x: m.a(x) * m.s.exp(), a=linear(), s=bare(WIDTH)).double()
    clipper = make(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    assert_exact(clipper, model, sequences())
    model.a = linear().double()
    for each in (clipper, clipper.bounded_by(2.0)):
        with pytest.raises(InputError, match="new Clipper"):
            each(sequences())


def test_a_clipper_checks_once_and_clipped_sum_notices_a_changed_model():
    seen = []
    model = around(lambda x: seen.append(len(x)) or x)
    clipper = make(model)
    seen.clear()
    clipper(sequences())
    assert seen == [ROWS]

    clipped_sum(model, squares, sequences())
    model[1] = Net(lambda _, x: x - x.mean(0))
    with pytest.raises(InputError):
        clipped_sum(model, squares, sequences())


def test_a_model_that_has_diverged_gives_a_sum_of_zero():
    model = linear().double()
    nn.init.constant_(model.weight, torch.inf)
    assert not any(each.any() for each in clipped_sum(model, squares, sequences()).values())


def test_an_empty_batch_does_not_reach_the_model():
    seen, empty = [], {"x": sequences()["x"][:0]}
    model = around(lambda x: seen.append(len(x)) or x)
    clipped_sum(model, squares, empty)
    assert not seen

    clipper = make(model)
    seen.clear()
    result = clipper(empty, torch.zeros(0, dtype=torch.long), 8)
    assert (seen, result.norms.shape, result.losses.shape) == ([], (0, 4), (0,))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_goes_to_the_loop():
    model = nn.Sequential(linear(), torch.jit.script(nn.Tanh()), linear()).double()
    clipper = make(model)
    assert "TorchScript" in clipper.reason
    assert_exact(clipper, model, sequences())


def test_a_model_that_was_warned_of_can_be_freed():
    _, model, batch, loss = models.build("scaled in place")
    clipped_sum(model, lambda _, rows, model=model: loss(model, rows), batch)
    reference = weakref.ref(model)
    del model, _
    gc.collect()
    assert reference() is None


def test_the_stand_in_ignores_values_and_the_row_count():
    batch = models.text(padded=True) | sequences()
    other = {key: torch.zeros_like(x[:0]) for key, x in batch.items()}
    torch.testing.assert_close(stand_in_like(batch), stand_in_like(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        *({"clip_norm": value} for value in (0, -1, math.nan, math.inf)),
        {"style": "per_layer"},
        {"microbatch_size": 0},
        {"units": torch.zeros(ROWS)},
        {"units": torch.arange(ROWS - 1)},
        {"batch": {}},
        {"batch": {"x": torch.zeros(3, 5, WIDTH), "y": torch.zeros(2)}},
        {"stand_in": {"x": torch.zeros(0, 5, WIDTH)}},
        {"model": linear().requires_grad_(False)},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(InputError):
        clipped_sum(
            **{"model": linear().double(), "loss_fn": squares, "batch": sequences()} | options
        )


@pytest.mark.parametrize("style", ["per_matrix", "automatic"])
def test_only_flat_clipping_may_be_unbounded(style):
    with pytest.raises(InputError, match="finite"):
        Clipper(linear(), squares, sequences(), clip_norm=math.inf, style=style)
