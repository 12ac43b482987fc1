"""Metrics: each one's key, label, direction and format are said once, by its workload."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from dplib.results.evaluation import Estimate

DATA_UNIT = "{data_unit}"  # stands for the unit of the data, such as kWh


def format_number(value: float | None) -> str:
    """A figure to three significant digits, keeping the zeros that line a column up."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


@dataclass(frozen=True)
class Metric:
    """One figure of an evaluation."""

    key: str  # in metrics.json, in MLflow and under `require`
    label: str
    higher_is_better: bool | None = False  # None if neither is, as for an interval's coverage
    is_share: bool = False  # of 1, and shown as a percentage
    unit: str | None = None
    decimals: int | None = None  # in place of three significant digits
    is_adversarial: bool = False  # measured on a sample of records that were attacked

    def variant(self, key: str, label: str) -> Self:
        """The same measure, taken of another model or of a part of the data."""
        return replace(self, key=key, label=label)

    @property
    def sign(self) -> int:
        """1 if more is better, and otherwise -1."""
        return 1 if self.higher_is_better else -1

    @property
    def noun(self) -> str:
        """The label as it is written inside a sentence."""
        first, _, _ = self.label.partition(" ")
        return self.label if first.isupper() else self.label[0].lower() + self.label[1:]

    def with_unit(self, data_unit: str | None) -> str:
        """The noun and its unit, as on an axis."""
        unit = data_unit if self.unit == DATA_UNIT else self.unit
        return f"{self.noun} in {unit}" if unit else self.noun

    def format(self, value: float | None) -> str:
        """A value of this metric."""
        if value is None or not (self.is_share or self.decimals):
            return format_number(value)
        return f"{value:.1%}" if self.is_share else f"{value:z.{self.decimals}f}"

    def format_interval(self, low: float, high: float) -> str:
        """The ends of a spread. A deviation may reach past 0 or 100%, where no share can lie."""
        if self.is_share:
            return f"{100 * max(low, 0):.1f}\N{EN DASH}{100 * min(high, 1):.1f}"
        between = " to " if low < 0 else "\N{EN DASH}"  # a dash would read as a minus sign
        return f"{self.format(low)}{between}{self.format(high)}"

    def format_estimate(self, figure: Estimate) -> str:
        """A value, with its interval in brackets if it has one."""
        if figure.low is None or figure.high is None:
            return self.format(figure.value)
        return f"{self.format(figure.value)} ({self.format_interval(figure.low, figure.high)})"

    def format_gap(self, gap: float) -> str:
        """The size of a difference, which for a share is in points."""
        return f"{100 * gap:.1f} points" if self.is_share else format_number(gap)

    def format_change(self, change: float) -> str:
        """A difference with its sign, which for a share is in points."""
        return f"{100 * change:+z.1f}" if self.is_share else f"{change:+z.2g}"


class Metrics(dict[str, Metric]):
    """All the metrics of a workload, by key.

    Args:
        main: Those that summaries show. The first stands for the model where there is room for one.
        others: The rest.
        ranking: The one by which models are compared, if that is not the first.
    """

    def __init__(
        self, main: Iterable[Metric], others: Iterable[Metric], ranking: Metric | None = None
    ) -> None:
        self.main = tuple(main)
        self.headline, self.ranking = self.main[0], ranking or self.main[0]
        super().__init__({metric.key: metric for metric in (*self.main, *others)})

    def led_by(self, key: str | None) -> "Metrics":
        """The same with another metric as the headline, by which models are then compared too."""
        return self if key is None else Metrics((self[key], *self.main), self.values())


def group_metrics(metric: Metric) -> tuple[Metric, Metric]:
    """The worst group's value of a metric, and the widest gap between two groups."""
    gap = replace(metric, key="group_gap", label="Gap between groups", higher_is_better=False)
    return metric.variant(f"worst_group_{metric.key}", "Worst group"), gap


def attack_metrics(metric: Metric) -> tuple[Metric, Metric, Metric]:
    """A metric on the attacked records: as they are, and under PGD in l-infinity and in l2."""
    attacked = replace(metric, is_adversarial=True)
    return (
        metric.variant(f"clean_{metric.key}", "Clean"),
        attacked.variant(f"adversarial_{metric.key}", "Under attack"),
        attacked.variant(f"adversarial_{metric.key}_l2", "Under attack in l2"),
    )
