"""Per-unit gradient clipping: exact on any PyTorch model, or refused."""

from dplib.privacy.clipping.allocator import keep_freed_memory
from dplib.privacy.clipping.blocks import Blocks, hidden_matrices
from dplib.privacy.clipping.clipper import ClippedSum, Clipper, clipped_sum
from dplib.privacy.clipping.objective import Batch, LossFn
from dplib.privacy.clipping.ragged import Ragged
from dplib.privacy.clipping.stand_in import stand_in_like
from dplib.privacy.clipping.styles import Style

__all__ = [
    "Batch",
    "Blocks",
    "ClippedSum",
    "Clipper",
    "LossFn",
    "Ragged",
    "Style",
    "clipped_sum",
    "hidden_matrices",
    "keep_freed_memory",
    "stand_in_like",
]
