"""An experiment's past: its versions, and how well the one in service did over time.

The figures are exact, and are not for release. No unit's id is among them.
"""

from datetime import date, datetime, timedelta

from pydantic import BaseModel

from dplib.results.evaluation import Membership, Methods

FORMAT_VERSION = 1
WEEK = timedelta(weeks=1)
WHOLE_WEEK = 6.5  # days; some readings are always missing


def days_of(period: tuple[datetime, datetime]) -> tuple[date, date]:
    """The first and the last day of a period, which leaves out its end."""
    return period[0].date(), (period[1] - timedelta.resolution).date()


class Version(BaseModel):
    """A private training, and what became of it."""

    id: str  # of its charge, and of its statement
    workload: str
    trained: datetime
    epsilon: float
    period: tuple[datetime, datetime] | None = None  # of the series that it was trained on
    split: tuple[int, float] | None = None  # the seed and the share that held its units out
    headline: str | None = None  # see `Scores.headline`
    withheld: str | None = None  # why, when that was last decided
    number: int | None = None  # among those that have been in service, from 1
    in_service: list[datetime] = []  # each time that it was put there

    @property
    def days(self) -> tuple[date, date] | None:
        """The first and the last day of its training period."""
        return self.period and days_of(self.period)

    def has_seen(self, monday: datetime) -> bool | None:
        """Whether any of a week lies in its training period, if that is known."""
        return self.period and self.period[0] < monday + WEEK and monday < self.period[1]


class Point(BaseModel):
    """The release in service beside its free baselines, on a week of series or on an arrival."""

    version: str  # its id
    time: datetime  # the week's Monday on the data's own clock, or the arrival in UTC
    methods: Methods
    unit: str | None = None  # of the data, if the metrics are measured in it
    scored: int  # units of a week, or records of an arrival
    days: float | None = None  # of a week, on average over its units

    @property
    def is_week(self) -> bool:
        return self.days is not None

    @property
    def is_partial(self) -> bool:
        """Whether it is a week of which a part could not be scored."""
        return self.days is not None and self.days < WHOLE_WEEK


class Attack(BaseModel):
    """The membership attack, from when the training's own data was still there."""

    training: str  # its id
    found: Membership


class History(BaseModel):
    """.dplib/history/NAME.json. Versions and points are oldest first."""

    format_version: int = FORMAT_VERSION
    versions: list[Version] = []
    serving: str | None = None  # the id of the version in release/NAME
    points: list[Point] = []
    last_scored: str | None = None  # see `Scores.source`
    problem: str | None = None  # why the release was not scored on the present data
    attack: Attack | None = None

    def version(self, id: str | None) -> Version | None:
        return next((each for each in self.versions if each.id == id), None)

    def points_of(self, workload: str) -> list[Point]:
        """Those of a workload's versions. An experiment that had another has other metrics."""
        ids = {each.id for each in self.versions if each.workload == workload}
        return [point for point in self.points if point.version in ids]
