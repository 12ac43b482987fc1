"""The metrics of synthetic households, and the types of their scores."""

from pydantic import BaseModel

from dplib.results.evaluation import Scores
from dplib.results.metrics import Metric, Metrics, group_metrics

AUC = Metric("auc", "AUC of telling synthetic from real")
ERRORS = tuple(  # each as a share of the real figure's mean
    Metric(f"{name}_error", label, is_share=True)
    for name, label in {
        "profile": "Profile error",
        "p5": "p5",
        "p50": "Median",
        "p95": "p95",
        "total": "Weekly totals",
        "peak": "Daily peaks",
    }.items()
)
CORRELATIONS = (
    Metric("autocorrelation_hour", "After an hour", higher_is_better=None),
    Metric("autocorrelation_day", "After a day", higher_is_better=None),
    Metric("level_persistence", "Level, next week", higher_is_better=None),
    Metric("habit_persistence", "Habits, next week", higher_is_better=None),
)
DENOISING_LOSS = Metric("denoising_loss", "Denoising loss")
METRICS = Metrics(
    main=(AUC, ERRORS[0], Metric("forecast_ratio", "Forecast RMSE ratio")),
    others=(
        *ERRORS,
        *(Metric(f"{each.key}_gap", f"{each.label}, off by") for each in CORRELATIONS),
        AUC.variant("untuned_auc", "AUC before tuning"),
        AUC.variant("gaussian_auc", "AUC of the Gaussian"),
        DENOISING_LOSS,
        DENOISING_LOSS.variant("untuned_denoising_loss", "Before tuning"),
        *group_metrics(DENOISING_LOSS),
    ),
)


class Curves(BaseModel):
    """What the report draws of one set of households."""

    mean: list[float]  # this and the next three are daily profiles
    p5: list[float]
    p50: list[float]
    p95: list[float]
    percentiles: list[float]
    totals: list[float]  # of weeks, at each of `percentiles`
    peaks: list[float]  # of days, likewise
    lags: list[float]  # in hours
    autocorrelation: list[float | None]


class HouseholdCounts(BaseModel):
    """How many real and synthetic households were compared."""

    train: int
    test: int
    made: int
    weeks: int  # of each synthetic one


class CutOff(BaseModel):
    """The shares of the real readings' total size that lie above the cap, and below zero."""

    cap: float
    total: float
    negative: float


class SynthesisScores(Scores):
    """Synthetic households beside real ones."""

    curves: dict[str, Curves]  # by split or method
    units: HouseholdCounts
    cut: CutOff
    examples: list[list[float]]  # the readings of a few synthetic homes
