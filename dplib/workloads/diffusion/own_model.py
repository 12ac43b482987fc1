"""A user's own model for series, named in params.yaml as `workload: package.module:factory`."""

import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dplib.errors import InputError
from dplib.own_code import Code, changed_modules
from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.precision import in_float32
from dplib.workloads.diffusion.features import masked_mean, window_scale
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.windows import WindowShape, without_target


def build(factory_name: str, shape: WindowShape, options: dict[str, Any]) -> nn.Module:
    """Call `factory(shape, **options)`, looking for its module in the current folder first."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        factory = pkgutil.resolve_name(factory_name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"the workload {factory_name} cannot be imported: {error}. Put its module in the "
            "workspace, or install it"
        ) from None
    try:
        inspect.signature(factory).bind(shape, **options)
    except TypeError as error:
        raise InputError(
            f"{factory_name} should take the window's shape, then the keys of `options`: {error}"
        ) from None
    module = factory(shape, **options)
    if not isinstance(module, nn.Module):
        raise InputError(f"{factory_name} should return a torch.nn.Module")
    return module


def check_release_code(trained: str, code: Code | None, named: str) -> None:
    """Refuse other code than a release was trained with. One with no hashes goes with any."""
    if not code:
        return
    if named != trained:
        raise InputError(f"this release was trained with other code; give --workload {trained}")
    if changed := changed_modules(code):
        raise InputError(
            f"this release was trained with other code: {', '.join(changed)} has been edited or is "
            "missing here. Restore the code whose SHA-256 is under `code` in its config.json; or, "
            "in its workspace, pay for a new model with `dplib retrain NAME` and `dvc repro`"
        )


def loss(module: nn.Module, batch: Batch) -> Tensor:
    """The module's own `loss`, or else the squared error in units of each window's deviation."""
    if callable(own := getattr(module, "loss", None)):
        with in_float32(module):
            return own(batch)
    _, deviation = window_scale(batch["values"], batch["observed"])
    errors = ((_point(module, without_target(batch)) - batch["target"]) / deviation).square()
    return masked_mean(errors.flatten(1), batch["wanted"].flatten(1), 1)[:, 0]


def predict(module: nn.Module, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
    """The module's output as the mean, with its own `sample` or else with no spread."""
    mean = _point(module, batch)
    if callable(own := getattr(module, "sample", None)):
        with in_float32(module):
            return Prediction(mean, own(batch, noise))
    return Prediction(mean, mean[..., None].expand_as(noise))


def _point(module: nn.Module, batch: Batch) -> Tensor:
    with in_float32(module):
        point = module(batch)
    if not isinstance(point, Tensor) or point.shape != batch["wanted"].shape:
        raise InputError(
            f"{type(module).__name__}.forward should return a tensor of shape "
            "(rows, channels, horizon): a value for each hidden step"
        )
    return point
