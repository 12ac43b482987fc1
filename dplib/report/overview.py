"""The report's first screen: a line for each experiment, with all that decides whether to ship."""

from typing import Literal, NamedTuple

from dplib.report import attacks, groups
from dplib.report.comparison import Comparison, against_twin, best_baseline, main_key
from dplib.report.descriptions import count
from dplib.report.differences import describe_privacy
from dplib.report.findings import LEFT_BEHIND, Finding
from dplib.report.protection import meaning, who_is_protected
from dplib.report.quality import score_of, written, written_deviation, written_spread
from dplib.report.results import DatasetResult, ExperimentResult

HEADINGS = {
    "protected": "Who is protected",
    "epsilon": "Epsilon",
    "quality": "Quality",
    "baseline": "Best simple baseline",
    "twin": "Without privacy",
    "group": "Worst group",
    "attack": "Under attack",
    "gates": "Gates",
    "budget": "Budget left",
}
_METRICS = {"rmse": "RMSE", "auc": "AUC", "nll": "NLL", "accuracy": "accuracy"}
_STANDINGS = {
    "better": "model wins",
    "no clear gap": "no clear gap",
    "worse": "model loses",
}


class Cell(NamedTuple):
    """A few words, with smaller ones under them. The tone never says more than the words do."""

    text: str
    note: str | None = None
    verdict: str | None = None
    tone: Literal["passed", "warning", "clear", "absent"] = "clear"


def line_of(
    result: ExperimentResult,
    twin: ExperimentResult | None,
    dataset: DatasetResult | None,
    findings: list[Finding],
) -> dict[str, Cell]:
    """The cells under HEADINGS."""
    return {
        "protected": Cell(*who_is_protected(result.run)),
        "epsilon": _epsilon(result),
        "quality": _quality(result),
        "baseline": _baseline(best_baseline(result)),
        "twin": _twin(against_twin(result, twin) if twin else None, result.is_private),
        "group": _worst_group(result, any(each.kind == LEFT_BEHIND for each in findings)),
        "attack": _attack(result),
        "gates": _gates(result),
        "budget": _budget(dataset),
    }


def state_of(result: ExperimentResult) -> Cell:
    """Whether it has a release."""
    if result.statement:
        return Cell("released", tone="passed")
    if result.is_private and not result.run.get("paired"):
        return Cell("withheld", tone="warning")
    return Cell("never released", tone="absent")


def _absent(why: str) -> Cell:
    return Cell(why, tone="absent")


def _epsilon(result: ExperimentResult) -> Cell:
    if result.epsilon is None:
        return Cell(describe_privacy(result))
    delta = result.run["delta"]
    tone: Literal["warning", "clear"] = "warning" if result.epsilon > 10 else "clear"
    worth, _, guess = meaning(result.epsilon, delta).partition(": ")
    return Cell(f"{result.epsilon:g}", guess or None, worth, tone)


def _quality(result: ExperimentResult) -> Cell:
    key = main_key(result)
    if (score := score_of(result, key)) is None:
        return Cell("n/a", verdict="it diverged", tone="warning")
    metric = _METRICS[key] + (f" in {result.scores['unit']}" if key == "rmse" else "")
    spread = written_deviation(result, key) or written_spread(score.low, score.high, key)
    return Cell(written(score.value, key), f"{metric}\n{spread}")


def _baseline(rival: Comparison | None) -> Cell:
    if rival is None:
        return _absent("none")
    tone: Literal["passed", "warning"] = "passed" if rival.standing == "better" else "warning"
    return Cell(rival.value, rival.name.lower(), _STANDINGS[rival.standing], tone)


def _twin(rival: Comparison | None, is_private: bool) -> Cell:
    if rival is None:
        return _absent("no twin" if is_private else "n/a")
    return Cell(rival.value, rival.name, _STANDINGS[rival.standing])


def _worst_group(result: ExperimentResult, left_behind: bool) -> Cell:
    if not result.fairness:
        return _absent("no groups")
    if (worst := groups.worst_score(result)) is None:
        return Cell("n/a", verdict="all too small", tone="warning")
    metric, name = groups.metric_of(result), groups.worst_name(result)
    note = name if metric == main_key(result) else f"{name}; {groups.axis_label(result)}"
    cell = Cell(written(worst.value, metric), note)
    return cell._replace(verdict="left behind", tone="warning") if left_behind else cell


def _attack(result: ExperimentResult) -> Cell:
    attacked, clean = attacks.attacked_score(result), attacks.clean_score(result)
    if attacked is None or clean is None:
        return _absent("not attacked")
    metric = result.robustness[0]["metric"]
    return Cell(written(attacked.value, metric), f"from {written(clean.value, metric)}")


def _gates(result: ExperimentResult) -> Cell:
    required, failed = result.gates
    if failed:
        return Cell("failed", f"{len(failed)} of {len(required)}", tone="warning")
    return Cell("passed", ", ".join(required), tone="passed") if required else _absent("none set")


def _budget(dataset: DatasetResult | None) -> Cell:
    if dataset is None:
        return _absent("unknown")
    if (left := dataset.budget["left"]) is None:
        return Cell("no limit", f"{dataset.name} is public", tone="absent")
    whole = f"of {dataset.budget['budget']['epsilon']:g}, on {dataset.name}"
    if left["runs"] is None:
        return Cell(f"{left['epsilon']:g}", whole)
    # They are counted at the cost of the data set's last run, which may be another row's.
    spent = f"like the last; {dataset.budget['spent']['epsilon']:.3g} spent {whole}"
    if left["runs"]:
        return Cell(count(left["runs"], "run"), spent)
    return Cell("no run", spent, tone="warning")
