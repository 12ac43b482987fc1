"""A user's own model for series, named in params.yaml as `workload: package.module:factory`."""

from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.precision import in_float32
from dplib.workloads.diffusion.features import masked_mean, window_scale
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.windows import without_target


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
