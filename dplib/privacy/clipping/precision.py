"""Passes in full float32, whatever the weights' dtype and torch's settings.

How a row is rounded depends on the kernel, and so on the rows beside it. In half precision that is
enough for one unit to move the sum by more than its own gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from dplib.privacy.clipping.recomputation import RecomputedMode

_HALVES = (torch.float16, torch.bfloat16)


def widened(values: Tensor) -> Tensor:
    """A half-precision tensor in float32, and any other as it is."""
    return values.float() if values.dtype in _HALVES else values


class Float32Copies:
    """Float32 copies of a model's half-precision tensors. It is falsy if there are none."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = [x for x in (*model.parameters(), *model.buffers()) if x.dtype in _HALVES]
        self._copies: list[Tensor] = []
        self._in_use = False

    def __bool__(self) -> bool:
        return bool(self._tensors)

    @contextmanager
    def in_use(self, write_back: bool = False) -> Iterator[None]:
        """Point the model at the copies, which keep their digits from one block to the next.

        The parameters stay the same objects, so optimisers and closures see the copies too.
        """
        if self._in_use:
            yield
            return
        originals = [tensor.data for tensor in self._tensors]
        self._copies = self._copies or [each.float() for each in originals]
        self._in_use = True
        try:
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                tensor.data = copy
            yield
        finally:
            self._in_use, self._copies = False, [tensor.data for tensor in self._tensors]
            for tensor, original in zip(self._tensors, originals, strict=True):
                if write_back and not torch.equal(tensor.data, original):
                    original.copy_(tensor.data)
                tensor.data = original


class WithoutHalves(RecomputedMode):
    """Turns casts to half precision into casts to float32."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.follow_checkpoint()
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("half", "bfloat16"):
            func = Tensor.float
        elif name not in ("view", "__get__"):  # which read bits and attributes, and round nothing
            args, kwargs = [*map(_widen, args)], {key: _widen(x) for key, x in kwargs.items()}
        return func(*args, **kwargs)


def _widen(argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument in _HALVES:
        return torch.float32
    return widened(argument) if isinstance(argument, Tensor) else argument


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Run a model of any precision on float32 inputs, as it ran when it was trained."""
    with ExitStack() as stack:
        if copies := Float32Copies(model):
            stack.enter_context(copies.in_use())
            stack.enter_context(WithoutHalves())
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep TF32, which is cuDNN's default, and bfloat16 out of float32 products.

    The inference kernels of torch's transformer layers are turned off too. A frozen encoder would
    use them in the loop alone, and they give other values at padded positions.
    """
    cuda, cudnn, mkldnn = cast(
        Any, (torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn)
    )
    backends = (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    before = [backend.fp32_precision for backend in backends]
    with ExitStack() as undo:
        fused = torch.backends.mha
        undo.callback(fused.set_fastpath_enabled, fused.get_fastpath_enabled())
        fused.set_fastpath_enabled(False)
        if "tf32" in before or "bf16" in before:
            for backend, precision in zip(backends, before, strict=True):
                undo.callback(setattr, backend, "fp32_precision", precision)
            # torch has an older set of flags, and raises on reading one that the newer contradict.
            # Models read them, so they are set too, unless they were contradicted already.
            with suppress(RuntimeError):
                undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            with suppress(RuntimeError):
                matmul = torch.get_float32_matmul_precision()
                undo.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
            for backend in backends:
                backend.fp32_precision = "ieee"
        yield
