"""Q(M): push every singular value of a matrix towards 1, and keep its singular vectors.

One iteration is Y <- p(Y Y^T) Y, with p(A) = a I + b A + c A^2.
"""

import math

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from dplib.params.training import Muon

Coefficients = tuple[float, float, float]

# The series of x^(-1/2) around 1, by degree.
_TAYLOR = {1: (1.5, -0.5, 0.0), 2: (1.875, -1.25, 0.375)}
_JORDAN = (3.4445, -4.7750, 2.0315)
_LEAST_NORM = {"capped": 1.0, "plain": 1e-7}

# Counting products, the Gram form is cheaper once the long side is this many times the short one.
_GRAM_ASPECT = 1.5
# An iteration multiplies the rounding error of Y Y^T by up to a^2. Past this, it is formed anew.
_MOST_GAIN = 1e4


def orthogonalize(matrices: Tensor, settings: Muon) -> Tensor:
    """Q of each matrix of a (count, rows, columns) stack."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalize(matrices.mT, settings).mT
    form = gram_form if columns > _GRAM_ASPECT * rows else plain_form
    return form(normalize(matrices, settings), coefficients(settings), settings.iterations)


def normalize(matrices: Tensor, settings: Muon) -> Tensor:
    """M / max(least, |M|), whose singular values are at most 1."""
    least = _LEAST_NORM[settings.normalization]
    return matrices / matrix_norm(matrices, keepdim=True).clamp(min=least)


def coefficients(settings: Muon) -> Coefficients:
    """(a, b, c)."""
    return _JORDAN if settings.polynomial == "jordan" else _TAYLOR[settings.degree]


def plain_form(y: Tensor, abc: Coefficients, iterations: int) -> Tensor:
    """The iteration as it is written: two products with the long side each time."""
    for _ in range(iterations):
        y = _polynomial(y @ y.mT, abc) @ y
    return y


def gram_form(y: Tensor, abc: Coefficients, iterations: int) -> Tensor:
    """The same, iterated on the small Y Y^T; the product of the polynomials meets Y once."""
    stretch = int(math.log(_MOST_GAIN, abc[0] ** 2))
    for done in range(0, iterations, stretch):
        gram = y @ y.mT
        product = p = _polynomial(gram, abc)
        for _ in range(min(stretch, iterations - done) - 1):
            gram = p @ gram @ p
            p = _polynomial(gram, abc)
            product = p @ product
        y = product @ y
    return y


def _polynomial(gram: Tensor, abc: Coefficients) -> Tensor:
    a, b, c = abc
    p = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) if c else b * gram
    p.diagonal(dim1=1, dim2=2).add_(a)
    return p
