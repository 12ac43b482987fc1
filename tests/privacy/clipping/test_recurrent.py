"""Recurrent layers on the fast path, against torch's own kernels in a float64 loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.fast import products
from dplib.privacy.stream import SecretStream
from tests.privacy.clipping.models import (
    ROWS,
    TOKENS,
    WIDTH,
    Net,
    bare,
    sequences,
    squares,
    stepwise,
)
from tests.privacy.clipping.reference import distance, reference_sum, relative_error, without

LENGTHS = torch.tensor([2, 5, 1, 4, 5, 3])
UNITS = torch.tensor([7, 3, 7, 9, 5, 9])
LAYERS = {
    "LSTM": lambda: nn.LSTM(WIDTH, 4, batch_first=True),
    "deep GRU, time first": lambda: nn.GRU(WIDTH, 4, 2, bidirectional=True),
    "projected LSTM": lambda: nn.LSTM(WIDTH, 6, 2, True, True, bidirectional=True, proj_size=3),
    "LSTM without biases": lambda: nn.LSTM(WIDTH, 6, bias=False, proj_size=3),
    "wide tanh RNN": lambda: nn.RNN(WIDTH, 48, batch_first=True),
    "ReLU RNN": lambda: nn.RNN(WIDTH, 8, 2, nonlinearity="relu", bidirectional=True),
}


def rows_first(rnn, x):
    return x if rnn.batch_first else x.transpose(0, 1)


def loss_of(outputs, last):
    states = last if isinstance(last, tuple) else [last]
    return outputs.sin().sum((1, 2)) + sum((each - 0.3).square().sum((0, 2)) for each in states)


def padded(rnn, batch):
    outputs, last = rnn(rows_first(rnn, batch["x"]))
    return loss_of(rows_first(rnn, outputs), last)


def pack(rnn, batch, **options):
    options = {"enforce_sorted": False} | options
    x = rows_first(rnn, batch["x"])
    return pack_padded_sequence(x, batch["length"].cpu(), rnn.batch_first, **options)


def packed(rnn, batch):
    outputs, last = rnn(pack(rnn, batch))
    outputs, lengths = pad_packed_sequence(outputs, batch_first=True)
    return loss_of(outputs, last) / lengths.to(outputs)


def uneven():
    return sequences() | {"length": LENGTHS.clone()}


def clipper_for(model, loss, batch, path="fast", **options):
    clipper = Clipper(model, loss, stand_in_like(batch), **{"clip_norm": 0.1} | options)
    assert clipper.path == path, clipper.reason
    return clipper


def assert_exact_in_one_pass(model, loss, batch, units=None):
    passes = []
    clipper = clipper_for(model, lambda m, b: passes.append(len(b["x"])) or loss(m, b), batch)
    passes.clear()
    expected = reference_sum(model, loss, batch, 0.1, units)
    assert relative_error(clipper(batch, units).gradients, expected) < 1e-9
    assert passes == [ROWS]


@pytest.mark.parametrize("loss", [padded, packed])
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_equals_the_loop(name, loss):
    assert_exact_in_one_pass(LAYERS[name]().double(), loss, uneven(), UNITS)


@pytest.mark.parametrize(
    "frozen", ["weight_ih", "_ih", "_hh", "weight_hr", "bias", "weight", "_l1"]
)
def test_any_of_the_weights_may_be_frozen(frozen):
    rnn = nn.LSTM(WIDTH, 6, 2, proj_size=3).double()
    for name, parameter in rnn.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_exact_in_one_pass(rnn, padded, uneven())


def translation(model, batch):
    tokens = pack_padded_sequence(batch["x"], (batch["x"] > 0).sum(1), True, False)
    _, state = model.encoder(tokens._replace(data=model.table(tokens.data)))
    words = pack_padded_sequence(model.table(batch["y"]), batch["words"], True, False)
    outputs, _ = pad_packed_sequence(model.decoder(words, state)[0], True, 0.5, total_length=3)
    return F.cross_entropy(model.head(outputs).mT, batch["y"], reduction="none")


def test_a_packed_decoder_starts_from_a_packed_encoders_state():
    layers = {"encoder": nn.LSTM(4, 4), "decoder": nn.LSTM(4, 4), "head": nn.Linear(4, 9)}
    model = nn.ModuleDict(layers | {"table": nn.Embedding(9, 4)}).double()
    x = torch.randint(1, 9, (ROWS, TOKENS)) * (torch.arange(TOKENS) < LENGTHS[:, None])
    batch = {"x": x, "y": torch.randint(9, (ROWS, 3)), "words": torch.tensor([3, 1, 2, 2, 1, 3])}
    assert_exact_in_one_pass(model, translation, batch)


def test_a_learnt_first_state_and_a_checkpoint_stay_on_the_fast_path():
    def forward(m, x):
        first = m.first.expand(-1, len(x), -1).contiguous()
        return checkpoint(lambda *inputs: m.a(*inputs)[0], x, first, use_reentrant=False)

    model = Net(forward, a=nn.GRU(WIDTH, 4, 2, batch_first=True), first=bare(2, 1, 4))
    assert_exact_in_one_pass(model.double(), squares, sequences(), UNITS)


CELLS = {
    "LSTM": lambda: nn.LSTMCell(WIDTH, 4),
    "wide GRU": lambda: nn.GRUCell(WIDTH, 48),
    "tanh RNN without biases": lambda: nn.RNNCell(WIDTH, 4, bias=False),
    "ReLU RNN": lambda: nn.RNNCell(WIDTH, 8, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", CELLS)
def test_every_kind_of_cell_equals_the_loop(name):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Net(stepwise, a=CELLS[name]()))
    assert_exact_in_one_pass(model.double(), squares, sequences(), UNITS)


def test_a_calm_recurrence_of_the_models_own_needs_one_pass():
    batch = {"x": torch.randn(ROWS, 20, WIDTH, dtype=torch.float64)}
    for loss in (squares, lambda m, b: m(b["x"])[:, -1].sum(1)):
        assert_exact_in_one_pass(Net(stepwise, a=own_cell(WIDTH, 4)).double(), loss, batch, UNITS)


def test_cells_that_read_their_own_output_from_a_given_state_equal_the_loop():
    def decode(m, x):
        lower, upper, guess = (x[:, 0], x[:, 1]), m.first.expand(len(x), -1), x[:, 2]
        for _ in range(3):
            lower = m.a(guess, lower)
            upper = checkpoint(m.b, lower[0], upper, use_reentrant=False)
            guess = m.head(upper).softmax(1)
        return guess

    cells = {"a": nn.LSTMCell(WIDTH, WIDTH), "b": nn.GRUCell(WIDTH, 4).requires_grad_(False)}
    model = Net(decode, first=bare(4), head=nn.Linear(4, WIDTH), **cells)
    assert_exact_in_one_pass(model.double(), squares, sequences(), UNITS)


@pytest.mark.parametrize("name", LAYERS)
def test_each_row_may_bring_its_own_first_state(name):
    def loss(rnn, batch):
        layers = rnn.num_layers * (1 + rnn.bidirectional)
        first = batch["x"][:, :layers, :1].transpose(0, 1).sin()
        hidden = first.repeat(1, 1, rnn.proj_size or rnn.hidden_size)
        cell = first.cos().repeat(1, 1, rnn.hidden_size)
        outputs, last = rnn(pack(rnn, batch), (hidden, cell) if rnn.mode == "LSTM" else hidden)
        return loss_of(pad_packed_sequence(outputs, batch_first=True)[0], last)

    assert_exact_in_one_pass(LAYERS[name]().double(), loss, uneven(), UNITS)


def test_another_number_of_steps_keeps_the_route(caplog):
    rnn, batch = LAYERS["projected LSTM"]().double(), uneven()
    ragged = {"x": "length"}
    clipper = Clipper(rnn, packed, stand_in_like(batch, ragged), clip_norm=0.1, ragged=ragged)
    expected = reference_sum(rnn, packed, batch, 0.1)
    assert relative_error(clipper(batch, None, 2).gradients, expected) < 1e-9
    assert not caplog.text


@pytest.mark.parametrize("steps", [4, 64], ids=["ghost", "formed"])
def test_large_float32_products_equal_the_loop(steps):
    model = nn.Sequential(
        nn.Linear(3, 128), Net(lambda m, x: m.a(x)[0], a=nn.LSTM(128, 128, batch_first=True))
    )
    batch = {"x": torch.randn(32, steps, 3)}
    computed = clipper_for(model, squares, batch, clip_norm=0.01)(batch).gradients
    assert relative_error(computed, reference_sum(model, squares, batch, 0.01)) < 1e-5


def wide_lstm():
    return Net(lambda m, x: m.a(x)[0], a=nn.LSTM(128, 128, batch_first=True))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize(
    "shapes",
    [[(rows, 3) for rows in range(65, 73)], [(3, steps) for steps in range(81, 86)]],
    ids=["rows", "steps"],
)
def test_batches_of_like_sizes_share_onednns_kernels(shapes, monkeypatch):
    model, batches = wide_lstm(), [{"x": torch.randn(*shape, 128)} for shape in shapes]
    clipper, seen, multiply = clipper_for(model, squares, batches[0]), [], products._by_onednn

    def noted(inputs, weight, *bias):
        seen[-1].add((inputs.shape, weight.shape))
        return multiply(inputs, weight, *bias)

    monkeypatch.setattr(products, "_by_onednn", noted)
    for batch in batches:
        seen.append(set())
        computed = clipper(batch).gradients
    assert 0 < len(set().union(*seen)) <= 2 * len(seen[0])
    assert relative_error(computed, reference_sum(model, squares, batch, 0.1)) < 1e-5


@pytest.mark.parametrize("steps", [8, 64], ids=["ghost", "formed"])
def test_large_products_do_without_onednn(steps, monkeypatch):
    model = nn.Sequential(nn.Linear(128, 128), wide_lstm())
    batch = {"x": torch.randn(256 // steps, steps, 128)}
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None, raising=False)
    computed = clipper_for(model, squares, batch)(batch).gradients
    assert relative_error(computed, reference_sum(model, squares, batch, 0.1)) < 1e-5


def test_dropout_between_layers_is_each_rows_own_and_follows_the_secret_key():
    rnn = nn.GRU(WIDTH, 4, 2, batch_first=True, dropout=0.5).double()
    batch = {"x": sequences()["x"][[0] * ROWS]}
    clipper, results = clipper_for(rnn, padded, batch, clip_norm=math.inf), []
    for key in (b"one", b"one", b"other"):
        with SecretStream(key).seeding_torch(torch.device("cpu")):
            results.append(clipper(batch))
    assert len(torch.cat([each.losses for each in results]).unique()) == 2 * ROWS
    assert torch.equal(results[0].losses, results[1].losses)

    first, second = (nn.GRU(size, 4, batch_first=True).double() for size in (WIDTH, 4))
    parameters = [*first.parameters(), *second.parameters()]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(rnn.parameters()), parameters)
    with SecretStream(b"one").seeding_torch(torch.device("cpu")):
        hidden, early = first(batch["x"])
        outputs, late = second(F.dropout(hidden.contiguous(), 0.5))
    expected = torch.autograd.grad(loss_of(outputs, (early, late)).sum(), parameters)
    torch.testing.assert_close([*results[0].gradients.values()], expected)

    rnn.eval()
    assert relative_error(clipper(batch).gradients, reference_sum(rnn, padded, batch, 1e9)) < 1e-9


def test_padding_is_never_read_and_a_non_finite_unit_counts_as_zero():
    rnn, batch = LAYERS["deep GRU, time first"]().double(), uneven()
    expected = reference_sum(rnn, packed, without(batch, 3), 0.1)
    batch["x"][torch.arange(TOKENS) >= LENGTHS[:, None]] = math.nan
    batch["x"][3, 0] = math.inf
    result = clipper_for(rnn, packed, batch)(batch)
    assert relative_error(result.gradients, expected) < 1e-9
    assert result.norms.isfinite().all(1).tolist() == [True, True, True, False, True, True]


def test_an_empty_sequence_is_refused_as_torch_refuses_it():
    rnn, batch = LAYERS["LSTM"]().double(), uneven()
    batch["length"][2] = 0
    with pytest.raises(RuntimeError, match="greater than 0"):
        clipper_for(rnn, packed, batch)(batch)


@pytest.mark.parametrize(("kind", "gain"), [(nn.RNN, 4), (nn.GRU, 9), (nn.LSTM, 12)])
def test_steps_that_magnify_rounding_keep_the_bound(kind, gain):
    model = Net(lambda m, x: m.a(x)[0], a=kind(4, 64, batch_first=True))
    batch = {"x": torch.randn(4, 150, 4)}
    example_batch = stand_in_like({"x": batch["x"][:, :3]})
    clipper = Clipper(model, squares, example_batch, clip_norm=0.01)
    assert clipper.path == "fast"
    model.a.weight_hh_l0.data *= gain  # as a training might
    # Without the fourth unit, the third is alone in its micro-batch, and is rounded otherwise.
    sums = [clipper(rows, None, 2).gradients for rows in (batch, without(batch, 3))]
    assert distance(*sums) == pytest.approx(0.01, rel=1e-3)


def own_cell(inputs, width):
    def step(m, x, state):
        return (m.a(x) + (0 if state is None else F.linear(state, m.weight_hh))).tanh()

    return Net(step, a=nn.Linear(inputs, width), weight_hh=nn.Linear(width, width).weight)


@pytest.mark.parametrize(
    ("kind", "gain", "trains"),
    [(nn.RNNCell, 6, False), (nn.GRUCell, 16, False), (nn.LSTMCell, 12, True), (own_cell, 4, True)],
)
def test_cells_that_magnify_rounding_keep_the_bound(kind, gain, trains):
    cell, batch = kind(4, 64).requires_grad_(trains), {"x": torch.randn(4, 100, 4)}
    model = nn.Sequential(nn.Linear(4, 4), Net(stepwise, a=cell))
    clipper = clipper_for(model, squares, batch, clip_norm=0.01)
    cell.weight_hh.data *= gain
    sums = [clipper(rows, None, 2).gradients for rows in (batch, without(batch, 3))]
    assert distance(*sums) == pytest.approx(0.01, rel=1e-3)


def unpacked(rnn, batch, **options):
    return pad_packed_sequence(rnn(pack(rnn, batch, **options))[0], batch_first=True)[0]


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda m, b: unpacked(m, b).mean((1, 2)), "lengths of the rows"),
        (lambda m, b: unpacked(m, b)[:, -1], "lengths of the rows"),
        (lambda m, b: unpacked(m, b, enforce_sorted=True).sum((1, 2)), "sorted"),
        (
            lambda m, b: unpacked(m, b | {"length": (b["x"][:, :, 0] > 0).sum(1).clamp(1)}).mean(1),
            "shorter",
        ),
        (lambda m, b: unpacked(m, b | {"length": b["length"] // 3 + b["length"] % 2}), "lengths"),
    ],
)
def test_packing_that_the_checks_cannot_vouch_for_takes_the_loop(loss, reason):
    rnn, batch = LAYERS["LSTM"]().double(), uneven()
    batch["length"][0] = 3
    clipper = clipper_for(rnn, loss, batch, "loop")
    assert reason in clipper.reason
    assert relative_error(clipper(batch).gradients, reference_sum(rnn, loss, batch, 0.1)) < 1e-9
