"""A forward pass must leave the model unchanged: what it stores is neither clipped nor noised."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from traceback import clear_frames

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dplib.errors import InputError, memory_errors
from dplib.privacy.transfers import to_host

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
                "fixed with .eval(). dplib.replace_batch_norm(model) puts in GroupNorm for you."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(f"Layer {describe(name, module)} {RESCALES_ROWS}")


def has_backward_hooks(model: nn.Module) -> bool:
    """Whether code of the user's would see a whole batch's gradient."""
    for module in _modules(model):
        if module._backward_hooks or module._backward_pre_hooks:
            return True
        for parameter in module._parameters.values():
            if parameter is not None and parameter._backward_hooks:
                return True
    return False


def _modules(model: nn.Module) -> list[nn.Module]:
    """The same modules as `model.modules()`, which spends most of its time on their names."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen and child is not None:
                seen.add(id(child))
                found.append(child)
    return found


@contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """Undo what one pass assigns to the modules' attributes, so that no later pass can read it.

    Floats, buffers and tensors written in place are refused: they are statistics, not caches.
    `unchanged` would miss one that a later unit happens to set back. What cannot be undone is
    refused after an error too, since the caller may catch that and go on.
    """
    saved = [(module, vars(module).copy(), _buffers(module)) for module in _modules(model)]
    types = set(map(type, chain.from_iterable([attributes.values() for _, attributes, _ in saved])))
    has_tensors = any(issubclass(each, Tensor) for each in types)
    versions = [
        (module, kind, key, x, x._version)
        for module, attributes, buffers in saved
        if buffers or has_tensors
        for kind, held in (("attribute", attributes), ("buffer", buffers))
        for key, x in held.items()
        if isinstance(x, Tensor) and not x.is_inference()  # those cannot be written to
    ]
    has_ended = False
    try:
        yield
        has_ended = True
    finally:
        changed = []
        for module, before, buffers in saved:
            for key, buffer in module._buffers.items():
                if buffer is not buffers.get(key) and not _same(buffer, buffers.get(key)):
                    changed.append((module, "buffer", key))
            now = vars(module)
            # Most passes assign nothing, and leave the very same objects in the same order.
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                floats = _new_floats(now, before) if has_ended else []
                changed += [(module, "attribute", key) for key in floats]
            now.clear()
            now.update(before)
        changed += [(each, kind, key) for each, kind, key, x, was in versions if x._version != was]
        if changed:
            module, kind, key = changed[0]
            name = next((name for name, each in model.named_modules() if each is module), "")
            _refuse_changes([f"{kind} {key!r} of {describe(name, module)}"])


def _new_floats(now: dict[str, object], before: dict[str, object]) -> list[str]:
    return [
        key
        for key, x in now.items()
        if isinstance(x, float) and x is not before.get(key) and x != before.get(key)
    ]


@contextmanager
def unchanged(model: nn.Module, *, is_private: bool = False) -> Iterator[None]:
    """Refuse a model whose state changes inside the block. Its buffers are put back.

    That holds when memory runs out too: a second try would take the changed state for granted.
    A parameter cannot be put back. So if the block `is_private`, one that changed is erased, or a
    caller who catches the refusal could release it.
    """
    # Values are compared, since a write through `.data` leaves no trace in a version counter.
    checksums, numbers = _checksums(model), _numbers(model)
    saved = [
        (name, module, _buffers(module), _copies(_buffers(module)))
        for name, module in model.named_modules()
    ]

    def restore_buffers() -> list[str]:
        equal = _equal_copies([(module, values) for _, module, _, values in saved])
        return [
            f"buffer {key!r} of {describe(name, module)}"
            for name, module, buffers, values in saved
            for key in _restore(module, buffers, values, equal)
        ]

    def erase_parameters() -> list[str]:
        names = _changed_parameters(model, checksums)
        for weight in map(model.get_parameter, names if is_private else ()):
            weight.data = torch.full_like(weight, torch.nan if weight.is_floating_point() else 0)
        return [f"parameter {name}" for name in names]

    @memory_errors()  # so that nothing is tried again if the check itself lacks memory
    def check() -> None:
        changed = restore_buffers() + erase_parameters()
        changed += [f"attribute {name}" for name, _ in _numbers(model).items() - numbers.items()]
        _refuse_changes(changed)

    try:
        yield
    except torch.OutOfMemoryError as error:
        clear_frames(error.__traceback__)  # which hold the activations
        check()
        raise
    except BaseException:
        restore_buffers()
        if is_private:
            erase_parameters()
        raise
    check()


def _refuse_changes(changed: list[str]) -> None:
    if changed:
        raise InputError(
            f"The forward pass changes {changed[0]}, which could carry private rows into the "
            "release without noise. Stop the update (.eval() on that layer, or "
            "track_running_stats=False), or use a layer without state. If it is a cache, fill it "
            "first by running the model on made-up rows."
        )


def checksum(tensor: Tensor) -> Tensor:
    """The wrapping sum of a tensor's bits, which needs no copy of a large model."""
    integer = _INTEGERS[min(tensor.element_size(), 8)]
    return tensor.detach().view(integer).sum(dtype=integer)


def _checksums(model: nn.Module) -> dict[str, Tensor]:
    return {name: checksum(parameter) for name, parameter in model.named_parameters()}


def _changed_parameters(model: nn.Module, before: dict[str, Tensor]) -> list[str]:
    """Compare with earlier checksums. The host reads both sets at once."""
    after = _checksums(model)
    read = [int(checksum) for checksum in to_host([*before.values(), *after.values()])]
    was, now = dict(zip(before, read, strict=False)), read[len(before) :]
    return [name for name, checksum in zip(after, now, strict=True) if was.get(name) != checksum]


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


def _equal_copies(saved: list[tuple[nn.Module, dict[str, Tensor]]]) -> set[int]:
    """The ids of the copies that plainly equal their buffers still. The host waits once."""
    differs = {
        id(copy): (buffer != copy).any()
        for module, copies in saved
        for key, copy in copies.items()
        if key in module._buffers and (buffer := module._buffers[key]) is not None
        if _form(buffer) == _form(copy) and buffer.layout == copy.layout == torch.strided
    }
    answers = to_host(list(differs.values()))
    return {copy for copy, answer in zip(differs, answers, strict=True) if not answer}


def _restore(
    module: nn.Module, buffers: dict[str, Tensor | None], values: dict[str, Tensor], equal: set[int]
) -> list[str]:
    """Put a module's buffers back, and return the keys of those that had changed."""
    now = _buffers(module)
    changed = [
        key
        for key in now | buffers
        if id(values.get(key)) not in equal and not _same(now.get(key), values.get(key))
    ]
    for key in changed:
        if key not in buffers:
            del module._buffers[key]
            continue
        module._buffers[key] = original = buffers[key]
        if original is not None:
            original.data = values[key]
    return changed


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


@memory_errors()  # or a sum would be tried again with this unchecked
def _same(now: Tensor | None, before: Tensor | None) -> bool:
    if now is None or before is None:
        return now is before
    if _form(now) != _form(before):
        return False
    now, before = now.to_dense(), before.to_dense()
    return torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)
