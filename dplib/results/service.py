"""When an experiment on private data is trained again."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

Cause = Literal["period", "stale", "asked"]


class StalenessCheck(BaseModel):
    """A noised test of the model in service. Both figures are in mean loss, from 0 to 1."""

    day: date
    rise: float  # since the model was trained
    threshold: float

    @property
    def is_alarm(self) -> bool:
        return self.rise > self.threshold


class Schedule(BaseModel):
    """out/schedule/NAME.json. It follows from the calendar, the settings and noised checks."""

    policy: str  # `retrain`: a period, "stale" or "never"
    trained: date | None = None  # the last training with these settings, or the one under way
    due: date | None = None  # the next one, where the calendar decides
    next_check: date | None = None
    checks: list[StalenessCheck] = []  # since the last training
    has_room: bool = True  # whether the budget admits the next training
    cause: Cause | None = None  # why this run replaces a model that has the same settings

    def describe(self) -> str:
        """Say in a sentence when the next training comes."""
        if not self.has_room:
            return "The budget has no room for another training, so the model stays in service."
        if self.next_check:
            return f"It is trained again once it is stale. The next check is on {self.next_check}."
        if not self.due:
            return "It is trained again only when a setting changes, or after `dplib retrain`."
        late = "No check for staleness can be made, so the" if self.policy == "stale" else "The"
        return f"{late} next training is due on {self.due}."


class Wanted(BaseModel):
    """The `privacy` at which a budget lasts as long as is wanted, if any does."""

    years: float
    trainings: int
    epsilon: float | None
    delta: float | None
    is_met: bool  # by the present settings


class Lifetime(BaseModel):
    """How long a budget keeps an experiment's model renewed, if nothing else draws on it."""

    period_days: int
    trainings: int  # that still fit
    until: date  # when the first training falls due that does not
    wanted: Wanted | None = None

    def describe(self) -> str:
        """Say it in a few sentences."""
        said = f"At one training in {self.period_days} days, the budget lasts until {self.until}."
        if not (wanted := self.wanted):
            return said
        goal = f"{wanted.years:g} year{'s' * (wanted.years != 1)} from now"
        if wanted.is_met:
            return f"{said} That covers {goal}."
        if wanted.epsilon is None:
            return f"{said} No epsilon would make it last {goal}."
        privacy = f"`privacy: {{epsilon: {wanted.epsilon:g}, delta: {wanted.delta:g}}}`"
        return f"{said} To last {goal}, in {wanted.trainings} trainings, set {privacy}."
