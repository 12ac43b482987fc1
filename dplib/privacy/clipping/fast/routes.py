"""Plans a fast pass from two recordings with different numbers of rows.

A tensor whose size follows the number of rows belongs to them. Any other is shared, and must not
depend on the rows. A tap goes wherever a shared tensor that needs a gradient meets the rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.fast.layers import RULES
from dplib.privacy.clipping.fast.recording import READS, Call, Recording, Signature, name_of
from dplib.privacy.clipping.fast.recurrences import recurring_weights, unwatched_call

# An operand that has no rule, or is computed from parameters, costs a full gradient for every unit.
_LARGEST_PULL_BACK = 2**22
# Yes-or-no questions about all rows, such as "is any of them padded?", each with its unanimous
# answer: the one that every row would then give alone. `sum() == numel()` is a way to spell `all`.
_QUESTIONS = {
    **dict.fromkeys(("any", "_is_any_true", "__contains__"), False),
    **dict.fromkeys(("all", "_is_all_true", "allclose", "equal", "eq", "__eq__"), True),
}


class Unsupported(Exception):
    """The fast path cannot vouch for this pass; the message says why."""

    def __init__(self, why: str, call: Call | None = None) -> None:
        super().__init__(why)
        self.call = call  # the recorded call at fault, where one is known


class Step(NamedTuple):
    signature: Signature
    operands: tuple[str, ...] = ()  # the shared arguments to take each unit's gradient of
    data: tuple[str, ...] = ()  # the arguments that belong to the rows
    axis: int = 0  # along which the rows lie, in those arguments and in the output
    derives: bool = False  # whether the call computes a shared tensor from parameters
    general: tuple[str, Call] | None = None  # where no rule fits: what to say if vmap fails too
    recurs: str | None = None  # the weight, if the model's own loop uses it step after step


END = Step(Signature(lambda: None, None))  # closes every route, and matches no call


@dataclass(frozen=True)
class Route:
    """One way through the model's branches."""

    steps: tuple[Step, ...]
    layout: dict[str, tuple[torch.dtype, tuple[bool, ...]]]
    unanimous_branches: tuple[bool, ...]  # for each branch on the rows, whether they were unanimous

    def fits(self, batch: Batch) -> bool:
        return self.layout == layout_of(batch)


def layout_of(batch: Batch) -> dict[str, tuple[torch.dtype, tuple[bool, ...]]]:
    """Return what a batch must share with the example: dtypes, and which sizes are 1."""
    return {key: (x.dtype, tuple(size == 1 for size in x.shape[1:])) for key, x in batch.items()}


def plan_route(few: Recording, more: Recording, example_batch: Batch) -> Route:
    """The route that both recordings took. Raises `Unsupported` if the fast path cannot take it."""
    if few.calls != more.calls:
        changed = (b for a, b in zip(few.calls, more.calls, strict=False) if a != b)
        why = "the model's operations change with the number of rows"
        raise Unsupported(why, next(changed, None))
    flow = _Flow(few, more)
    seen = {*few.batch, *(n for call in few.calls for n in call.outputs)}
    if any(n not in seen and not flow.is_shared(n) for n in range(len(few.values))):
        raise Unsupported("rows pass through code that cannot be followed, such as TorchScript")
    steps = (*flow.with_recurrences([*map(flow.step, few.calls)]), END)
    if few.losses in flow.mixed:
        raise flow.mixed[few.losses]
    return Route(steps, layout_of(example_batch), tuple(flow.unanimous_branches))


def is_unanimous(lone_row: Recording) -> bool:
    """Whether a row gives the unanimous answer wherever the model branches on it."""
    flow = _Flow(lone_row, lone_row)
    for call in lone_row.calls:
        flow.follow_branches(call)
    return all(flow.unanimous_branches)


class _Flow:
    """Follows what depends on what, call by call."""

    def __init__(self, few: Recording, more: Recording) -> None:
        self._few, self._more, self._values = few, more, few.values
        self._private = set(few.batch)
        self._unanimous_answers: dict[int, bool] = {}
        self.unanimous_branches: list[bool] = []
        self.mixed: dict[int, Unsupported] = {}  # what several rows may have gone into, and why
        # The largest parameter behind each shared value that needs a gradient.
        self._source = {n: value for n, value in enumerate(few.values) if value.parameter}

    def step(self, call: Call) -> Step:
        try:
            return self._step(call)
        except Unsupported as error:
            error.call = error.call or call
            raise

    def with_recurrences(self, steps: list[Step]) -> list[Step]:
        sources = [
            next(self._source[n].parameter for n in call.inputs if n in self._source)
            if step.operands
            else None
            for step, call in zip(steps, self._few.calls, strict=True)
        ]
        weights = recurring_weights(self._few, sources, self.is_shared)
        if call := unwatched_call(self._few, weights):
            raise Unsupported("a recurrence passes on no gradient to show its rounding", call)
        for place, (weight, call) in enumerate(zip(weights, self._few.calls, strict=True)):
            if weight and self._values[call.outputs[0]].needs_gradient:
                if self._values[call.outputs[0]].is_complex:
                    raise Unsupported("a recurrence meets complex numbers", call)
                axis = min(self._row_dims(call.outputs[0]), default=0)
                if not self._has_rows_along(axis, call.outputs[0]):
                    why = "a recurrence meets a tensor whose first dimension is not the batch"
                    raise Unsupported(why, call)
                steps[place] = steps[place]._replace(recurs=weight, axis=axis)
        return steps

    def _step(self, call: Call) -> Step:
        self._refuse_what_cannot_be_followed(call)
        self.follow_branches(call)
        self._follow_mixing(call)
        outputs = [n for n in call.outputs if self._values[n].needs_gradient]
        shared = [n for n in call.inputs if n in self._source]
        if not (outputs and shared):
            return Step(call.signature)
        if all(self.is_shared(n) for n in outputs):
            largest = max((self._source[n] for n in shared), key=lambda v: v.shape.numel())
            self._source |= dict.fromkeys(outputs, largest)
            return Step(call.signature, derives=True)
        return self._tap(call, shared)

    def _refuse_what_cannot_be_followed(self, call: Call) -> None:
        name = name_of(call.signature.function)
        if name == "register_hook":
            raise Unsupported("a hook on a gradient could mix the rows")
        if call.by_frequency:  # which changes the gradient alone, so no check of losses shows it
            raise Unsupported(f"{name} counts its ids, with any padding that other rows cause")
        if not self._private.isdisjoint(call.sizers):
            raise Unsupported(f"the shape that {name} gives depends on the values of the batch")
        if name in READS and any(n in self.mixed and n not in self._private for n in call.inputs):
            raise Unsupported("the model reads a random draw into Python, for all rows at once")

    def follow_branches(self, call: Call) -> None:
        if self._private.isdisjoint(call.inputs):
            return
        self._private.update(call.outputs)
        name, answer = name_of(call.signature.function), call.signature.answer
        if name in ("eq", "__eq__"):
            is_question = not any(self._values[n].floating for n in call.inputs)
        else:
            is_question = name in _QUESTIONS and self.mixed.keys().isdisjoint(call.inputs)
        if is_question:
            self._unanimous_answers |= dict.fromkeys(call.outputs, _QUESTIONS[name])
        if name in READS:
            unanimous = (
                _QUESTIONS[name] if is_question else self._unanimous_answers.get(call.inputs[0])
            )
            if answer is None or unanimous is None:
                raise Unsupported(f"the model reads values of the batch into Python ({name})")
            self.unanimous_branches.append(answer == unanimous)

    def _follow_mixing(self, call: Call) -> None:
        name = name_of(call.signature.function)
        private = not self._private.isdisjoint(call.inputs)
        earlier = next((self.mixed[n] for n in call.inputs if n in self.mixed), None)
        why = str(earlier) if earlier else None
        if why is None and not all(map(self._is_per_row, call.outputs)):
            if private:
                why = f"{name} gives a result that is not one part per row"
            elif call.random:
                why = f"{name} draws one random value for several rows"
        if why is None and private and self._is_per_row(call.inputs[0]):
            of_rows = self._row_dims(call.inputs[0])
            if any(dim in of_rows and index in self._private for dim, index in call.picks):
                why = f"{name} picks rows by their values"
            elif not of_rows.isdisjoint(call.mixed_dims):
                why = f"{name} runs along the batch"
        if why is None:
            return
        self.mixed |= dict.fromkeys(call.outputs, cause := earlier or Unsupported(why, call))
        # A write through a view reaches tensors that the recording cannot follow.
        if call.in_place and any(map(self._is_per_row, call.outputs)):
            raise cause

    def _tap(self, call: Call, shared: list[int]) -> Step:
        function, name = call.signature.function, name_of(call.signature.function)
        source = self._source[shared[0]].parameter
        # The rules take no conjugates, and the watch on unscaled inputs reads real numbers.
        if any(self._values[n].is_complex for n in (*call.inputs, *call.outputs)):
            raise Unsupported(f"{source} meets complex numbers in {name}")
        why = f"{source} is used by {name}, which the fast path has no rule for"
        arguments = call.arguments or {}
        step = self._step_with(arguments, call, shared)
        if step and RULES[function].operands.issuperset(step.operands):
            shapes = {key: self._values[n].shape for key, n in arguments.items()}
            rank = len(self._values[call.outputs[0]].shape)
            if self._is_aligned(step, arguments, call) and RULES[function].takes(
                shapes, step.data, rank, step.axis
            ):
                self._refuse_large_operands(function, shared)
                return step

        step = self._step_with(call.positions, call, shared)
        if step and not self._is_aligned(step, call.positions, call):
            raise Unsupported(f"{source} meets a tensor whose first dimension is not the batch")
        # An index into the rows would point elsewhere once a unit's rows are taken out.
        picks_rows = any(dim in self._row_dims(call.inputs[0]) for dim, _ in call.picks)
        if not (step and step.data) or call.random or picks_rows:
            raise Unsupported(why)
        if any(self._size(n) > _LARGEST_PULL_BACK for n in shared):
            raise Unsupported(f"{why}, and is too large to differentiate for all units at once")
        return step._replace(general=(why, call))

    def _step_with(self, arguments: dict[str, int], call: Call, shared: list[int]) -> Step | None:
        """The tap on these arguments, if they include all of the `shared` tensors."""
        operands = tuple(key for key, n in arguments.items() if n in shared)
        if len(operands) != len(shared):
            return None
        data = tuple(key for key, n in arguments.items() if not self.is_shared(n))
        return Step(call.signature, operands, data, min(self._row_dims(call.outputs[0]), default=0))

    def _is_aligned(self, step: Step, arguments: dict[str, int], call: Call) -> bool:
        of_rows = [*call.outputs, *(arguments[key] for key in step.data)]
        return all(self._has_rows_along(step.axis, n) for n in of_rows)

    def _refuse_large_operands(self, function: object, shared: list[int]) -> None:
        for n in shared:
            is_factored = self._values[n].is_rows and function is torch.nn.functional.linear
            derived = self._values[n].parameter is None and not is_factored
            if derived and self._size(n) > _LARGEST_PULL_BACK:
                raise Unsupported(f"{self._source[n].parameter} is large and is not used as it is")

    def _size(self, n: int) -> int:
        return max(self._source[n].shape.numel(), self._values[n].shape.numel())

    def is_shared(self, n: int) -> bool:
        return self._few.values[n].shape == self._more.values[n].shape

    def _row_dims(self, n: int) -> set[int]:
        sizes = zip(self._few.values[n].shape, self._more.values[n].shape, strict=False)
        return {dim for dim, (few, more) in enumerate(sizes) if few != more}

    def _is_per_row(self, n: int) -> bool:
        few, more = self._few.values[n].shape, self._more.values[n].shape
        return few.numel() * self._more.rows == more.numel() * self._few.rows

    def _has_rows_along(self, axis: int, n: int) -> bool:
        same_rank = len(self._few.values[n].shape) == len(self._more.values[n].shape)
        return same_rank and self._is_per_row(n) and self._row_dims(n) == {axis}
