"""DP-Muon and DP-MuonBC (Kim and Fan, arXiv 2605.12994), for a model's hidden matrices.

M <- beta M + G, then W <- W - lr * Q(M). Q pushes every singular value towards 1 by Newton-Schulz
iterations Y <- p(Y Y^T) Y, with p(A) = a I + b A + c A^2. Noise leaves M unbiased, but Q is not
linear, and turns noise of deviation rho into a bias of order rho^2. MuonBC takes that order out.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.linalg import matrix_norm

from dplib.errors import InputError
from dplib.optim.optimizers import Optimizer, Weights, prefixed
from dplib.params.training import Muon
from dplib.privacy.clipping.bound.blocks import hidden_matrices, is_conv1d
from dplib.privacy.clipping.row_loss import working_dtype

_MOST_STACKED = 2**24  # values orthogonalised at once, which bounds the working memory
Coefficients = tuple[float, float, float]
# The series of x^(-1/2) around 1, by degree.
_TAYLOR = {1: (1.5, -0.5, 0.0), 2: (1.875, -1.25, 0.375)}
_JORDAN = (3.4445, -4.7750, 2.0315)
_LEAST_NORM = {"capped": 1.0, "plain": 1e-7}
# Counting products, the Gram form is cheaper once the long side is this many times the short one.
_GRAM_ASPECT = 1.5
# An iteration multiplies the rounding error of Y Y^T by up to a^2. Past this, it is formed anew.
_MOST_GAIN = 1e4


def extrapolate(matrices: Tensor, probes: Iterable[Tensor], settings: Muon) -> Tensor:
    """2 Q(M) - the mean of Q(M + U) and Q(M - U) over the probes U.

    A probe as large as the noise in M doubles its variance, and so doubles the leading bias.
    """
    probed, count = torch.zeros_like(matrices), 0
    for probe in probes:
        probed += orthogonalize(matrices + probe, settings)
        probed += orthogonalize(matrices - probe, settings)
        count += 2
    return 2 * orthogonalize(matrices, settings) - probed / count


class MuonOptimizer(Optimizer):
    """Muon or, if `corrected`, MuonBC. Its probes come from torch's global generator."""

    def __init__(self, model: nn.Module, settings: Muon, corrected: bool) -> None:
        self.weights: Weights = hidden_matrices(model)
        if not self.weights:
            raise InputError(
                "Muon needs a trainable hidden matrix, and this model has none: embeddings, norms "
                "and the output layer do not count. Use the optimizer adam, or add a hidden layer"
            )
        self.settings, self.corrected = settings, corrected
        self.scales = {name: _shape_scale(model, name, settings) for name in self.weights}
        self.stacks = list(_stacks(self.weights))
        self.momenta = {  # views of the stacks
            name: matrix
            for names, stack in self.stacks
            for name, matrix in zip(names, stack, strict=True)
        }
        self.variance = torch.zeros((), dtype=torch.float64)  # rho^2, of the noise in M

    def step(self, gradients: Mapping[str, Tensor], lr: float, noise_std: float) -> None:
        settings, beta = self.settings, self.settings.momentum
        rho = self.probe_std(noise_std) if self.corrected else 0.0
        self.variance.mul_(beta**2).add_(noise_std**2)
        for names, momentum in self.stacks:
            gradient = torch.stack([gradients[name].flatten(1) for name in names])
            momentum.mul_(beta).add_(gradient)
            m = gradient.add_(momentum, alpha=beta) if settings.nesterov else momentum
            if rho:
                probes = (rho * torch.randn_like(m) for _ in range(settings.probes))
                updates = extrapolate(m, probes, settings)
            else:
                updates = orthogonalize(m, settings)
            for name, update in zip(names, updates, strict=True):
                weight = self.weights[name]
                weight.sub_(update.reshape(weight.shape), alpha=lr * self.scales[name])

    def probe_std(self, noise_std: float) -> float:
        """The deviation of the noise in what Q meets at the next step, given that step's own."""
        beta = self.settings.momentum
        earlier = float(self.variance) if self.settings.probe_scale == "accumulated" else 0.0
        if self.settings.nesterov:  # G + beta M_t = (1 + beta) G + beta^2 M_(t-1)
            return math.sqrt((1 + beta) ** 2 * noise_std**2 + beta**4 * earlier)
        return math.sqrt(noise_std**2 + beta**2 * earlier)

    def spectrum(self, name: str) -> tuple[Tensor, Tensor]:
        """The singular values of a normalised momentum, largest first, and what Q makes of each."""
        matrix = normalize(self.momenta[name].cpu().double(), self.settings)
        before = torch.linalg.svdvals(matrix.nan_to_num(0))  # a diverged run still gets its report
        abc, iterations = coefficients(self.settings), self.settings.iterations
        return before, plain_form(before.view(-1, 1, 1), abc, iterations).flatten()

    def state_dict(self) -> dict[str, Tensor]:
        return prefixed("momentum", self.momenta) | {"variance": self.variance}


def _stacks(weights: Weights) -> Iterator[tuple[list[str], Tensor]]:
    """The names of matrices of one shape, and their momenta: (count, rows, columns) zeros."""
    alike: dict[tuple[torch.Size, torch.dtype], list[str]] = {}
    for name, weight in weights.items():
        alike.setdefault((weight.flatten(1).shape, working_dtype(weight)), []).append(name)
    for (shape, dtype), names in alike.items():
        most = max(_MOST_STACKED // shape.numel(), 1)
        for first in range(0, len(names), most):
            some = names[first : first + most]
            yield some, weights[some[0]].new_zeros(len(some), *shape, dtype=dtype)


def _shape_scale(model: nn.Module, name: str, settings: Muon) -> float:
    """The factor on one matrix's rate, as `torch.optim.Muon` has it for (outputs, inputs)."""
    layer = model.get_submodule(name.rpartition(".")[0])
    outputs, inputs = model.get_parameter(name).flatten(1).shape
    if is_conv1d(layer) or getattr(layer, "transposed", False):
        outputs, inputs = inputs, outputs
    return {
        "none": 1.0,
        "original": math.sqrt(max(1, outputs / inputs)),
        "match_rms_adamw": 0.2 * math.sqrt(max(outputs, inputs)),
    }[settings.shape_scaling]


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
    """Return the polynomial's (a, b, c)."""
    return _JORDAN if settings.polynomial == "jordan" else _TAYLOR[settings.degree]


def plain_form(y: Tensor, abc: Coefficients, iterations: int) -> Tensor:
    """Iterate as the equation is written, with two products along the long side each time."""
    for _ in range(iterations):
        y = _polynomial(y @ y.mT, abc) @ y
    return y


def gram_form(y: Tensor, abc: Coefficients, iterations: int) -> Tensor:
    """Iterate on the small Y Y^T, and multiply Y by the product of the polynomials once."""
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
