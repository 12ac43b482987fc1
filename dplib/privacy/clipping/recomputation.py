"""Gradient checkpointing runs part of a forward pass again during the backward pass.

By then torch has left the function modes that steered the first run. A mode that changes what a
call computes or saves must steer the second run too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import getclosurevars
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import _checkpoint_hook

_CHECKPOINT = f"{_checkpoint_hook.__name__}."  # where its hooks on saved tensors are defined
_innermost_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks


class RecomputedMode(TorchFunctionMode):
    """A mode that stays in force when a checkpoint is recomputed.

    A subclass calls `follow_checkpoint` before each call that it handles.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed = WeakSet[Any]()  # the hooks of the checkpoints met so far

    def resumed(self) -> Callable[[], AbstractContextManager[Any]]:
        """Return what gives the mode for a recomputation that starts at the present call."""
        return lambda: self

    def follow_checkpoint(self) -> bool:
        """Return whether the present call lies inside a checkpoint."""
        hooks = _innermost_hooks(False)
        if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith(_CHECKPOINT):
            return False
        if hooks[0] not in self._followed:
            self._followed.add(hooks[0])
            # torch offers no public way to reach a checkpoint from inside it.
            frame = getclosurevars(hooks[0]).nonlocals["frame"]
            frame.recompute_fn = _under(self.resumed(), frame.recompute_fn)
        return True


def _under(
    mode: Callable[[], AbstractContextManager[Any]], recompute: Callable[..., None]
) -> Callable[..., None]:
    def steered(*inputs: Any) -> None:
        with mode():
            recompute(*inputs)

    return steered
