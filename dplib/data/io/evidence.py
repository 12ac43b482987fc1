"""Settle dates and numbers that read two ways, such as 01/02/2024 and 1,234.

Evidence from any row counts for all files, but only when none contradicts it. So one more unit
can turn a reading into an error, or an error into a reading, and never one reading into another.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

from dplib.errors import InputError
from dplib.params.fields import Settings

Format = TypeVar("Format", bound=Settings)
Evidence = Literal[
    "day-first",
    "month-first",
    "either order",
    "point",
    "comma",
    "point or thousands",
    "comma or thousands",
    "semicolons",
    "point in any column",
]


@dataclass
class FormatEvidence:
    """Where each notation was first seen. Until settled, day-first and decimals are assumed."""

    places: dict[Evidence, str] = field(default_factory=dict)

    def settle(self, format: Format) -> Format:
        """Return the format, changed only if the files must be read again in the other way."""
        changes = {"date_order": self._date_order(), "decimal": self._decimal()}
        return format.model_copy(update={key: way for key, way in changes.items() if way})

    def _date_order(self) -> str | None:
        seen = self.places
        remedy = "Set `date_order: day-first` or `date_order: month-first`."
        if "day-first" in seen and "month-first" in seen:
            raise InputError(
                f"{seen['month-first']}: the date has its month first, but that at "
                f"{seen['day-first']} has its day first. Write all dates in one order "
                "(`date_order` names it)."
            )
        if "either order" not in seen or "day-first" in seen:
            return None
        if "month-first" in seen:
            return "month-first"
        raise InputError(
            f"{seen['either order']}: the date is ambiguous, and no other shows whether the day "
            f"or the month comes first. {remedy}",
            {"date_order": ["day-first", "month-first"]},
        )

    def _decimal(self) -> str | None:
        seen = self.places
        marks = [mark for mark in ("point", "comma") if mark in seen]
        # Semicolons suggest a country in which a point groups thousands.
        continental = "semicolons" in seen and not marks and "point in any column" not in seen
        doubts_point = "comma" in marks or continental
        if "point or thousands" in seen and doubts_point:
            place, mark = seen["point or thousands"], "point"
        elif "comma or thousands" in seen and len(marks) != 1:
            place, mark = seen["comma or thousands"], "comma"
        else:
            return "point" if "comma or thousands" in seen and marks == ["point"] else None
        raise InputError(
            f"{place}: the number is ambiguous, since its {mark} may mark decimals or thousands. "
            "Set `decimal: point` or `decimal: comma`.",
            {"decimal": ["point", "comma"]},
        )
