"""Which charges can have touched the same unit.

A hash of its id puts a unit on one side of a split, so a training and a check under the same split
never read the same unit. Each unit's own history has to stay within the budget (an individual
filter, Feldman and Zrnic 2021). Under several splits a unit may be on any side of each, so every
such combination is a history.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Protocol, Self, TypeVar

_MOST_SPLITS = 6  # whose sides are told apart. The charges of older ones count for both


class Side(NamedTuple):
    """The training units, or the held-out ones, of one way to split a data set."""

    split: str
    is_held_out: bool

    def __str__(self) -> str:
        return f"{'test' if self.is_held_out else 'train'}:{self.split}"

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, split = text.partition(":")
        return cls(split, name == "test")


class _Sided(Protocol):
    @property
    def side(self) -> Side | None: ...


Sided = TypeVar("Sided", bound=_Sided)


def histories(charges: Sequence[Sided], side: Side | None = None) -> list[list[Sided]]:
    """The largest sets of these charges that one unit, on `side` if that is given, can have paid.

    A charge without a side may have read anyone.
    """
    if side:
        other = side._replace(is_held_out=not side.is_held_out)
        charges = [each for each in charges if each.side != other]
    sides = dict.fromkeys(each.side for each in charges if each.side)
    splits = [each.split for each in sides if each.is_held_out and Side(each.split, False) in sides]
    choices = ((Side(split, False), Side(split, True)) for split in splits[-_MOST_SPLITS:])
    return [[each for each in charges if each.side not in out] for out in product(*choices)]
