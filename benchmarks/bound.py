"""How far one row moves the clipped sum, in clip norms, at each precision. The bound is 1.

    python -m benchmarks.bound [--device cuda]

The other rows are identical, so their rounding errors add up. The added row is either ordinary, or
so large that its whole micro-batch leaves the fast path and is computed by other kernels.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import typer
from torch import Tensor, nn

from benchmarks.workloads import Workload, dit, mnist_cnn
from dplib.privacy.clipping import Batch, Clipper, stand_in_like

_CLIP_NORM = 1e-3  # so small that every row is clipped
_MOST = 1.01
_LARGE = 100
_MODELS: dict[str, Callable[[], Workload]] = {
    "CNN": lambda: mnist_cnn(rows=1),
    "DiT": lambda: dit(width=32, tokens=8, rows=1),
}


@dataclass(frozen=True)
class Setting:
    tf32: bool = False  # whether the program has turned TF32 on
    autocast: bool = False
    dtype: torch.dtype = torch.float32
    is_guarded: bool = True  # or else the loss turns TF32 on again, where dplib had turned it off


_SETTINGS = {
    "float32, torch's defaults": Setting(),
    "float32, TF32 turned on": Setting(tf32=True),
    "`autocast`": Setting(autocast=True),
    "bfloat16 weights": Setting(dtype=torch.bfloat16),
    "For comparison: TF32 forced on in the model's passes": Setting(tf32=True, is_guarded=False),
}


def main(device: str = "cpu", rows: int = 1023) -> None:
    print(f"| Precision | {' | '.join(f'{name}, clip norms moved' for name in _MODELS)} |")
    print("|---|" + "---|" * len(_MODELS))
    holds = True
    for name, setting in _SETTINGS.items():
        moves = [_largest_move(build, setting, device, rows) for build in _MODELS.values()]
        print(f"| {name} | {' | '.join(f'{move:.4f}' for move in moves)} |", flush=True)
        holds &= not setting.is_guarded or all(move <= _MOST for move in moves)
    print(f"the bound {'holds' if holds else 'is broken'} beside {rows:,} identical rows")
    sys.exit(not holds)


def _largest_move(build: Callable[[], Workload], setting: Setting, device: str, rows: int) -> float:
    torch.manual_seed(0)
    _allow_tf32(matmul=setting.tf32)
    workload = _with_branch(build(), setting)
    model, row = workload.model.to(device, setting.dtype), workload.batch
    clipper = Clipper(
        model, workload.loss_fn, stand_in_like(row), clip_norm=_CLIP_NORM, autocast=setting.autocast
    )
    if clipper.path != ("loop" if setting.autocast else "fast"):
        sys.exit(f"error: the model took an unexpected path: {clipper.reason}")

    def total(batch: Batch) -> Tensor:
        return torch.cat([x.flatten().double() for x in clipper(batch).gradients.values()])

    def with_row(scale: float) -> Batch:
        added = {key: scale * x if x.is_floating_point() else x for key, x in row.items()}
        return {key: torch.cat([added[key], alike[key]]) for key in row}

    alike = {key: x.expand(rows, *x.shape[1:]) for key, x in row.items()}
    without = total(alike)
    moves = ((total(with_row(scale)) - without).norm() for scale in (-1, _LARGE))
    return float(torch.stack([*moves]).max()) / _CLIP_NORM


def _with_branch(workload: Workload, setting: Setting) -> Workload:
    """Give the loss a branch that only a very large row takes."""
    key = next(iter(workload.batch))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        if not setting.is_guarded:
            _allow_tf32(matmul=True)
        x = batch[key]
        return workload.loss_fn(model, batch if (x < _LARGE).all() else batch | {key: x / _LARGE})

    return replace(workload, loss_fn=loss_fn)


def _allow_tf32(matmul: bool) -> None:
    """Allow TF32 in convolutions, as torch does by default, and perhaps in products too."""
    backends: Any = torch.backends
    backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = True, matmul


if __name__ == "__main__":
    typer.run(main)
