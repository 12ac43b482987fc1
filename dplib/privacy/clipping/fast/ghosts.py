"""Ghost norms: |G|^2 = sum over s, t of <left_s, left_t> <right_s, right_t>, with G never formed.

That sum can cancel, overflow or underflow where the gradient does not. Wherever it may have, the
unit's gradient is formed in float64, and the very tensor that was measured is added.

Shapes: K weights, U units, and T positions in a unit.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dplib.privacy.clipping.bound.gradients import (
    Kept,
    UnitGradients,
    indices_of,
    largest,
    mask_of,
    scaled_norms,
)
from dplib.privacy.clipping.fast.factors import Factors, are_disjoint, joined
from dplib.privacy.clipping.row_loss import working_dtype
from dplib.privacy.transfers import grouped, to_device

# A squared ghost norm below 1/16 of its diagonal terms has lost too many digits to be trusted.
_MOST_CANCELLATION = 16
# How many values of doubtful gradients to form at once.
_CHUNK = 2**22


def ghosts(factored: Sequence[tuple[list[str], list[Factors]]]) -> list[UnitGradients]:
    """Measure each weight with all its uses, or each stack of weights with its one use.

    Those with equally many positions share the arithmetic that follows their Gram matrices.
    """
    every = [_terms(names, uses) for names, uses in factored]
    measured: list[UnitGradients] = []
    for alike in grouped(every, lambda x: (x.terms.shape[1], x.lengths.shape[2], x.terms.dtype)):
        parts = _ghost_norms(alike).split([each.terms.shape[0] for each in alike])
        for (names, uses, _, _), part in zip(alike, parts, strict=True):
            kind = Ghost if len(names) == 1 else GhostStack
            measured.append(kind(names, uses, part.view(len(names), -1)))
    return measured


class Ghost:
    """One weight's gradients, kept as factors."""

    def __init__(self, names: list[str], uses: list[Factors], estimates: Tensor) -> None:
        self.names, self.estimates, self._uses = names, estimates, uses
        self._dtype = working_dtype(uses[0].right)
        self._trusted: Tensor | None = None  # a mask of the units, or None for all
        self._remeasured: list[Tensor] = []  # units, in chunks

    def are_zero(self) -> Tensor:
        return torch.stack([_is_zero(use) for use in self._uses]).all(0, keepdim=True)

    def remeasure(self, doubtful: Tensor, wanted: Tensor) -> list[Tensor]:
        if doubtful.any():
            self._trusted = ~doubtful[0]
        if wanted.any():
            size = self._uses[0].height * self._uses[0].width
            self._remeasured = list(wanted[0].nonzero()[:, 0].split(max(1, _CHUNK // size)))
        return [scaled_norms(self._formed(units)) for units in self._remeasured]

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, kept: Kept) -> None:
        [total], weights, trusted = totals, weights[0], self._trusted
        if trusted is None and not isinstance(kept, Tensor):
            for use in self._uses:
                some, own = (use, weights) if kept is None else (use[kept], weights[kept])
                some.to(self._dtype).add_to(total, own)
            return
        kept = mask_of(kept, len(weights))
        factored = indices_of(kept if trusted is None else kept & trusted, total.device)
        for use in self._uses:
            use[factored].to(self._dtype).add_to(total, weights[factored])
        for units in self._remeasured:
            if kept[units].any():
                # The whole chunk is formed again, since another size could round differently.
                formed = self._formed(units)[indices_of(kept[units], total.device)]
                own = weights[to_device(units[kept[units]], total.device)]
                total.view(1, -1).addmm_(own[None], formed)

    def _formed(self, units: Tensor) -> Tensor:
        first, *others = self._uses
        units = to_device(units, first.right.device)
        gradients = first[units].to(torch.float64).instantiate()
        for use in others:
            gradients += use[units].to(torch.float64).instantiate()
        return gradients.flatten(1).to(self._dtype)


class GhostStack:
    """Weights of one shape, as factors of K * U units. If any needs care, each is a `Ghost`."""

    def __init__(self, names: list[str], uses: list[Factors], estimates: Tensor) -> None:
        self.names, self.estimates, [self._factors] = names, estimates, uses
        self._is_trusted = True

    def are_zero(self) -> Tensor:
        return _is_zero(self._factors).view(self.estimates.shape)

    def remeasure(self, doubtful: Tensor, wanted: Tensor) -> list[Tensor]:
        self._is_trusted = False
        parts = zip(self._members, doubtful.split(1), wanted.split(1), strict=True)
        return [piece for member, *masks in parts for piece in member.remeasure(*masks)]

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, kept: Kept) -> None:
        factors = self._factors
        if self._is_trusted and not isinstance(kept, Tensor) and not factors.one_hot:
            if kept is not None:
                sides = (x.unflatten(0, weights.shape) for x in (factors.left, factors.right))
                left, right = (x[:, kept].flatten(0, 1) for x in sides)
                factors, weights = Factors(left, right, factors.height), weights[:, kept]
            weighted = factors.to(weights.dtype).weighted(weights)
            sums = weighted.regrouped(len(totals)).instantiate().view(-1, *totals[0].shape)
            torch._foreach_add_(list(totals), sums.unbind())
        else:
            for member, total, own in zip(self._members, totals, weights.split(1), strict=True):
                member.add_to([total], own, kept)

    @cached_property
    def _members(self) -> list[Ghost]:
        units = self.estimates.shape[1]
        return [
            Ghost([name], [self._factors[k * units : (k + 1) * units]], self.estimates[k : k + 1])
            for k, name in enumerate(self.names)
        ]


class _Terms(NamedTuple):
    """What the ghost norms of a weight or a stack are computed from."""

    names: list[str]
    uses: list[Factors]  # disjoint ones; or the dense ones joined, and then the one-hot ones
    terms: Tensor  # (K * U, any number), which sum to the squared norm
    lengths: Tensor  # (2, K * U, T), squared


def _terms(names: list[str], uses: list[Factors]) -> _Terms:
    if len(uses) > 1 and are_disjoint(uses):
        parts, lengths_of_parts = zip(*(use.own_terms() for use in uses), strict=True)
        return _Terms(names, uses, torch.cat(parts, 1), torch.cat(lengths_of_parts, 2))
    if len(uses) > 1:
        uses = joined(uses)
    terms, lengths = uses[0].own_terms()
    if len(uses) == 2:  # a table that is also a linear layer's weight
        linear, lookup = (use.to(terms.dtype) for use in uses)
        lookup_terms, lookup_lengths = uses[1].own_terms()
        terms = torch.cat([terms, 2 * linear.cross_terms(lookup), lookup_terms], 1)
        lengths = torch.cat([lengths, lookup_lengths], 2)
    return _Terms(names, uses, terms, lengths)


def _ghost_norms(alike: list[_Terms]) -> Tensor:
    """Each norm, rounded up by its likely error, or NaN where it cannot be trusted."""
    limits = torch.finfo(alike[0].terms.dtype)
    squared = torch.cat([each.terms for each in alike]).sum(1, dtype=torch.float64)
    lengths = torch.cat([each.lengths for each in alike], 1).double()

    diagonal = lengths[0] * lengths[1]
    rounded_up = squared.add(diagonal.sqrt().sum(1).square(), alpha=2 * limits.eps)
    # Each product inside a Gram entry may have lost up to `tiny`, times the other side's entry.
    widest = max(each.uses[0].height + each.uses[0].width for each in alike)
    underflow = (lengths + 1).sum((0, 2)) * (lengths.shape[2] * widest * limits.tiny / limits.eps)
    least = torch.maximum(diagonal.sum(1) / _MOST_CANCELLATION, underflow)
    return rounded_up.sqrt().where((squared >= least) & (rounded_up < math.inf), math.nan)


def _is_zero(use: Factors) -> Tensor:
    """Whether a unit's gradient is exactly zero: one factor is, and the other is finite."""
    left, right = largest(use.left) + use.one_hot, largest(use.right)
    return ((left == 0) & right.isfinite()) | ((right == 0) & left.isfinite())
