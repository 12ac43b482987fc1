"""Turns what the taps of one backward pass report into each unit's gradients.

A model repeats its layers, and a small layer costs the host more than it costs the device. So small
calls of one kind are stacked, and their rule runs once, as if each call had units of its own.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.batches import Microbatch
from dplib.privacy.clipping.bound.gradients import (
    MOST_STACKED,
    Instantiated,
    UnitGradients,
    instantiated,
)
from dplib.privacy.clipping.fast.bags import Bags
from dplib.privacy.clipping.fast.convolutions import Windows
from dplib.privacy.clipping.fast.factors import (
    Factors,
    Piece,
    are_disjoint,
    ghost_is_cheaper,
    joined,
)
from dplib.privacy.clipping.fast.ghosts import ghosts
from dplib.privacy.clipping.fast.growth import Recurrences, are_unscaled
from dplib.privacy.clipping.fast.layers import Arguments, LayerRule
from dplib.privacy.clipping.fast.operands import as_lookup, as_normalised, as_rows
from dplib.privacy.clipping.fast.routes import Step
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype
from dplib.privacy.transfers import grouped

# A call is stacked if none of its tensors has more values. Above that, the copy would cost more.
_SMALL_ON_CPU, _SMALL_ON_GPU = 2**15, 2**23


class Report(NamedTuple):
    """One tapped call, as the backward pass found it."""

    rule: LayerRule
    call: Arguments  # all but the rows' arguments
    step: Step
    grad: Tensor  # of the output
    data: tuple[Tensor, ...]  # the rows' arguments, if the rule reads them

    def arguments(self, data: list[Tensor]) -> Arguments:
        """The whole call, with the axes in the order of `grad`, whose rows come first."""
        call, axis, rank = self.call, self.step.axis, self.grad.dim()
        if axis and self.rule.elementwise:
            shared = {key: x.detach() for key, x in call.items() if isinstance(x, Tensor)}
            call = call | {
                key: x[(None,) * (rank - x.dim())].movedim(axis, 0) for key, x in shared.items()
            }
        return call | dict(zip(self.step.data, data, strict=False))

    def kind(self) -> Hashable:
        """What two calls must share for one run of the rule to serve both."""
        if self.step.general:
            return id(self)  # its gradient depends on the operands' values too
        arguments = [
            (key, x.shape, x.dtype)
            if key in self.step.operands
            else (key, id(x) if isinstance(x, Tensor) else repr(x))
            for key, x in self.call.items()
        ]
        tensors = [(x.shape, x.dtype) for x in (self.grad, *self.data)]
        return self.step, *arguments, *tensors


class Collector:
    """Collects the gradients of one micro-batch."""

    def __init__(self, row_loss: RowLoss, microbatch: Microbatch, watches_inputs: bool) -> None:
        self.rows, self._row_loss = len(microbatch.rows), row_loss
        self._names = {id(p): name for name, p in row_loss.parameters.items()}
        self.size_groups = [
            SizeGroup(row_loss, self._names, rows, units)
            for rows, units in microbatch.size_groups()
        ]
        self._small = _SMALL_ON_CPU if row_loss.device.type == "cpu" else _SMALL_ON_GPU
        self.recurrences = Recurrences(self.rows)
        self.unscaled: list[Tensor] = []  # a mask of the rows for each watched input
        self._watches_inputs = watches_inputs
        self._waiting: list[tuple[Report, list[str]]] = []  # each with its parameters

    def add(self, report: Report) -> None:
        """Apply a large call's rule now, while its tensors are in the cache."""
        if report.step.recurs:
            self.recurrences.note(report.step.recurs, report.grad)
        if self._watches_inputs:
            floats = (x for x in report.data if x.is_floating_point() and x.numel())
            self.unscaled += [are_unscaled(x, self.rows) for x in floats]
        operands = [report.call[key] for key in report.step.operands]
        names = [self._names[id(operand)] for operand in operands if id(operand) in self._names]
        is_small = max(map(Tensor.numel, (report.grad, *report.data, *operands))) <= self._small
        if is_small and len(names) == len(operands):
            self._waiting.append((report, names))
        else:
            self._apply(report)

    def gradients(self) -> list[list[UnitGradients]]:
        """Return the gradients of each size group."""
        waiting, self._waiting = self._waiting, []
        uses = Counter(name for _, names in waiting for name in names)
        # A parameter with several uses, or with a mask, needs a gradient of its own.
        apart = {name for name, count in uses.items() if count > 1}
        apart |= self.size_groups[0].used | self._row_loss.live.keys()
        kinds = grouped(waiting, lambda x: x[0].kind() if apart.isdisjoint(x[1]) else id(x))
        del waiting
        while kinds:
            alike = [report for report, _ in kinds.pop()]
            while alike:
                stack, alike = alike[:MOST_STACKED], alike[MOST_STACKED:]
                self._apply_stacked(stack) if len(stack) > 1 else self._apply(stack[0])
        return [size_group.gradients() for size_group in self.size_groups]

    def _apply(self, report: Report) -> None:
        rule, call, step, *_ = report
        for size_group in self.size_groups:
            grad, *data = (self._share(x, 1, size_group) for x in (report.grad, *report.data))
            arguments = report.arguments(data)
            for key in step.operands:
                size_group.add(call[key], rule.piece(arguments, key, grad, size_group.units))

    def _apply_stacked(self, reports: list[Report]) -> None:
        rule, _, step, *_ = reports[0]
        stacks = [torch.cat(x) for x in zip(*((x.grad, *x.data) for x in reports), strict=True)]
        for size_group in self.size_groups:
            grad, *data = (self._share(x, len(reports), size_group) for x in stacks)
            arguments = reports[0].arguments(data)
            for key in step.operands:
                piece = rule.piece(arguments, key, grad, len(reports) * size_group.units)
                size_group.add_stack([self._names[id(x.call[key])] for x in reports], piece)

    def _share(self, values: Tensor, calls: int, size_group: "SizeGroup") -> Tensor:
        """The rows of one size group, from a tensor that has all the rows of each call in turn."""
        if len(self.size_groups) == 1:
            return values
        return values.unflatten(0, (calls, self.rows, -1))[:, size_group.rows].flatten(0, 2)


class SizeGroup:
    """The gradients of units that have equally many rows."""

    def __init__(self, row_loss: RowLoss, names: dict[int, str], rows: slice, units: int) -> None:
        self.rows, self.units = rows, units
        self.used: set[str] = set()  # the parameters that `add` has reached
        self._row_loss, self._parameters, self._names = row_loss, row_loss.parameters, names
        self._formed: dict[str, Tensor] = {}
        self._factored: dict[str, list[Factors]] = {}
        self._postponed: list[tuple[str, Piece]] = []
        self._formed_stacks: list[UnitGradients] = []
        self._factored_stacks: list[tuple[list[str], list[Factors]]] = []

    def add(self, operand: Tensor, piece: Piece) -> None:
        """Add one use of a parameter, or of a tensor that is computed from parameters alone."""
        name = self._names.get(id(operand))
        if name is None:
            return self._add_derived(operand, piece)
        self.used.add(name)
        if isinstance(piece, Factors) and _stays_factored([piece]):
            if name not in self._factored:
                piece.own_terms()  # now, while the gradient is still in the cache
            self._factored.setdefault(name, []).append(piece)
        elif callable(piece):
            self._postponed.append((name, piece))
        else:
            self._form(name, piece)

    def add_stack(self, names: list[str], piece: Piece) -> None:
        """Add the only use of each of these parameters. The piece has each one's units in turn."""
        piece = piece.plain() if isinstance(piece, Windows) else piece
        if isinstance(piece, Factors) and _stays_factored([piece]):
            self._factored_stacks.append((names, [piece]))
        else:
            values = self._values(self._parameters[names[0]], piece, len(names) * self.units)
            self._formed_stacks.append(
                Instantiated(names, values.reshape(len(names), self.units, -1))
            )

    def gradients(self) -> list[UnitGradients]:
        """Hand over the gradients, and keep no reference to them."""
        while self._postponed:
            self._form(*self._postponed.pop())
        factored, self._factored_stacks = self._factored_stacks, []
        live = self._row_loss.live
        while self._factored:
            name, uses = self._factored.popitem()
            # A mask does not factor, so a weight with one is formed.
            if name not in self._formed and name not in live and _stays_factored(uses):
                factored.append(([name], uses))
                continue
            for use in uses if are_disjoint(uses) else joined(uses):
                self._form(name, use)
        formed = {name: self._row_loss.unfrozen(name, x) for name, x in self._formed.items()}
        stacks, self._formed, self._formed_stacks = self._formed_stacks, {}, []
        return ghosts(factored) + instantiated(formed) + stacks

    def _form(self, name: str, piece: Piece) -> None:
        values = self._values(self._parameters[name], piece, self.units)
        self._formed[name] = self._formed[name] + values if name in self._formed else values

    @staticmethod
    def _values(operand: Tensor, piece: Piece, units: int) -> Tensor:
        values = (piece() if callable(piece) else piece).to(working_dtype(operand))
        if isinstance(values, Factors):
            values = values.instantiate()
        return values.reshape(units, *operand.shape)

    def _add_derived(self, operand: Tensor, piece: Piece) -> None:
        """Carry a gradient back from an operand that is computed from parameters alone."""
        if (rows := as_rows(operand)) and id(rows.whole) in self._names:
            whole, start = rows
            if isinstance(piece, Factors):
                return self.add(whole, piece.within(start, len(whole)))
            margins = (0, 0) * (whole.dim() - 1) + (start, len(whole) - start - len(operand))
            return self.add(whole, F.pad(self._values(operand, piece, self.units), margins))
        if (norm := as_normalised(operand)) and id(norm.weight) in self._names:
            if isinstance(piece, Factors) and not piece.one_hot and _stays_factored([piece]):
                return self.add(norm.weight, norm.of_factors(piece))
            return self.add(norm.weight, norm.of_values(self._values(operand, piece, self.units)))
        values = self._values(operand, piece, self.units)
        if (lookup := as_lookup(operand)) and id(lookup.table) in self._names:
            return self.add(lookup.table, lookup.factors(values))
        gradients = torch.autograd.grad(
            operand,
            list(self._parameters.values()),
            values.to(operand.dtype),
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        for parameter, gradient in zip(self._parameters.values(), gradients, strict=True):
            if gradient is not None:
                self.add(parameter, gradient)


def _stays_factored(uses: list[Factors]) -> bool:
    if len(uses) > 1 and are_disjoint(uses):
        return all(_stays_factored([use]) for use in uses)
    if len(uses) == 1 and isinstance(uses[0], Bags):
        return uses[0].is_smaller_than_the_table()
    if len(uses) == 1 and isinstance(uses[0], Windows):
        return True  # or the convolution would have given something else
    positions = sum(use.left.shape[1] for use in uses)
    one_hot = all(use.one_hot for use in uses)
    return ghost_is_cheaper(positions, uses[0].height, uses[0].width, one_hot)
