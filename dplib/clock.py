"""The one clock by which charges are dated and trainings fall due."""

from datetime import UTC, date, datetime


def now() -> datetime:
    """The time in UTC, to the second."""
    return datetime.now(UTC).replace(microsecond=0)


def today() -> date:
    """The date in UTC."""
    return now().date()
