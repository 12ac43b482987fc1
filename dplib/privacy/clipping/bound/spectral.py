"""Spectral normalisation, whose power iteration writes to buffers in every forward pass.

Those buffers are released, so the number of iterations must not depend on the private batch, and
no unit's weight may depend on the passes before its own. So the iteration is taken out of the
passes. It runs once for each new state of the weights, however many sums are then taken at them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from dplib.privacy.clipping.bound.state import checksum
from dplib.privacy.clipping.precision import full_precision

_ITERATED_AT = WeakKeyDictionary[nn.Module, Tensor]()  # the checksums after the last iteration


class _Norm(NamedTuple):
    """A spectral norm in training mode, from either of torch's two interfaces."""

    iteration: SpectralNorm | _SpectralNorm
    owner: nn.Module
    vectors: tuple[Tensor, ...]

    def iterate(self) -> None:
        device = self.vectors[0].device.type
        with torch.no_grad(), full_precision(), torch.autocast(device, enabled=False):
            if isinstance(self.iteration, SpectralNorm):
                self.iteration.compute_weight(self.owner, do_power_iteration=True)
            else:
                self.owner()


def singular_vectors(model: nn.Module) -> list[Tensor]:
    """Return the buffers that training changes, which a checkpoint must therefore hold."""
    return [vector for norm in _norms(model) for vector in norm.vectors]


def power_iterate(model: nn.Module) -> None:
    """Iterate as one forward pass would, unless that was already done at these weights."""
    if not (norms := _norms(model)):
        return
    last = _ITERATED_AT.get(model)
    if last is None or not torch.equal(last, _checksums(model)):
        for norm in norms:
            norm.iterate()
        _ITERATED_AT[model] = _checksums(model)


@contextmanager
def fixed_spectral_norms(model: nn.Module, *, dry_run: bool = False) -> Iterator[None]:
    """Iterate now, and not inside the block. After a dry run, the vectors are put back."""
    with ExitStack() as undo:
        if not dry_run:
            power_iterate(model)
        for norm in _norms(model):
            if dry_run:
                for vector in norm.vectors:
                    undo.callback(vector.copy_, vector.clone())
                norm.iterate()
            iteration = norm.iteration
            undo.callback(setattr, iteration, "n_power_iterations", iteration.n_power_iterations)
            iteration.n_power_iterations = 0
        yield


def _norms(model: nn.Module) -> list[_Norm]:
    norms = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm) and module.training:
                vectors = (module.get_buffer(f"{hook.name}_{side}") for side in "uv")
                norms.append(_Norm(hook, module, tuple(vectors)))
        for part in module if isinstance(module, ParametrizationList) else ():
            # That of a vector is exact, and has no buffers.
            if isinstance(part, _SpectralNorm) and part.training and part._buffers:
                norms.append(_Norm(part, module, tuple(part.buffers())))
    return norms


def _checksums(model: nn.Module) -> Tensor:
    tensors = (*model.parameters(), *singular_vectors(model))
    return torch.stack([checksum(each).long() for each in tensors]).cpu()
