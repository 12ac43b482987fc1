"""What the `evaluate` stage writes. These figures are exact, and are not for release."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

MetricValues = dict[str, float | None]  # by key; None where a metric could not be measured
Norm = Literal["linf", "l2"]
Attack = Literal["pgd", "fgsm", "random"]

CLASS = "class"  # the grouping by label; every other grouping is named `group:COLUMN`
RADIUS_MULTIPLES = (0.5, 1, 2, 4)  # at which an attack is run, of the radius in the settings
FALSE_POSITIVE_RATE = 0.01  # at which the membership attack is scored


class Estimate(BaseModel):
    """A figure with its 95% interval. A single held-out unit gives no interval."""

    value: float | None
    low: float | None = None
    high: float | None = None


Methods = dict[str, dict[str, Estimate]]  # by method, and then by metric


class Scores(BaseModel):
    """scores.json: the model beside its baselines. Each workload adds fields of its own."""

    methods: Methods  # "model" and each baseline
    unit: str | None = None  # of the data, if metrics are measured in it
    headline: str | None = None  # the metric that leads, where the usual one would mislead
    records: int | None = None  # how many were scored
    warnings: list[str] = []
    repeats: list[MetricValues] = []
    source: str | None = None  # the id of the training, and the digest of the held-out data
    has_newer_data: bool = False  # whether the training split is no longer the one trained on
    # examples.json: the single records that the report may show, which are public or made up.
    examples: Any = None


class WeekScores(BaseModel):
    """A model beside its free baselines, on one calendar week of series."""

    methods: Methods
    unit: str | None = None
    units: int  # that were scored
    days: float  # of the week that were scored, on average over those units


class Gradients(BaseModel):
    """The gradients of a sample of a group's training units, at one set of weights."""

    units: int
    median_norm: float  # before clipping
    clip_factor: float  # the mean of the norm after clipping over the norm before


class Subset(BaseModel):
    """Some of the held-out data, and its figures. A subset of very few units has none."""

    units: int
    records: int  # scored records or windows
    too_small: bool  # to judge, so it has no say in the worst group or in any gap
    figures: dict[str, Estimate]


class Group(Subset):
    """One class, or one value of a group column."""

    name: str
    share: float  # of the training units, those with a record in this group
    initial_gradients: Gradients | None = None
    trained_gradients: Gradients | None = None
    # These two need data whose features have a known norm, and a training with noise.
    feature_to_noise_ratio: float | None = None
    effective_ratio: float | None = None  # share * trained clip factor * feature_to_noise_ratio


class Grouping(BaseModel):
    """The groups of one column. A figure is None if too few groups are large enough to judge."""

    groups: list[Group]
    worst: str | None  # a group's name
    worst_value: float | None
    gap: float | None  # between the best group and the worst
    # These two are measured where the model predicts classes.
    demographic_parity: float | None = None
    equalized_odds: float | None = None
    is_one_label: bool = False  # that nearly everyone gets, so that those two would mean nothing


class Fairness(BaseModel):
    """An entry of fairness.json. All repeats have the same groups, on the same records."""

    metric: str  # the key of the figure that decides which group is the worst
    groupings: dict[str, Grouping]
    long_tail: dict[str, Subset] = {}  # "lowest_tenth" and "rest", where they are measured


class Point(Estimate):
    """The metric under an attack of one radius."""

    radius: float


class Curve(BaseModel):
    """The metric under one attack, at each of `RADIUS_MULTIPLES`."""

    norm: Norm
    attack: Attack
    radius: float  # that of the settings
    points: list[Point]

    @property
    def at_radius(self) -> Point:
        """The point that metrics.json quotes."""
        return self.points[RADIUS_MULTIPLES.index(1)]


class Robustness(BaseModel):
    """An entry of robustness.json. All repeats are attacked on the same records."""

    metric: str
    records: int  # attacked records or windows
    clean: Estimate  # on those same records
    curves: list[Curve]
    reason: str | None = None  # why there are no curves


class Roc(BaseModel):
    """The false and true positive rates of an attack, at each of its thresholds."""

    false: list[float]
    true: list[float]


class Membership(BaseModel):
    """membership.json: how well an attacker tells training units from held-out ones."""

    members: int
    others: int
    auc: Estimate
    true_positive_rate: Estimate  # at `FALSE_POSITIVE_RATE`
    roc: Roc


@dataclass(frozen=True)
class Evaluation:
    """All the figures of one trained model."""

    metrics: MetricValues
    scores: Scores
    membership: Membership | None = None
    fairness: Fairness | None = None
    robustness: Robustness | None = None
