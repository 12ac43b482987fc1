"""Train models under differential privacy. The names here are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.startup import refuse_copied_code

if TYPE_CHECKING:
    from dplib.fitting.accounts import Account
    from dplib.fitting.fit import fit
    from dplib.fitting.loop import PrivateLoop
    from dplib.privacy.clipping import clipped_sum
    from dplib.privacy.statement import Statement
    from dplib.release.loading import Release, load
    from dplib.training.batch_norm import replace_batch_norm
    from dplib.training.sample_losses import per_sample_loss
    from dplib.workloads.common.own.shapes import ImageShape, TableShape, TextShape
    from dplib.workloads.common.series.config import Bounds
    from dplib.workloads.common.series.layers import AdaLNZero
    from dplib.workloads.diffusion.windows import WindowShape

__all__ = [
    "Account",
    "AdaLNZero",
    "Bounds",
    "ImageShape",
    "InputError",
    "PrivateLoop",
    "Release",
    "Statement",
    "TableShape",
    "TextShape",
    "WindowShape",
    "clipped_sum",
    "fit",
    "load",
    "per_sample_loss",
    "replace_batch_norm",
]

# Imported on first use, since torch takes seconds and most commands do without it.
_HOMES = {
    "Account": "dplib.fitting.accounts",
    "AdaLNZero": "dplib.workloads.common.series.layers",
    "Bounds": "dplib.workloads.common.series.config",
    "ImageShape": "dplib.workloads.common.own.shapes",
    "PrivateLoop": "dplib.fitting.loop",
    "Release": "dplib.release.loading",
    "Statement": "dplib.privacy.statement",
    "TableShape": "dplib.workloads.common.own.shapes",
    "TextShape": "dplib.workloads.common.own.shapes",
    "WindowShape": "dplib.workloads.diffusion.windows",
    "clipped_sum": "dplib.privacy.clipping",
    "fit": "dplib.fitting.fit",
    "load": "dplib.release.loading",
    "per_sample_loss": "dplib.training.sample_losses",
    "replace_batch_norm": "dplib.training.batch_norm",
    "use_installed": "dplib.workspace.paths",  # for a workspace's `tasks` and `flows` alone
}

refuse_copied_code()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dplib' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
