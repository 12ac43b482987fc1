"""The tables at the top of the report, which set a study's arms side by side."""

from dataclasses import dataclass
from typing import Any

from dplib.report.figures import draw_study
from dplib.report.results import ExperimentResult
from dplib.report.words import TEXT_METRICS, number

_SERIES_METRICS = {
    "rmse": "Forecast RMSE",
    "rmse_vs_mean_profile": "Against the mean profile",
    "crps": "CRPS",
}


@dataclass(frozen=True)
class Study:
    """Experiments with one label, or with none, that have the same kind of scores."""

    name: str | None
    arms: list[ExperimentResult]

    @property
    def headings(self) -> dict[str, str]:
        """The heading of each column, by its key in metrics.json."""
        return _SERIES_METRICS if self.arms[0].family == "series" else TEXT_METRICS

    @property
    def optimizers_differ(self) -> bool:
        trainings = (arm.run["training"] for arm in self.arms)
        return len({(each["optimizer"], each["learning_rate"]) for each in trainings}) > 1

    def estimates(self, arm: ExperimentResult) -> dict[str, Any]:
        """An arm's figure in each column, with its interval."""
        if arm.family != "series":
            return arm.scores["methods"]["model"]
        forecast = arm.scores["tasks"]["forecast"]["methods"]
        return forecast["model"] | {"rmse_vs_mean_profile": forecast["mean_profile"]["rmse_ratio"]}

    def untuned(self) -> list[tuple[ExperimentResult, dict[str, Any]]]:
        """Each distinct untuned model's figures, with the first arm that began from it."""
        found: list[tuple[ExperimentResult, dict[str, Any]]] = []
        for arm in self.arms:
            figures = arm.scores.get("methods", {}).get("untuned")
            if figures and not any(_alike(figures, other) for _, other in found):
                found.append((arm, figures))
        return found

    def curves(self) -> str | None:
        """The arms' training losses, where there is something to compare."""
        return draw_study(self.arms) if self.name and len(self.arms) > 1 else None


def studies_of(experiments: list[ExperimentResult]) -> list[Study]:
    """The studies, in the order of params.yaml."""
    arms: dict[tuple[str | None, str], list[ExperimentResult]] = {}
    for result in experiments:
        arms.setdefault((result.study, result.family), []).append(result)
    return [Study(name, members) for (name, _), members in arms.items()]


def _alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(number(first[key]["value"]) == number(second[key]["value"]) for key in first)
