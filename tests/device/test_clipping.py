"""Clipping and noise on a second device, and the guards that keep a GPU's process alive."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dplib.evaluation.pgd import AttackLoss, why_not_attackable
from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.gpu_guards import CheckedValues
from dplib.privacy.stream import SecretStream, checked_kernel
from tests.privacy.clipping.layer_models import LAYERS
from tests.privacy.clipping.models import build, built
from tests.privacy.clipping.reference import reference_sum, relative_error


def error_of_the_sum(device, name, autocast):
    path, model, batch, loss = ("fast", *built(*LAYERS[name])) if name in LAYERS else build(name)
    expected = reference_sum(model, loss, batch, 0.01)
    batch = {key: x.float() if x.is_floating_point() else x for key, x in batch.items()}
    model = model.float().to(device)
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=0.01, autocast=autocast)
    assert clipper.path == ("loop" if autocast else path), clipper.reason
    computed = {key: x.cpu() for key, x in clipper(batch, None, 4).gradients.items()}
    return float(relative_error(computed, expected))


@pytest.mark.parametrize(("autocast", "error"), [(False, 5e-3), (True, 0.1)])
@pytest.mark.parametrize("name", ["GPT-2 with padding", "CNN", "MultiheadAttention"])
def test_a_model_on_the_device_takes_a_batch_on_the_cpu(on_device, name, autocast, error):
    assert on_device(error_of_the_sum, name, autocast) < error


# The simulated device lacks the fused kernels that the loop would use for an LSTM or a GRU.
@pytest.mark.parametrize("name", ["packed RNN", "RNNCell", "einsum", "Bilinear"])
def test_recurrent_steps_and_calls_without_a_rule_stay_on_the_device(on_device, name):
    assert on_device(error_of_the_sum, name, False) < 1e-5


@pytest.mark.parametrize(
    "name", ["checkpointed encoder", "transposed convolutions", "EmbeddingBag, mean, padded"]
)
def test_attention_checkpoints_and_bags_stay_on_the_device(on_device, name):
    assert on_device(error_of_the_sum, name, False) < 1e-4


def noise_on_both(device):
    assert checked_kernel(device) is not None
    there, here = torch.zeros(200_000, device=device), torch.zeros(200_000)
    for values in (there, here):
        SecretStream(b"test").add_noise(values, 3.0)
    return there.cpu(), here


@pytest.mark.gpu
def test_a_gpu_makes_the_same_noise_as_the_host_by_its_own_kernel(on_gpu):
    torch.testing.assert_close(*on_gpu(noise_on_both))


def test_a_gpus_generator_gets_a_secret_seed_and_a_secret_offset(monkeypatch):
    generator = Mock()
    monkeypatch.setattr(torch.cuda, "default_generators", [None, generator])
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    for step in range(200):
        with SecretStream(b"test").child(step).seeding_torch(torch.device("cuda", 1)):
            pass
    seeds, offsets = (
        {call.args[0] for call in each.call_args_list}
        for each in (generator.manual_seed, generator.set_offset)
    )
    assert len(seeds) == len(offsets) == 200
    assert (max(seeds).bit_length(), max(offsets).bit_length()) == (64, 62)
    assert {offset % 4 for offset in offsets} == {0}  # which torch requires


def dropout_under_keys(device):
    masks, before = [], torch.cuda.get_rng_state(device)
    for key in (b"one", b"one", b"other"):
        with SecretStream(key).seeding_torch(device):
            masks.append(F.dropout(torch.ones(10_000, device=device)).cpu())
    assert torch.equal(before, torch.cuda.get_rng_state(device))
    return masks


@pytest.mark.gpu
def test_dropout_on_a_gpu_follows_the_key(on_gpu):
    one, again, other = on_gpu(dropout_under_keys)
    assert torch.equal(one, again)
    assert 0.45 < (one == other).float().mean() < 0.55


# Each takes a (2, 3) tensor and a pair of numbers, which may be anything.
INDEXING = {
    "gather": lambda x, at: x.gather(1, at[:, None]),
    "scatter_": lambda x, at: x.clone().scatter_(1, at[:, None], 1.0),
    "index_select": lambda x, at: x.index_select(-1, at),
    "index_fill": lambda x, at: x.index_fill(1, at, 0.0),
    "index": lambda x, at: x[:, at],
    "index after a mask": lambda x, at: x[x[:, 0] > -1, at],
    "index_put_": lambda x, at: x.clone().__setitem__((slice(None), at), 1.0),
    "take": lambda x, at: x.take(at),
    "embedding": lambda x, at: F.embedding(at, x),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x),
    "cross_entropy": lambda x, at: F.cross_entropy(x, at),
    "cross_entropy by pixel": lambda x, at: F.cross_entropy(x[..., None], at[:, None]),
    "binary_cross_entropy": lambda x, at: F.binary_cross_entropy(at / 2, x[:, 0]),
    "bernoulli": lambda x, at: torch.bernoulli(at / 2),
    "multinomial": lambda x, at: torch.multinomial(at.float(), 1),
}
NUMBERS = (-100, -7, -4, -3, -1, 0, 1, 2, 3, 6)


def refused(device, name, guard):
    numbers = []
    for number in NUMBERS:
        values, at = torch.zeros(2, 3, device=device), torch.tensor([0, number], device=device)
        try:
            with guard():
                INDEXING[name](values, at)
        except (RuntimeError, IndexError):
            numbers.append(number)
        assert values.sum() == 0  # which fails after a device-side assert
    return numbers


@pytest.mark.parametrize("name", INDEXING)
def test_the_guard_refuses_what_the_cpu_refuses_and_the_device_lives_on(on_device, name):
    on_the_cpu = refused("cpu", name, nullcontext)
    assert on_the_cpu
    assert on_device(refused, name, CheckedValues) == on_the_cpu


def mask_in_used_memory(device, rate):
    with CheckedValues():
        return torch.full((64,), 7.0, device=device).bernoulli_(rate).unique().tolist()


@pytest.mark.parametrize("rate", [0.5, 0.4])
def test_the_guard_ignores_what_another_unit_left_where_dropout_draws_its_mask(on_device, rate):
    assert on_device(mask_in_used_memory, rate) == [0, 1]


class LikeCudnn(TorchFunctionMode):
    """The simulated device has no cuDNN, so this adds its rule."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.rnn_tanh and not args[6]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return func(*args, **(kwargs or {}))


def attack_on_an_rnn(device):
    rnn, x = nn.RNN(2, 2, 2, dropout=0.5).eval().to(device), torch.ones(3, 1, 2, device=device)
    with torch.no_grad():
        plain, outputs = rnn(x)[0].cpu(), []

    def measure(x, rows):
        outputs.append(rnn(x)[0])
        return AttackLoss(*[outputs[-1].sum((1, 2))] * 2)

    with LikeCudnn():
        return why_not_attackable(measure, x), outputs[0].detach().cpu(), plain


def test_an_rnn_in_eval_mode_can_be_attacked_and_drops_nothing(on_device):
    reason, attacked, plain = on_device(attack_on_an_rnn)
    assert reason is None
    torch.testing.assert_close(attacked, plain)
