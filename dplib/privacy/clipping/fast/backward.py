"""The fast path: every unit's gradient from one forward and one backward pass.

Where rows meet a parameter, the call runs on a detached parameter and its output is tapped. The
backward pass then skips the summed weight gradient, and hands each tap what its rule needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dplib.privacy.clipping.batches import Batch, Microbatch
from dplib.privacy.clipping.bound.gradients import Instantiated, Measured, UnitGradients
from dplib.privacy.clipping.bound.state import has_backward_hooks
from dplib.privacy.clipping.fast.factors import Factors, Ghost, Piece, ghost_is_cheaper
from dplib.privacy.clipping.fast.layers import Arguments, LayerRule, rule_for
from dplib.privacy.clipping.fast.recording import signature
from dplib.privacy.clipping.fast.routes import END, Route, Step, Unsupported
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype

_UNSEEN_BRANCH = "the model took a branch that it did not take on the stand-in"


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
) -> list[Measured]:
    """Measure the units, grouped by size. Raises `Unsupported` if the pass leaves the routes."""
    if has_backward_hooks(row_loss.model):
        raise Unsupported("a hook on a gradient could mix the rows")
    size_groups = [_SizeGroup(row_loss, rows, units) for rows, units in microbatch.size_groups()]
    rows = row_loss.take(batch, microbatch.rows)
    tapper = _Tapper([route for route in routes if route.fits(rows)], size_groups, probe)
    with tapper:
        losses = row_loss.losses(rows)
    if not tapper.arrived():
        raise Unsupported(_UNSEEN_BRANCH)

    means = [
        losses[size_group.rows].view(size_group.units, -1).mean(1) for size_group in size_groups
    ]
    if losses.requires_grad:
        inputs = [tapper.anchor, *row_loss.parameters.values()]
        total = torch.cat(means).sum() if probe is None else losses[probe.row]
        _, *untapped = torch.autograd.grad(total, inputs, allow_unused=True)
        for name, gradient in zip(row_loss.parameters, untapped, strict=True):
            if gradient is not None:
                raise Unsupported(f"{name} is used where the fast path cannot see it")

    units = microbatch.units.split([size_group.units for size_group in size_groups])
    return [
        Measured(ids, mean.detach(), size_group.gradients())
        for ids, mean, size_group in zip(units, means, size_groups, strict=True)
    ]


class _SizeGroup:
    """Collects the gradients of units that have equally many rows."""

    def __init__(self, row_loss: RowLoss, rows: slice, units: int) -> None:
        self.rows, self.units = rows, units
        self._row_loss, self._parameters = row_loss, row_loss.parameters
        self._names = {id(p): name for name, p in self._parameters.items()}
        self._formed: dict[str, Tensor] = {}
        self._factored: dict[str, list[Factors]] = {}
        self._postponed: list[tuple[str, Piece]] = []

    def add(self, operand: Tensor, piece: Piece) -> None:
        name = self._names.get(id(operand))
        if name is None:
            self._pull_back(operand, piece)
        elif isinstance(piece, Factors) and _stays_factored([piece]):
            if name not in self._factored:
                piece.own_terms()  # now, while the gradient is still in the cache
            self._factored.setdefault(name, []).append(piece)
        elif callable(piece):
            self._postponed.append((name, piece))
        else:
            self._form(name, piece)

    def gradients(self) -> dict[str, UnitGradients]:
        ghosts: dict[str, UnitGradients] = {}
        with full_precision():
            while self._postponed:
                self._form(*self._postponed.pop())
            while self._factored:
                name, uses = self._factored.popitem()
                # A mask does not factor, so a weight with one is formed.
                if name not in (*self._formed, *self._row_loss.live) and _stays_factored(uses):
                    ghosts[name] = Ghost(uses)
                    continue
                for use in uses:
                    self._form(name, use)
        formed, self._formed = self._formed, {}
        unfrozen = self._row_loss.unfrozen
        return ghosts | {name: Instantiated(unfrozen(name, x)) for name, x in formed.items()}

    def _form(self, name: str, piece: Piece) -> None:
        values = self._values(self._parameters[name], piece)
        self._formed[name] = self._formed[name] + values if name in self._formed else values

    def _values(self, operand: Tensor, piece: Piece) -> Tensor:
        values = (piece() if callable(piece) else piece).to(working_dtype(operand))
        if isinstance(values, Factors):
            values = values.instantiate()
        return values.reshape(self.units, *operand.shape)

    def _pull_back(self, operand: Tensor, piece: Piece) -> None:
        """Carry a gradient back from an operand that is computed from parameters alone."""
        gradients = torch.autograd.grad(
            operand,
            list(self._parameters.values()),
            self._values(operand, piece).to(operand.dtype),
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        for name, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:
                self._form(name, gradient)


def _stays_factored(uses: list[Factors]) -> bool:
    positions = sum(use.right.shape[1] for use in uses)
    one_hot = all(use.one_hot for use in uses)
    return ghost_is_cheaper(positions, uses[0].height, uses[0].right.shape[2], one_hot)


class _Tap(torch.autograd.Function):
    """The identity, which passes its gradient and the saved data to a callback."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, report: Callable[..., None], *data: Tensor
    ) -> Tensor:
        ctx.report = report
        ctx.save_for_backward(*data)  # so that autograd notices if they are overwritten
        return output.detach()  # unlike a view, this may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data = ctx.saved_tensors
        ctx.report(grad, data)
        return grad, None, None, *[None] * len(data)


class _Tapper(TorchFunctionMode):
    """Follows a forward pass along the checked routes, and taps the calls that they mark."""

    def __init__(
        self, routes: list[Route], size_groups: list[_SizeGroup], probe: Probe | None
    ) -> None:
        super().__init__()
        # Makes a first layer's output need a gradient, now that its weight does not.
        self.anchor = torch.zeros((), requires_grad=True)
        self._routes, self._size_groups, self._position = routes, size_groups, 0
        self._probe = probe

    def arrived(self) -> bool:
        return any(route.steps[self._position] is END for route in self._routes)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        due = [route.steps[self._position] for route in self._routes]
        step = next((step for step in due if step.signature.function == func), None)
        if step and step.operands:
            result = self._tap(func, args, kwargs, step)
        else:
            result = func(*args, **kwargs)
        if seen := signature(func, result):
            taken = step._replace(signature=seen) if step else None
            self._routes = [r for r, own in zip(self._routes, due, strict=True) if own == taken]
            self._position += 1
            if not self._routes:
                raise Unsupported(_UNSEEN_BRANCH)
        return result

    def _tap(self, function: Any, args: Any, kwargs: Arguments, step: Step) -> Tensor:
        rule = rule_for(function, kwargs)
        call = rule.bind(args, kwargs) if rule else {}
        if rule is None or not all(isinstance(call.get(key), Tensor) for key in step.operands):
            raise self._derail()
        operands = {key: call[key] for key in step.operands}
        detached = {id(operand): operand.detach() for operand in operands.values()}
        output = function(
            *(detached.get(id(value), value) for value in args),
            **{key: detached.get(id(value), value) for key, value in kwargs.items()},
        )
        if len(output) % self._size_groups[-1].rows.stop:
            raise self._derail()
        if not output.numel() or not torch.is_grad_enabled():
            return output

        # The callback must not keep the data alive: autograd frees its own copy after use.
        data = [call.pop(key).detach() for key in step.data]
        report = partial(_report, self._size_groups, rule, call, step)
        if self._probe:
            report = partial(_note, self._probe, self._position, report)
        return _Tap.apply(output, self.anchor, report, *(data if rule.reads_data else ()))

    def _derail(self) -> Unsupported:
        self._routes = []  # in case the model swallows the exception
        return Unsupported(_UNSEEN_BRANCH)


def _note(
    probe: Probe, place: int, report: Callable[..., None], grad: Tensor, data: tuple[Tensor, ...]
) -> None:
    probe.moved[place] = probe.moved.get(place, False) or bool(grad.any())
    report(grad, data)


def _report(
    size_groups: list[_SizeGroup],
    rule: LayerRule,
    call: Arguments,
    step: Step,
    grad: Tensor,
    data: tuple[Tensor, ...],
) -> None:
    rows = size_groups[-1].rows.stop

    def share(values: Tensor, size_group: _SizeGroup) -> Tensor:
        each = len(values) // rows
        return values[size_group.rows.start * each : size_group.rows.stop * each]

    with full_precision():
        for size_group in size_groups:
            own = {
                key: share(values, size_group) for key, values in zip(step.data, data, strict=False)
            }
            for key in step.operands:
                piece = rule.piece(call | own, key, share(grad, size_group), size_group.units)
                size_group.add(call[key], piece)
