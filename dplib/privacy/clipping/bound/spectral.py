"""Spectral normalisation, whose power iteration writes to buffers in every forward pass.

Those buffers are released, so the number of iterations must not depend on the private batch, and
no unit's weight may depend on the passes before its own. So the iteration is taken out of the
passes. It runs once for each new state of the weights, however many sums are then taken at them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from dplib.privacy.clipping.bound.state import checksum
from dplib.privacy.clipping.precision import full_precision

_ITERATED_AT = WeakKeyDictionary[nn.Module, Tensor]()  # the checksums after the last iteration


class _Pause(int):
    """Zero iterations, in place of a norm's own `count`. A copy of the model gets the count."""

    count: int
    holders = 0  # two training loops on one model may end in either order

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.count,)


class _Norm(NamedTuple):
    """A spectral norm, from either of torch's two interfaces."""

    iteration: SpectralNorm | _SpectralNorm
    owner: nn.Module
    vectors: dict[str, Tensor]

    @property
    def is_training(self) -> bool:
        return (self.iteration if isinstance(self.iteration, nn.Module) else self.owner).training

    @contextmanager
    def paused(self) -> Iterator[None]:
        pause = count = self.iteration.n_power_iterations
        if not isinstance(pause, _Pause):
            self.iteration.n_power_iterations = pause = _Pause()
            pause.count = count
        pause.holders += 1
        try:
            yield
        finally:
            pause.holders -= 1
            if not pause.holders:
                self.iteration.n_power_iterations = pause.count

    def iterate(self) -> None:
        iteration, setting = self.iteration, self.iteration.n_power_iterations
        device = next(iter(self.vectors.values())).device.type
        with ExitStack() as undo, torch.no_grad(), full_precision():
            undo.enter_context(torch.autocast(device, enabled=False))
            undo.callback(setattr, iteration, "n_power_iterations", setting)
            iteration.n_power_iterations = setting.count if isinstance(setting, _Pause) else setting
            if isinstance(iteration, SpectralNorm):
                iteration.compute_weight(self.owner, do_power_iteration=True)
            else:
                self.owner()


def singular_vectors(model: nn.Module) -> dict[str, Tensor]:
    """Return the only buffers that training changes, by their names."""
    return {name: vector for norm in _norms(model) for name, vector in norm.vectors.items()}


def power_iterate(model: nn.Module) -> None:
    """Iterate as one forward pass would, unless that was already done at these weights."""
    if not (norms := [norm for norm in _norms(model) if norm.is_training]):
        return
    last = _ITERATED_AT.get(model)
    if last is None or not torch.equal(last, _checksums(model)):
        for norm in norms:
            norm.iterate()
        _ITERATED_AT[model] = _checksums(model)


@contextmanager
def paused_power_iteration(model: nn.Module) -> Iterator[None]:
    """Inside the block, `power_iterate` changes the vectors, and no forward pass does."""
    with ExitStack() as undo:
        for norm in _norms(model):
            undo.enter_context(norm.paused())
        yield


@contextmanager
def fixed_spectral_norms(model: nn.Module, *, dry_run: bool = False) -> Iterator[None]:
    """Iterate now, and not inside the block. After a dry run, the vectors are put back."""
    with ExitStack() as undo:
        norms = _norms(model)
        if norms and not dry_run:
            power_iterate(model)
        for norm in norms:
            if dry_run and norm.is_training:
                for vector in norm.vectors.values():
                    undo.callback(vector.copy_, vector.clone())
                norm.iterate()
            undo.enter_context(norm.paused())
        yield


def _norms(model: nn.Module) -> list[_Norm]:
    norms = []
    for name, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                keys = [f"{hook.name}_{side}" for side in "uv"]
                vectors = {f"{name}.{key}".lstrip("."): module.get_buffer(key) for key in keys}
                norms.append(_Norm(hook, module, vectors))
        for key, part in module.named_children() if isinstance(module, ParametrizationList) else ():
            # That of a vector is exact, and has no buffers.
            if isinstance(part, _SpectralNorm) and part._buffers:
                norms.append(_Norm(part, module, dict(part.named_buffers(f"{name}.{key}"))))
    return norms


def _checksums(model: nn.Module) -> Tensor:
    tensors = (*model.parameters(), *singular_vectors(model).values())
    return torch.stack([checksum(each).long() for each in tensors]).cpu()
