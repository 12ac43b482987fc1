"""Replace BatchNorm, which mixes the rows of a batch, with a normalisation within each row."""

import math
import warnings
from typing import cast

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dplib.errors import InputError
from dplib.privacy.clipping.bound.state import describe
from dplib.training.weights import uncompiled

_LAZY = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_BATCH_NORMS = (_BatchNorm, *_LAZY)
_MOST_GROUPS = 32  # Wu and He (2018)


def replace_batch_norm(model: nn.Module) -> nn.Module:
    """Replace every BatchNorm in `model` with a GroupNorm, in place, and return the model.

    Each new layer takes over the very same weight and bias, so an optimiser that was built earlier
    still trains them. The running statistics are dropped, which changes a trained model's outputs.
    Images and volumes get up to 32 groups. BatchNorm1d gets one, since its input may have a single
    value for each channel.

    Example:
        >>> replace_batch_norm(nn.Sequential(nn.Conv2d(3, 48, 3), nn.BatchNorm2d(48)))[1].num_groups
        16
    """
    # All are made before any is put in, so that a refusal leaves the model as it was.
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORMS):
            replacements[module] = _group_norm(name, module)
    for parent in [*model.modules()]:
        for name, child in parent._modules.items():  # a shared layer under each of its names
            if child is not None and uncompiled(child) in replacements:
                parent._modules[name] = replacements[uncompiled(child)]
    return replacements.get(uncompiled(model), model)


def _group_norm(name: str, module: nn.Module) -> nn.Module:
    layer, old = f"replace_batch_norm: {describe(name, module)}", cast(_BatchNorm, module)
    if isinstance(module, _LAZY):
        raise InputError(f"{layer} has no size yet; run the model once on made-up rows")
    is_plain = type(old).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    if not is_plain or old._modules or old._forward_hooks or old._forward_pre_hooks:
        raise InputError(
            f"{layer} has code or hooks of its own, which would be lost; replace that layer "
            "yourself, with a GroupNorm and whatever else it does"
        )
    has_maps = isinstance(old, nn.BatchNorm2d | nn.BatchNorm3d)
    if not has_maps and old.num_features < 3:
        warnings.warn(
            f"{layer} has fewer than 3 features, so on inputs of the shape (rows, features) a "
            "GroupNorm keeps a sign at most; for such inputs, put nn.Identity() in its place",
            stacklevel=3,
        )
    groups = math.gcd(_MOST_GROUPS, old.num_features) if has_maps else 1
    new = nn.GroupNorm(groups, old.num_features, old.eps, old.affine)
    new.weight, new.bias = old.weight, old.bias
    return new.train(old.training)
