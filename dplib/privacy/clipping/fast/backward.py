"""The fast path: every unit's gradient from one forward and one backward pass.

Where rows meet a parameter, the call runs on a detached parameter and its output is tapped. The
backward pass then skips the summed weight gradient, and hands each tap what its rule needs.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dplib.privacy.clipping.batches import Batch, Microbatch
from dplib.privacy.clipping.bound.gradients import Measured, Unmeasured, measure
from dplib.privacy.clipping.bound.state import has_backward_hooks
from dplib.privacy.clipping.fast import products
from dplib.privacy.clipping.fast.collector import Collector, Report
from dplib.privacy.clipping.fast.decompositions import decomposition_of
from dplib.privacy.clipping.fast.general import general_rule
from dplib.privacy.clipping.fast.growth import UNSCALED
from dplib.privacy.clipping.fast.layers import Arguments, LayerRule, rule_for
from dplib.privacy.clipping.fast.recording import scales_by_frequency, signature
from dplib.privacy.clipping.fast.routes import END, Route, Step, Unsupported
from dplib.privacy.clipping.fast.unrolling import unrolling
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.recomputation import RecomputedMode
from dplib.privacy.clipping.row_loss import RowLoss

_UNSEEN_BRANCH = "the model took a branch that it did not take on the stand-in"
# Half of a transformer's calls ask about a tensor's form, and so are no step of a route.
_QUERIES = frozenset(
    [Tensor.size, Tensor.dim, Tensor.__len__]
    + [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")]
)
_Callback = Callable[[Tensor, tuple[Tensor, ...]], None]  # takes a gradient and the saved data


class Probe(NamedTuple):
    """For the checks: differentiate one row's loss alone, and note which taps it moves."""

    row: int
    moved: dict[int, bool]  # for each tap that the backward pass reaches, by its place in the route


def measure_together(
    row_loss: RowLoss,
    routes: list[Route],
    batch: Batch,
    microbatch: Microbatch,
    probe: Probe | None = None,
    watches_inputs: bool = False,
) -> list[Measured]:
    """Measure the units, grouped by size. Raises `Unsupported` if the pass leaves the routes."""
    if has_backward_hooks(row_loss.model):
        raise Unsupported("a hook on a gradient could mix the rows")
    collector = Collector(row_loss, microbatch, watches_inputs)
    rows = row_loss.take(batch, microbatch.rows)
    tapper = _Tapper([route for route in routes if route.fits(rows)], collector, probe)
    with tapper, unrolling(row_loss):
        losses = row_loss.losses(rows)
    if not tapper.arrived():
        raise Unsupported(_UNSEEN_BRANCH)

    def by_unit(values: Tensor) -> list[Tensor]:
        return [values[each.rows].view(each.units, -1).mean(1) for each in collector.size_groups]

    means = by_unit(losses)
    with full_precision():  # in case the forward pass changed torch's settings
        if losses.requires_grad:
            inputs = [tapper.anchor, *row_loss.parameters.values()]
            total = torch.cat(means).sum() if probe is None else losses[probe.row]
            _, *untapped = torch.autograd.grad(total, inputs, allow_unused=True)
            for name, gradient in zip(row_loss.parameters, untapped, strict=True):
                if gradient is not None:
                    raise Unsupported(f"{name} is used where the fast path cannot see it")

        if (grown := collector.recurrences.grown) is not None:
            means = by_unit(losses.masked_fill(grown, torch.nan))
        if collector.unscaled:
            shares = by_unit(torch.stack(collector.unscaled).any(0).float())
            means = [x.masked_fill(y > 0, UNSCALED) for x, y in zip(means, shares, strict=True)]
        units = microbatch.units.split([each.units for each in collector.size_groups])
        sets = zip(units, means, collector.gradients(), strict=True)
        return measure([Unmeasured(ids, mean.detach(), gradients) for ids, mean, gradients in sets])


class _Tap(torch.autograd.Function):
    """The identity, which passes its gradient and the saved data to a callback."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, report: _Callback, data: list[Tensor]
    ) -> Tensor:
        ctx.report = report
        ctx.save_for_backward(*data)  # so that autograd notices if they are overwritten
        return output.detach()  # unlike a view, this may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.report(grad, ctx.saved_tensors)
        return grad, None, None, None


class _Tapper(RecomputedMode):
    """Follows a forward pass along the checked routes, and taps the calls that they mark."""

    def __init__(self, routes: list[Route], collector: Collector, probe: Probe | None) -> None:
        super().__init__()
        # Makes a first layer's output need a gradient, now that its weight does not.
        self.anchor = torch.zeros((), requires_grad=True)
        self._routes, self._collector, self._position = routes, collector, 0
        self._probe, self._recomputes = probe, False

    def arrived(self) -> bool:
        return any(route.steps[self._position] is END for route in self._routes)

    def resumed(self) -> Callable[[], "_Tapper"]:
        """A recomputation must take the same steps, so that it saves what the taps did."""
        start = copy(self)
        start._recomputes = True
        return partial(copy, start)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES:
            return func(*args, **kwargs)
        in_checkpoint = self.follow_checkpoint() or self._recomputes
        if spelt_out := decomposition_of(func, args, kwargs):
            with self:
                return spelt_out(*args, **kwargs)
        step, place = None, self._position
        for route in self._routes:
            if route.steps[place].signature.function == func:
                step = route.steps[place]
                break
        if step is None and self._recomputes and func is Tensor.detach:
            return func(*args)  # torch does this to the inputs of a nested checkpoint
        if step and step.operands:
            result = self._tap(func, args, kwargs, step)
        elif step and step.derives and in_checkpoint:
            # Each backward pass through a shared tensor would otherwise recompute all the rows.
            with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                result = func(*args, **kwargs)
        elif step and step.recurs:
            result = self._watch(func(*args, **kwargs), step.recurs, step.axis)
        else:
            result = func(*args, **kwargs)
        if step and step.derives and scales_by_frequency(result):  # turned on since the checks
            raise self._derail()
        if step and step.signature.answer is None and isinstance(result, Tensor):
            taken: Step | None = step  # the usual case, without building its signature
        elif seen := signature(func, result):
            taken = step._replace(signature=seen) if step else None
        else:
            return result
        self._position += 1
        if taken is not step or step is None or len(self._routes) > 1:
            self._routes = [route for route in self._routes if route.steps[place] == taken]
            if not self._routes:
                raise Unsupported(_UNSEEN_BRANCH)
        return result

    def _tap(self, function: Any, args: Any, kwargs: Arguments, step: Step) -> Tensor:
        rule = general_rule(step, args, kwargs) if step.general else rule_for(function, kwargs)
        call = rule.bind(args, kwargs) if rule else {}
        detached = {}
        for key in step.operands:
            if not isinstance(operand := call.get(key), Tensor):
                raise self._derail()
            detached[id(operand)] = operand.detach()
        assert rule is not None  # or else the call would have no operand
        function = products.linear if function is F.linear else function
        output = function(
            *[detached.get(id(value), value) for value in args],
            **{key: detached.get(id(value), value) for key, value in kwargs.items()},
        )
        shape = output.shape
        if len(shape) <= step.axis or shape[step.axis] % self._collector.rows:
            raise self._derail()
        if 0 in shape or not torch.is_grad_enabled():
            return output

        # The callback must not keep the data alive: autograd frees its own copy after use.
        data = [call.pop(key).detach() for key in step.data]
        report = partial(_report, self._collector, rule, call, step)
        if self._probe:
            report = partial(_note, self._probe, self._position, report)
        tapped = _Tap.apply(output, self.anchor, report, data if rule.reads_data else [])
        # After a call in place, the model may go on with any view of the tensor that it gave.
        return output.copy_(tapped) if function is Tensor.add_ else tapped

    def _watch(self, output: Tensor, weight: str, axis: int) -> Tensor:
        """Follow the gradient at a step whose weight is frozen, and so has no tap."""
        if not output.requires_grad or output.shape[axis] % self._collector.rows:
            raise self._derail()
        note = self._collector.recurrences.note
        return _Tap.apply(output, self.anchor, lambda x, _: note(weight, x.movedim(axis, 0)), [])

    def _derail(self) -> Unsupported:
        self._routes = []  # in case the model swallows the exception
        return Unsupported(_UNSEEN_BRANCH)


def _note(
    probe: Probe, place: int, report: _Callback, grad: Tensor, data: tuple[Tensor, ...]
) -> None:
    probe.moved[place] = probe.moved.get(place, False) or bool(grad.any())
    report(grad, data)


def _report(
    collector: Collector,
    rule: LayerRule,
    call: Arguments,
    step: Step,
    grad: Tensor,
    data: tuple[Tensor, ...],
) -> None:
    if step.axis:
        grad, data = grad.movedim(step.axis, 0), tuple(x.movedim(step.axis, 0) for x in data)
    collector.add(Report(rule, call, step, grad, data))
