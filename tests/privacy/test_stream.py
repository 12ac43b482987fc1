import copy
import pickle
import shutil
import subprocess

import numpy as np
import pytest
import torch
from scipy import stats

from dplib.privacy.stream import KERNEL, Run, SecretStream, UnitDraws, as_words, chacha_words

CPU = torch.device("cpu")


def noise(stream, count=200_000):
    values = torch.zeros(count)
    stream.add_noise(values, 3.0)
    return values


def test_noise_is_normal_with_the_stated_deviation():
    values = noise(SecretStream(b"test")).numpy()
    fits = {std: stats.kstest(values / std, "norm").pvalue > 1e-3 for std in (2.9, 3.0, 3.1)}
    assert fits == {2.9: False, 3.0: True, 3.1: False}


def test_no_piece_of_a_large_tensor_repeats_another():
    values = torch.zeros(300_000, dtype=torch.float64)
    SecretStream(b"test").add_noise(values, 1.0)
    assert len(values.unique()) == len(values)


def test_tensors_noised_together_get_the_noise_of_their_own_names():
    sizes = {"a": 5, "large": 150_001, "b": 40_000, "empty": 0, "c": 40_000, "wide": 3}
    sums = {name: torch.randn(size) for name, size in sizes.items()}
    sums["wide"] = sums["wide"].double()
    stream, alone = SecretStream(b"test"), copy.deepcopy(sums)
    stream.add_noise_by_name(sums, 3.0)
    for name, total in alone.items():
        stream.child(name).add_noise(total, 3.0)
    torch.testing.assert_close(sums, alone, rtol=0, atol=0)


def test_streams_are_independent_and_ignore_torchs_seed():
    root = SecretStream(b"test")
    drawn = [noise(stream) for stream in (root, root.child(1), root.child("1"), root.child(2))]
    for _ in range(2):
        torch.manual_seed(0)
        drawn.append(noise(SecretStream()))
    assert (np.corrcoef(torch.stack(drawn)) - np.eye(6)).max() < 0.015


@pytest.mark.parametrize("save", [pickle.dumps, copy.deepcopy])
def test_a_key_cannot_be_saved(save):
    with pytest.raises(TypeError, match="never saved"):
        save(SecretStream())


def test_a_units_draws_do_not_depend_on_the_other_units():
    stream, ids = SecretStream(b"test"), np.array([5, -9, 2**62, 0])
    together = UnitDraws(stream, ids).normal("noise", 3, 5)
    for position, unit in enumerate(ids):
        alone = UnitDraws(stream, np.array([unit])).normal("noise", 3, 5)
        assert torch.equal(alone[0], together[position])
    assert len(together.unique()) == together.numel()
    assert not torch.equal(together, UnitDraws(stream, ids).normal("mask", 3, 5))


def test_torchs_generator_gets_a_whole_secret_state_and_is_then_put_back():
    torch.manual_seed(1)
    before, drawn = torch.get_rng_state(), []
    for label in ("a", "a", "b"):
        with SecretStream(b"test").child(label).seeding_torch(CPU):
            assert len(torch.get_rng_state().view(torch.int64)[3:627].unique()) == 624
            drawn.append(torch.rand(20_000))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(drawn[0], drawn[1])
    assert (drawn[0] == drawn[2]).sum() < 2
    assert stats.kstest(drawn[0], "uniform").pvalue > 1e-3


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_the_gpu_kernels_source_gives_the_words_of_chacha20(tmp_path):
    key, first, count = bytes(range(200, 232)), 2**33, 43
    key_words = ", ".join(f"{word}LL" for word in as_words(key).tolist())
    (tmp_path / "kernel.cpp").write_text(
        f"#include <cstdio>\n{KERNEL}\nint main() {{\n"
        f"for (long long i = {first}; i < {first + count}; i++)\n"
        f'printf("%lld\\n", chacha20_word<long long>(i, {key_words})); }}'
    )
    subprocess.run(["g++", "kernel.cpp", "-o", "kernel"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "kernel"]).split()
    assert [*map(int, printed)] == chacha_words([Run(key, first, count)], CPU).tolist()
