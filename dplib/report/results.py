"""What the report is made from: the contents of the stages' files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dplib.evaluation.fairness import Fairness
from dplib.evaluation.robustness import Robustness
from dplib.privacy.statement import Statement
from dplib.report.terms import Terms, terms_of


@dataclass(frozen=True)
class DatasetResult:
    """A data set's quality counts, and its account in the ledger."""

    name: str
    quality: dict[str, int]
    budget: dict[str, Any]


class Gates(NamedTuple):
    """The metrics that an experiment's `require` names, and why each that failed did."""

    required: Sequence[str] = ()
    failed: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ExperimentResult:
    """One experiment. Each field after `to_confirm` is the stage file of that name."""

    name: str
    dataset: str
    study: str | None
    run: dict[str, Any]
    settings: dict[str, Any]  # `flat_settings`
    gates: Gates
    statement: Statement | None  # a run that is withheld, or without privacy, has none
    to_confirm: Sequence[str] = ()  # keys of its data set
    curves: list[dict[str, float]]
    gradients: dict[str, float]
    tails: dict[str, dict[str, list[float]]]
    blocks: dict[str, list[dict[str, Any]]]
    metrics: dict[str, float | None]
    scores: dict[str, Any]
    examples: Any
    membership: dict[str, Any] | None
    # These have an entry for each repeat, or none. The stages of an earlier dplib did not write
    # them, and an upgrade does not run those again.
    fairness: list[Fairness] = field(default_factory=list)
    robustness: list[Robustness] = field(default_factory=list)
    thresholds: list[dict[str, Any]] = field(default_factory=list)

    @property
    def family(self) -> str:
        """Which scores it has: those of `series`, whatever the model, or its workload's own."""
        config = self.run["config"]
        return "series" if "shape" in config else config["workload"]

    @property
    def is_private(self) -> bool:
        """Whether it was trained with noise, released or not."""
        return self.run["mechanism"] is not None

    @property
    def epsilon(self) -> float | None:
        """That of its release, which counts any published metrics, or else of its training."""
        return self.statement.epsilon if self.statement else self.run["epsilon"]

    @property
    def only_clips(self) -> bool:
        """Whether it was clipped and not noised."""
        return not self.is_private and bool(self.run["training"].get("keep_clipping"))

    @property
    def is_plain(self) -> bool:
        """Whether it was neither clipped nor noised."""
        return not (self.is_private or self.only_clips)

    @property
    def terms(self) -> Terms:
        """What its steps, units and gradients are called."""
        return terms_of(self.run.get("federated"))

    @property
    def warnings(self) -> list[str]:
        """What its evaluation flagged, and what went wrong with its threshold in any repeat."""
        return self.scores.get("warnings", []) + [
            f"in repeat {repeat}, {warning}" if len(self.thresholds) > 1 else warning
            for repeat, record in enumerate(self.thresholds, 1)
            for warning in record["warnings"]
        ]


Arms = list[ExperimentResult]


def course(record: dict[str, Any], key: str) -> dict[int, float]:
    """One curve of a record in `thresholds`, by the number of steps taken, wherever it is known."""
    first = 1 if key == "clipped_share" else 0  # the others have a value before the first step
    return {step: value for step, value in enumerate(record[key], first) if value is not None}
