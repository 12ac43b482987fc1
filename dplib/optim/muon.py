"""DP-Muon and DP-MuonBC (Kim and Fan, arXiv 2605.12994), for a model's hidden matrices.

M <- beta M + G, then W <- W - lr * Q(M). Noise leaves M unbiased, but Q is not linear, and turns
noise of deviation rho into a bias of order rho^2. MuonBC takes that order out.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.optim.newton_schulz import coefficients, normalize, orthogonalize, plain_form
from dplib.optim.optimizers import Optimizer, Weights, prefixed
from dplib.params.training import Muon
from dplib.privacy.clipping.bound.blocks import hidden_matrices, is_conv1d
from dplib.privacy.clipping.row_loss import working_dtype

_MOST_STACKED = 2**24  # values orthogonalised at once, which bounds the working memory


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
