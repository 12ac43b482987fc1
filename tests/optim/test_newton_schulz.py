import math

import pytest
import torch
from torch.testing import assert_close

from dplib.optim.muon import coefficients, gram_form, normalize, orthogonalize, plain_form
from dplib.params.training import Muon

every_polynomial = pytest.mark.parametrize(
    "settings", [Muon(), Muon(degree=1), Muon(polynomial="jordan")], ids=["2", "1", "jordan"]
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Muon(), [0.023, 0.228, 0.616, 0.996, 1.000, 1.000]),
        (Muon(polynomial="jordan"), [0.471, 0.699, 1.122, 0.712, 0.765, 0.696]),
    ],
)
def test_five_iterations_give_the_known_singular_values(settings, expected):
    values = torch.tensor([0.001, 0.01, 0.03, 0.1, 0.5, 1]).view(-1, 1, 1)
    assert orthogonalize(values, settings).flatten().tolist() == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("shape", [(6, 6), (4, 12), (12, 4)])
@pytest.mark.parametrize("size", [0.02, 30])
def test_q_applies_the_taylor_series_to_each_singular_value(degree, shape, size):
    matrix = size * torch.randn(1, *shape, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(matrix / max(1, matrix.norm()), full_matrices=False)
    for _ in range(5):
        s = s * sum(math.comb(2 * j, j) / 4**j * (1 - s**2) ** j for j in range(degree + 1))
    assert_close(orthogonalize(matrix, Muon(degree=degree)), u * s @ vh)


@every_polynomial
@pytest.mark.parametrize("normalization", ["capped", "plain"])
@pytest.mark.parametrize("shape", [(5, 5), (5, 6), (3, 9)])
def test_q_keeps_zero_and_commutes_with_transposing(settings, normalization, shape):
    settings = settings.model_copy(update={"normalization": normalization})
    matrices = torch.randn(2, *shape, dtype=torch.float64)
    assert not orthogonalize(0 * matrices, settings).any()
    assert_close(orthogonalize(matrices.mT, settings), orthogonalize(matrices, settings).mT)


@every_polynomial
@pytest.mark.parametrize("iterations", [1, 5, 12])
def test_the_gram_form_equals_the_plain_one(settings, iterations):
    y = normalize(torch.randn(3, 16, 64, dtype=torch.float64), settings)
    abc = coefficients(settings)
    exact = plain_form(y, abc, iterations)
    assert_close(gram_form(y, abc, iterations), exact)
    assert (gram_form(y.float(), abc, iterations) - exact).norm() < 1e-4 * exact.norm()


@every_polynomial
def test_the_gram_form_stays_bounded_on_a_matrix_of_low_rank(settings):
    y = normalize(torch.randn(1, 32, 2) @ torch.randn(1, 2, 128), settings)
    assert torch.linalg.svdvals(gram_form(y, coefficients(settings), 30)).max() < 1.21
