"""What a forecaster's scores come to, in plain sentences and in findings."""

from collections.abc import Iterator

from dplib.report.blocks import sentences
from dplib.report.findings import Finding, Kind
from dplib.report.results import ExperimentResult
from dplib.report.scores import Score, Standing, as_score, format_deviation, score_of, standing
from dplib.results.history import days_of
from dplib.results.metrics import Metric, format_number
from dplib.workloads.diffusion.results import (
    COVERAGE,
    PINBALL,
    SUM_BIAS,
    SUM_ERROR,
    SUM_RATIO,
    ForecastScores,
    SumScores,
)

Forecasts = ExperimentResult[ForecastScores]

NO_GAIN = Kind(
    "Training added nothing clear to the model that it began from",
    "covariates",
    "The model may still be good, but this data has not improved it. What private data teaches "
    "best is the response to weather, so name it in the data set's `covariates` if you have not. "
    "If training is on a schedule, `retrain: never` saves the budget.",
)
POOR_BLEND = Kind(
    "The blend does worse than the model alone",
    "blend",
    "The pretrained forecaster does not suit this data. Set `blend` to none, which releases the "
    "same paid model again and spends nothing.",
)
POOR_SUM = Kind(
    "The summed forecast is no better than the day before",
    "covariates",
    "A sum's error is what the units share, which is mostly the weather. Name it in the data set's "
    "`covariates`, or use seasonal naive for sums.",
)
POOR_INTERVAL = Kind(
    "A 90% interval does not hold",
    "training.steps",
    "Do not rely on its quantiles. Raise `training.steps` or `privacy.epsilon`.",
)
_COVERED = (0.85, 0.95)  # what a 90% interval may cover
_FEWEST_SUMMED = 10  # units, below which a sum is little more than its noisiest unit
_LITTLE_OVERLAP = 0.005
_TASKS = {"forecast": "forecasts", "gaps": "gaps", "scattered": "scattered steps"}
_VERBS = {"better": "beats", "worse": "loses to", "no clear gap": "is within the spread of"}
_RATIO = Metric("ratio", "Ratio", decimals=3)
_ONE = Score(1.0, 1.0, 1.0)


def standing_against(
    result: Forecasts, metric: Metric, method: str, task: str | None = None
) -> Standing:
    """Both are scored on the same windows, so how much the held-out units differ is left out.

    Repeats must agree with that. They hardly differ, so alone they would make any gap a clear one.
    """
    figures = (result.scores.tasks[task] if task else result.scores).methods[method]
    paired = as_score(figures[f"{metric.key}_ratio"])
    other = figures[metric.key].value or 0.0
    if task:
        metric = metric.variant(f"{task}_{metric.key}", metric.label)
    if not other:
        return standing(metric, score_of(result, metric), Score(0.0, 0.0, 0.0))
    found = standing(metric, paired, _ONE)
    if not format_deviation(result, metric):
        return found
    repeated = standing(metric, score_of(result, metric), Score(other, other, other))
    return found if found == repeated else "no clear gap"


def summary(result: Forecasts) -> str:
    """The pinball loss, its ratios to what costs no privacy, and the sum's error, in one line."""
    scores, values = result.scores, result.metrics
    rivals = {"start": "its start's", "pretrained": "the pretrained forecaster's"}
    rivals["mean_profile"] = "the mean profile's"
    ratios = ", ".join(
        f"{format_number(values[key])} of {whose}"
        for method, whose in rivals.items()
        if (key := f"pinball_vs_{method}") in values
    )
    loss = sentences(format_number(values[PINBALL.key]), scores.unit)
    line = f"{scores.horizon} forecast pinball loss {loss}: {ratios}"
    if not (sums := _sums(scores)):
        return line
    ratio = format_number(values[SUM_RATIO.key])
    return f"{line}; the sum of {sums.units} units has {ratio} of seasonal naive's RMSE"


def verdicts(result: Forecasts) -> dict[str, str]:
    """A paragraph under each title. An evaluation that an earlier dplib stored has few of them."""
    scores, said = result.scores, {}
    if scores.headline == PINBALL.key:
        title = "Private training." if result.is_private else "Training."
        said[title] = _of_training(result)
        said["A free pretrained forecaster."] = _of_pretrained(result)
        if "unblended" in scores.methods:
            said["The blend."] = _compared(result, "unblended", "the same model with no blend")
        if "trees" in scores.methods:
            said["A model without privacy."] = _compared(result, "trees", "boosted trees")
    if sums := _sums(scores):
        said[f"The sum of {sums.units} units."] = _of_sums(sums)
    if result.run.unit_column:
        said["The scored dates."] = _of_time(scores)
    return said


def findings(result: Forecasts) -> Iterator[Finding]:
    """A training that added nothing, a harmful blend, a poor sum, and intervals that miss."""
    scores = result.scores
    if "start" in scores.methods and standing_against(result, PINBALL, "start") != "better":
        ratio = scores.methods["start"]["pinball_ratio"]
        yield Finding(
            NO_GAIN, f"its pinball loss is {_RATIO.format_estimate(ratio)} of its start's"
        )
    if "unblended" in scores.methods and standing_against(result, PINBALL, "unblended") == "worse":
        said = _RATIO.format_estimate(scores.methods["unblended"]["pinball_ratio"])
        yield Finding(POOR_BLEND, f"its pinball loss is {said} of that without the blend")
    if (sums := scores.sums) and sums.units >= _FEWEST_SUMMED:
        ratio = sums.methods["model"][SUM_RATIO.key]
        if (ratio.value or 0) >= 1:
            said = SUM_RATIO.format_estimate(ratio)
            yield Finding(POOR_SUM, f"for {sums.units} units, RMSE is {said} of seasonal naive's")
    for name, task in scores.tasks.items():
        found = task.methods["model"][COVERAGE.key]
        if found.low and found.high and (found.high < _COVERED[0] or found.low > _COVERED[1]):
            yield Finding(POOR_INTERVAL, f"for {_TASKS[name]} it covers {found.value:.0%}")


def _sums(scores: ForecastScores) -> SumScores | None:
    return scores.sums if scores.sums and scores.sums.units > 1 else None


def _compared(result: Forecasts, method: str, name: str) -> str:
    ratio = as_score(result.scores.methods[method]["pinball_ratio"])
    if ratio is None:
        return f"This model cannot be compared with {name}: a pinball loss is 0, or not finite."
    verb, change = _VERBS[standing(PINBALL, ratio, _ONE)], ratio.value - 1
    spread = f" (ratio {ratio.low:.3f} to {ratio.high:.3f})" if ratio.low < ratio.high else ""
    gap = f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"
    gap = "the same" if gap.startswith("0.0%") else gap
    return f"This model {verb} {name}: its pinball loss is {gap}{spread}."


def _of_training(result: Forecasts) -> str:
    if result.run.parent:
        return _compared(result, "start", "the earlier release that it began from")
    return sentences(
        _compared(result, "start", "its own start"),
        "The start has seen none of this data, and costs no privacy.",
        result.scores.is_blended and "Both are blended with the same pretrained forecaster.",
    )


def _of_pretrained(result: Forecasts) -> str:
    if not (name := result.scores.pretrained):
        return (
            "None was compared. That needs the extra `dplib-pipeline[forecast]`, and the model's "
            "weights from the Hugging Face hub."
        )
    return sentences(
        _compared(result, "pretrained", f"`{name}`"),
        "That model needs no training and costs no privacy. It may have been trained on well-known "
        "public data, such as London's, which would flatter it there.",
    )


def _of_sums(sums: SumScores) -> str:
    own = sums.methods["model"]
    error, ratio, bias = (own[each.key].value for each in (SUM_ERROR, SUM_RATIO, SUM_BIAS))
    if error is None or ratio is None or bias is None:
        return "Its error could not be compared: it is not finite, or seasonal naive has none."
    verb = _VERBS[standing(SUM_RATIO, as_score(own[SUM_RATIO.key]), _ONE)]
    covered = own[COVERAGE.key].value
    return sentences(
        f"The summed forecast {verb} seasonal naive: its RMSE is {ratio:.2f} times as large, and "
        f"{error:.1%} of the mean load.",
        f"In total it is {abs(bias):.1%} too {'high' if bias > 0 else 'low'}.",
        covered is not None and f"Its 90% interval covers {covered:.0%}.",
    )


def _of_time(scores: ForecastScores) -> str:
    flatters = "Held-out units share the training units' weather then, which can flatter the model."
    if not ((time := scores.time) and time.is_later):
        verb = "may overlap" if scores.has_newer_data else "overlap"
        return f"No later time was held out, so they {verb} the dates of the training. {flatters}"
    span = "The forecasts are of held-out units, from {} to {}.".format(
        *days_of((time.start, time.end))
    )
    if not time.overlap:
        return f"{span} The training read nothing of that time."
    share = f"{time.overlap:.0%}" if time.overlap >= _LITTLE_OVERLAP else "under 1%"
    return (
        f"{span} On average {share} of the training units were trained on such a date, since their "
        "series are short or end late."
    )
