"""What the report is made from: the contents of the stages' files."""

from dataclasses import dataclass
from typing import Any

from dplib.privacy.statement import Statement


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
    thresholds: list[dict[str, Any]]
    metrics: dict[str, float | None]
    scores: dict[str, Any]
    examples: Any
    membership: dict[str, Any] | None

    @property
    def family(self) -> str:
        """Which scores it has: those of `series`, whatever the model, or its workload's own."""
        config = self.run["config"]
        return "series" if "shape" in config else config["workload"]
