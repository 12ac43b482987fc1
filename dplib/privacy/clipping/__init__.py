"""Per-unit gradient clipping: exact on any PyTorch model, or refused.

`clipper.py` and `bound/` enforce the bound. `fast/` measures the same gradients more quickly, and
is used only after `validation/` has compared it with the reference path on made-up rows.
"""

from dplib.files import keep_freed_memory
from dplib.privacy.clipping.batches import Batch, Ragged, stand_in_like
from dplib.privacy.clipping.bound.accumulator import ClippedSum, Style
from dplib.privacy.clipping.bound.blocks import Blocks, hidden_matrices
from dplib.privacy.clipping.bound.reference import Client, Update
from dplib.privacy.clipping.clipper import Clipper, clipped_sum
from dplib.privacy.clipping.row_loss import LossFn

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
