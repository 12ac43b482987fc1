"""What the report is made from: the contents of the stages' files."""

from dataclasses import dataclass, field
from typing import Any

from dplib.privacy.statement import Statement
from dplib.report.terms import Terms, terms_of


@dataclass(frozen=True)
class DatasetResult:
    """A data set's quality counts, and its account in the ledger."""

    name: str
    quality: dict[str, int]
    budget: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ExperimentResult:
    """One experiment. Each field after `statement` is the stage file of that name."""

    name: str
    dataset: str
    study: str | None
    run: dict[str, Any]
    statement: Statement | None  # a run without privacy has none
    curves: list[dict[str, float]]
    gradients: dict[str, float]
    tails: dict[str, dict[str, list[float]]]
    blocks: dict[str, list[dict[str, Any]]]
    metrics: dict[str, float | None]
    scores: dict[str, Any]
    examples: Any
    membership: dict[str, Any] | None
    # One entry for each repeat: `Fairness` and `Robustness`, of `dplib.evaluation`.
    fairness: list[dict[str, Any]] | None = None
    robustness: list[dict[str, Any]] | None = None
    # The stages of an earlier dplib did not write this, and an upgrade does not run them again.
    thresholds: list[dict[str, Any]] = field(default_factory=list)

    @property
    def family(self) -> str:
        """Which scores it has: those of `series`, whatever the model, or its workload's own."""
        config = self.run["config"]
        return "series" if "shape" in config else config["workload"]

    @property
    def terms(self) -> Terms:
        """What its steps, units and gradients are called."""
        return terms_of(self.run.get("federated"))

    @property
    def warnings(self) -> list[str]:
        """What went wrong with its threshold, in any repeat."""
        return [
            f"in repeat {repeat}, {warning}" if len(self.thresholds) > 1 else warning
            for repeat, record in enumerate(self.thresholds, 1)
            for warning in record["warnings"]
        ]


def course(record: dict[str, Any], key: str) -> dict[int, float]:
    """One curve of a record in `thresholds`, by the number of steps taken, wherever it is known."""
    first = 1 if key == "clipped_share" else 0  # the others have a value before the first step
    return {step: value for step, value in enumerate(record[key], first) if value is not None}
