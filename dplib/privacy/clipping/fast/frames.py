"""Which of a model's layers is running, read from Python's stack so that no hook is needed."""

from collections.abc import Container, Iterable
from types import FrameType

from torch import nn

_CALL = nn.Module._call_impl.__code__


def running_layer(
    frames: Iterable[tuple[FrameType, int]], layers: Container[nn.Module]
) -> nn.Module | None:
    """Return the first of `layers` that is being called in one of the frames."""
    called = (frame.f_locals["self"] for frame, _ in frames if frame.f_code is _CALL)
    return next((module for module in called if module in layers), None)
