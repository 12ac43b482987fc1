"""Per-unit gradient clipping: exact on any PyTorch model, or refused."""

from dplib.privacy.clipping.allocator import keep_freed_memory
from dplib.privacy.clipping.blocks import Blocks, hidden_matrices
from dplib.privacy.clipping.client import Client, Update
from dplib.privacy.clipping.clipper import Clipper, clipped_sum
from dplib.privacy.clipping.example_batch import stand_in_like
from dplib.privacy.clipping.objective import Batch, LossFn
from dplib.privacy.clipping.ragged import Ragged
from dplib.privacy.clipping.styles import Style
from dplib.privacy.clipping.tally import ClippedSum

__all__ = [
    "Batch",
    "Blocks",
    "Client",
    "ClippedSum",
    "Clipper",
    "LossFn",
    "Ragged",
    "Style",
    "Update",
    "clipped_sum",
    "hidden_matrices",
    "keep_freed_memory",
    "stand_in_like",
]
