import numpy as np
import pytest
import torch
from scipy.ndimage import correlate

from dplib.workloads.classification.images.networks import Scattering, ScatteringFeatures


def morlet(scale, angle):
    """From its covariance matrix, as kymatio defines it, cut off at five widths."""
    sigma, reach = 0.8 * scale, 4 * scale
    places = np.stack(np.mgrid[-reach : reach + 1, -reach : reach + 1][::-1], -1)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    precision = turn @ np.diag([1, 0.25]) @ turn.T / sigma**2
    gaussian = np.exp(-np.einsum("yxi,ij,yxj->yx", places, precision, places) / 2)
    gabor = gaussian * np.exp(0.75j * np.pi / scale * places @ turn[:, 0])
    return (gabor - gabor.sum() / gaussian.sum() * gaussian) / gaussian.sum()


def modulus(x, scale):
    wavelets = [morlet(scale, turn * np.pi / 8) for turn in range(8)]
    reach = 4 * scale
    padded = np.pad(x, reach, "symmetric")
    inner = np.s_[reach:-reach:scale, reach:-reach:scale]
    return [abs(correlate(padded, wavelet))[inner] for wavelet in wavelets]


def average(x, block):
    down, across = np.indices(x.shape) - (block - 1) / 2

    def around(top, left):
        weights = np.exp(-((down - top) ** 2 + (across - left) ** 2) / (2 * (0.4 * block) ** 2))
        return np.average(x, weights=weights)

    tops, lefts = (range(0, side, block) for side in x.shape)
    return [[around(top, left) for left in lefts] for top in tops]


@pytest.mark.parametrize("shape", [(2, 1, 12, 16), (1, 3, 5, 7)])
def test_scattering_equals_one_direct_convolution_at_a_time(shape):
    images = np.random.default_rng(0).random(shape)
    expected = []
    for x in images.reshape(-1, *shape[2:]):
        fine = modulus(x, 1)
        coarse = [*modulus(x, 2), *(each for first in fine for each in modulus(first, 2))]
        expected += [average(each, 4) for each in (x, *fine)] + [average(c, 2) for c in coarse]
    found = Scattering()(torch.tensor(images).float())
    assert found.shape[:2] == (shape[0], 81 * shape[1])
    np.testing.assert_allclose(found.flatten(0, 1), expected, atol=2e-6)


def test_a_blank_image_has_a_finite_gradient():
    blank = torch.zeros(1, 1, 8, 8, requires_grad=True)
    ScatteringFeatures()(blank)[0, 0].backward()
    assert blank.grad.isfinite().all()
