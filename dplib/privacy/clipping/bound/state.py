"""A forward pass must leave the model unchanged: what it stores is neither clipped nor noised."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dplib.errors import InputError

RESCALES_ROWS = "rescales the rows that it looks up, and so records them. Set max_norm=None."

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def describe(name: str, module: nn.Module) -> str:
    kind = type(module).__name__
    return f"{name} ({kind})" if name else f"the model ({kind})"


def refuse_leaky_layers(model: nn.Module) -> None:
    """Refuse the standard layers that are known to mix rows or to store what they saw."""
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            raise InputError(
                f"Layer {describe(name, module)} normalises by statistics of the batch, so one row "
                "changes the others. Use GroupNorm or LayerNorm, or keep its running statistics "
                "fixed with .eval()."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(f"Layer {describe(name, module)} {RESCALES_ROWS}")


def has_backward_hooks(model: nn.Module) -> bool:
    """Whether code of the user's would see a whole batch's gradient."""
    return any(
        module._backward_hooks
        or module._backward_pre_hooks
        or any(p is not None and p._backward_hooks for p in module._parameters.values())
        for module in model.modules()
    )


@contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """Undo what one pass assigns to the modules' attributes, so that no later pass can read it.

    Floats, buffers and tensors written in place are refused: they are statistics, not caches.
    `unchanged` would miss one that a later unit happens to set back.
    """
    saved = [
        (name, module, dict(vars(module)), _buffers(module))
        for name, module in model.named_modules()
    ]
    versions = [
        (f"{kind} {key!r} of {describe(name, module)}", x, x._version)
        for name, module, attributes, buffers in saved
        for kind, held in (("attribute", attributes), ("buffer", buffers))
        for key, x in held.items()
        if isinstance(x, Tensor) and not x.is_inference()  # those cannot be written to
    ]
    changed = []
    try:
        yield
    finally:
        for name, module, before, buffers in saved:
            for key, x in vars(module).items():
                if isinstance(x, float) and x is not before.get(key) and x != before.get(key):
                    changed.append(f"attribute {key!r} of {describe(name, module)}")
            for key, buffer in module._buffers.items():
                if buffer is not buffers.get(key) and not _same(buffer, buffers.get(key)):
                    changed.append(f"buffer {key!r} of {describe(name, module)}")
            vars(module).clear()
            vars(module).update(before)
    _refuse_changes(changed + [what for what, x, version in versions if x._version != version])


@contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Refuse a model whose state changes inside the block. Its buffers are put back."""
    # Values are compared, since a write through `.data` leaves no trace in a version counter.
    checksums, numbers = _checksums(model), _numbers(model)
    saved = [
        (name, module, _buffers(module), _copies(_buffers(module)))
        for name, module in model.named_modules()
    ]
    try:
        yield
    finally:
        changed = [
            f"buffer {key!r} of {describe(name, module)}"
            for name, module, buffers, values in saved
            for key in _restore(module, buffers, values)
        ]
    changed += [f"parameter {name}" for name, _ in _checksums(model).items() - checksums.items()]
    changed += [f"attribute {name}" for name, _ in _numbers(model).items() - numbers.items()]
    _refuse_changes(changed)


def _refuse_changes(changed: list[str]) -> None:
    if changed:
        raise InputError(
            f"The forward pass changes {changed[0]}, which could carry private rows into the "
            "release without noise. Stop the update (.eval() on that layer, or "
            "track_running_stats=False), or use a layer without state. If it is a cache, fill it "
            "first by running the model on made-up rows."
        )


def _checksums(model: nn.Module) -> dict[str, int]:
    """The wrapping sum of each parameter's bits, which needs no copy of a large model."""
    sums = {}
    for name, parameter in model.named_parameters():
        integer = _INTEGERS[min(parameter.element_size(), 8)]
        sums[name] = parameter.detach().view(integer).sum(dtype=integer)
    return {name: int(checksum) for name, checksum in sums.items()}


def _numbers(model: nn.Module) -> dict[str, float]:
    """Running statistics are sometimes kept in plain attributes."""
    return {
        f"{key!r} of {describe(name, module)}": value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, float)
    }


def _buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(module._buffers.items())


def _copies(buffers: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {key: buffer.detach().clone() for key, buffer in buffers.items() if buffer is not None}


def _restore(
    module: nn.Module, buffers: dict[str, Tensor | None], values: dict[str, Tensor]
) -> list[str]:
    """Put a module's buffers back, and return the keys of those that had changed."""
    now = _buffers(module)
    changed = [key for key in now | buffers if not _same(now.get(key), values.get(key))]
    for key in changed:
        if key not in buffers:
            del module._buffers[key]
            continue
        module._buffers[key] = original = buffers[key]
        if original is not None:
            original.data = values[key]
    return changed


def _same(now: Tensor | None, before: Tensor | None) -> bool:
    if now is None or before is None:
        return now is before
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return False
    now, before = now.to_dense(), before.to_dense()
    return torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)
