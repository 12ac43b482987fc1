"""The rule for a call that has none of its own: `vmap` differentiates it for each unit.

The call runs again on each unit's rows alone, so a unit's gradient is made of nothing but its own
inputs and output gradients. That gradient is formed in full, while the model's other layers keep
their cheaper rules.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp, vmap
from torch.utils._pytree import TreeSpec, tree_structure, tree_unflatten

from dplib.privacy.clipping.fast.layers import Arguments, LayerRule
from dplib.privacy.clipping.fast.recording import by_position
from dplib.privacy.clipping.fast.routes import Step, Unsupported


class _GeneralRule(LayerRule):
    def bind(self, args: Any, kwargs: Arguments) -> Arguments:
        return by_position(args, kwargs)


def general_rule(step: Step, args: Any, kwargs: Arguments) -> LayerRule:
    """Return a rule for this one call."""
    piece = partial(_unit_gradients, step, tree_structure((args, kwargs)))
    return _GeneralRule((), frozenset(step.operands), piece)


def _unit_gradients(
    step: Step, nesting: TreeSpec, call: Arguments, operand: str, grad: Tensor, units: int
) -> Tensor:
    call = {key: x.detach() if isinstance(x, Tensor) else x for key, x in call.items()}

    def of_one_unit(*own: Tensor) -> Tensor:
        own_grad, *data = (x.movedim(0, step.axis) for x in own)

        def output(weight: Tensor) -> Tensor:
            given = call | dict(zip(step.data, data, strict=True)) | {operand: weight}
            args, kwargs = tree_unflatten([given[str(n)] for n in range(len(given))], nesting)
            return step.signature.function(*args, **kwargs)

        return vjp(output, call[operand])[1](own_grad)[0]

    by_unit = [x.unflatten(0, (units, -1)) for x in (grad, *(call[key] for key in step.data))]
    try:
        with warnings.catch_warnings():
            # Where it has no batched kernel, vmap loops over this call alone.
            warnings.filterwarnings("ignore", "There is a performance drop")
            # A second draw would not be the one that the loss used.
            return vmap(of_one_unit, randomness="error")(*by_unit)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError):
        assert step.general is not None
        raise Unsupported(*step.general) from None  # the error itself might quote the rows
