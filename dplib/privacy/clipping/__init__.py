"""Per-unit gradient clipping: exact on any PyTorch model, or refused."""

from dplib.privacy.clipping.allocator import keep_freed_memory
from dplib.privacy.clipping.clipper import ClippedSum, Clipper, clipped_sum
from dplib.privacy.clipping.objective import Batch, LossFn
from dplib.privacy.clipping.ragged import Ragged
from dplib.privacy.clipping.stand_in import stand_in_like
from dplib.privacy.clipping.styles import Style

__all__ = [
    "Batch",
    "ClippedSum",
    "Clipper",
    "LossFn",
    "Ragged",
    "Style",
    "clipped_sum",
    "keep_freed_memory",
    "stand_in_like",
]
