"""Finds the steps of a model's recurrences in a recording, so that their growth can be watched.

Growth shows only in a gradient. Steps that reach the loss with none, as those of a frozen encoder
or before a `detach` do, cannot be watched.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from dplib.privacy.clipping.fast.cells import CELLS, SINGLE_STEPS
from dplib.privacy.clipping.fast.recording import Call, Recording, name_of
from dplib.privacy.clipping.fast.recurrent import scan, slot

_LEAST_STEPS = 8  # a weight with this many uses in a pass is taken for a recurrence
_PRODUCT = re.compile("linear|matmul|mm$|mv$|einsum|tensordot|^conv")  # in a call's name


def recurring_weights(
    recording: Recording, trained: Sequence[str | None], is_shared: Callable[[int], bool]
) -> list[str | None]:
    """Name each call's weight if it recurs: its `trained` one, or a fixed one in a product."""
    origins: dict[int, int] = {}  # so that a weight is known again after a transpose
    weights = []
    for call, weight in zip(recording.calls, trained, strict=True):
        shared = [n for n in call.inputs if is_shared(n) and recording.values[n].floating]
        shared.sort(key=lambda n: -recording.values[n].shape.numel())
        if shared:
            origin = origins.get(shared[0], shared[0])
            if all(map(is_shared, call.outputs)):
                origins |= dict.fromkeys(call.outputs, origin)
            elif weight is None and _PRODUCT.search(name_of(call.signature.function)):
                weight = f"fixed tensor {origin}"
        weights.append(weight)
    uses = Counter(weights)
    return [weight if uses[weight] >= _LEAST_STEPS else None for weight in weights]


def unwatched_call(recording: Recording, weights: Sequence[str | None]) -> Call | None:
    """Return a call at which a recurrence has no gradient, if the loss depends on one."""
    behind: dict[int, Counter[Hashable]] = {}  # the longest run of each weight's steps
    causes: dict[int, Call] = {}
    for call, weight in zip(recording.calls, weights, strict=True):
        if call.signature.function is slot or name_of(call.signature.function).endswith("_like"):
            continue  # it takes only a shape from its input
        steps = Counter[Hashable]()
        for n in call.inputs:
            steps |= behind.get(n, Counter())
        steps += _own_steps(recording, call, weight)
        cause = next((causes[n] for n in call.inputs if n in causes), None)
        floats = [n for n in call.outputs if recording.values[n].floating]
        learning = [n for n in floats if recording.values[n].needs_gradient]
        behind |= dict.fromkeys(learning or floats, steps)
        if floats and not learning and max(steps.values(), default=0) >= _LEAST_STEPS:
            cause = cause or call
        if cause and call.in_place:  # a write through a view cannot be followed to the loss
            return cause
        if cause:
            causes |= dict.fromkeys(call.outputs, cause)
    return causes.get(recording.losses)


def _own_steps(recording: Recording, call: Call, weight: str | None) -> Counter[Hashable]:
    """A whole layer counts as long, since real rows may have more steps than these."""
    function = call.signature.function
    if function is scan:
        is_single = recording.values[call.outputs[0]].shape[1] == 1
        return Counter({call.layer: 1 if is_single else _LEAST_STEPS})
    if function in CELLS or function in SINGLE_STEPS:
        return Counter({call.layer: _LEAST_STEPS if function in CELLS else 1})
    return Counter({weight: 1} if weight else {})
