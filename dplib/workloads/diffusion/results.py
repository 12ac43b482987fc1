"""The metrics of a forecaster, and the types of its scores."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, field_validator, model_validator

from dplib.results.evaluation import Estimate, Methods, MetricValues, Scores
from dplib.results.metrics import DATA_UNIT, Metric, Metrics, attack_metrics, group_metrics

RMSE = Metric("rmse", "Forecast RMSE", unit=DATA_UNIT)
# A ratio is paired, so its interval leaves out how much the held-out units differ.
VS_MEAN_PROFILE = Metric("rmse_vs_mean_profile", "RMSE over the mean profile's")
MAE, CRPS = Metric("mae", "MAE", unit=DATA_UNIT), Metric("crps", "CRPS", unit=DATA_UNIT)
PINBALL = Metric("pinball", "Pinball loss", unit=DATA_UNIT)
PINBALL_VS_PROFILE = Metric("pinball_vs_mean_profile", "Pinball loss over the mean profile's")
COVERAGE = Metric("coverage", "90% interval covers", higher_is_better=None)
SUM_RATIO = Metric("sum_rmse_vs_seasonal_naive", "Sum's RMSE over seasonal naive's")
SUM_ERROR = Metric("sum_error", "RMSE over the mean load", is_share=True)
SUM_BIAS = Metric("sum_bias", "Sum's bias", higher_is_better=None, decimals=3)
GAPS = RMSE.variant("gaps_rmse", "Gaps RMSE")
SCATTERED = RMSE.variant("scattered_rmse", "Scattered RMSE")
DISTANCES = (  # the further metrics of the AdaLN-Zero paper
    Metric("mape", "MAPE, %"),
    Metric("r2", "R²", higher_is_better=True),
    Metric("kl", "KL"),
    Metric("js", "JS"),
    Metric("wasserstein", "Wasserstein"),
    Metric("ks", "KS"),
    Metric("mmd", "MMD²"),
    Metric("spectral", "Spectral"),
)


class _ForecastMetrics(Metrics):
    """RMSE leads for the paper's model, and in stored evaluations that have no pinball loss."""

    def led_by(self, key: str | None) -> Metrics:
        if key != PINBALL.key:
            return super().led_by(key)
        return Metrics((PINBALL, SUM_RATIO, RMSE), self.values(), PINBALL_VS_PROFILE)


METRICS = _ForecastMetrics(
    main=(RMSE, VS_MEAN_PROFILE, CRPS),
    others=(
        *(MAE, COVERAGE, GAPS, SCATTERED, *DISTANCES),
        *(PINBALL, PINBALL_VS_PROFILE, SUM_RATIO, SUM_BIAS),
        Metric("pinball_vs_start", "Pinball loss over the start's"),
        Metric("pinball_vs_pretrained", "Pinball loss over the pretrained forecaster's"),
        Metric("pinball_vs_trees", "Pinball loss over boosted trees'"),
        COVERAGE.variant("gaps_coverage", "Gaps' 90% interval covers"),
        COVERAGE.variant("scattered_coverage", "Scattered steps' 90% interval covers"),
        COVERAGE.variant("sum_coverage", "Sum's 90% interval covers"),
        Metric("rmse_vs_seasonal_naive", "Against seasonal naive"),
        Metric("rmse_vs_ridge", "Against ridge"),
        Metric("crps_vs_untrained", "CRPS over the untrained model's"),
        Metric("gaps_rmse_vs_interpolation", "Gaps against interpolation"),
        *group_metrics(RMSE),
        *attack_metrics(RMSE),
    ),
    ranking=VS_MEAN_PROFILE,
)
QUANTITY_LABELS = {  # of what AdaLN-Zero bounds
    "condition": "Norm of the condition",
    "gamma": "Scale, gamma",
    "beta": "Shift, beta",
    "alpha": "Gate, alpha",
}
_STANDARDIZED = "standard deviations"
_MEASURES = {each.lower(): each for each in ("Wh", "kWh", "MWh", "W", "kW", "MW", "m3", "therms")}


def unit_of(channels: Sequence[str], is_standardized: bool = False) -> str | None:
    """What errors are measured in, if that is known. Few columns are named after their unit."""
    if is_standardized:
        return _STANDARDIZED
    words = (re.findall("[a-z0-9]+", name.lower()) for name in channels)
    found = {next((_MEASURES[w] for w in each if w in _MEASURES), None) for each in words}
    return found.pop() if len(found) == 1 else None


class TaskScores(BaseModel):
    """The errors in one task. Each baseline also has the model's ratios to it, as `rmse_ratio`."""

    methods: Methods
    distances: dict[str, MetricValues]  # by method
    windows: int  # behind the RMSE
    sampled_windows: int  # behind the other metrics
    clusters: int


class SumScores(BaseModel):
    """The errors of the summed forecasts of several held-out units."""

    methods: Methods
    units: int  # in a sum, at most
    origins: int
    days: int  # that were resampled


class ScoredTime(BaseModel):
    """When the scored forecasts lie, on the data's own clock."""

    start: datetime
    end: datetime
    is_later: bool  # whether time was held out
    overlap: float  # the share of the training units trained on an origin's date, on average


class BoundActivity(BaseModel):
    """How large a quantity of AdaLN-Zero gets and, if it is bounded, how often the bound acts."""

    p99: float | None
    limit: float | None
    acts: float | None


class Fan(BaseModel):
    """One forecast to draw, with its quantiles and the readings around it."""

    label: str
    history: list[float | None]
    truth: list[float | None]
    mean: list[float | None]
    q05: list[float | None]
    q25: list[float | None]
    q75: list[float | None]
    q95: list[float | None]


class Fans(BaseModel):
    """Forecasts of public series or, where the data is private, of simulated ones."""

    simulated: bool
    step_hours: float
    fans: list[Fan]


class ForecastScores(Scores):
    """The scores of each task. `methods` are those of the task "forecast"."""

    tasks: dict[str, TaskScores]
    horizon: str
    gap: str
    sums: SumScores | None = None  # a single series has none
    time: ScoredTime | None = None
    pretrained: str | None = None  # the name of the zero-shot baseline
    is_blended: bool = False
    bounds: dict[str, BoundActivity] = {}  # a user's own model has none
    examples: Fans | None = None

    @field_validator("unit")
    @classmethod
    def _is_a_unit(cls, unit: str | None) -> str | None:
        """A stored evaluation may have the channels' names here."""
        return unit and unit_of(unit.split(" and "), unit == _STANDARDIZED)

    @model_validator(mode="before")
    @classmethod
    def _methods_are_the_forecasts(cls, given: dict[str, Any]) -> dict[str, Any]:
        methods = TaskScores.model_validate(given["tasks"]["forecast"]).methods
        model = methods["model"] | {VS_MEAN_PROFILE.key: methods["mean_profile"]["rmse_ratio"]}
        if PINBALL.key in model:
            sums = given.get("sums") and SumScores.model_validate(given["sums"]).methods["model"]
            model[SUM_RATIO.key] = sums[SUM_RATIO.key] if sums else Estimate(value=None)
            model[PINBALL_VS_PROFILE.key] = methods["mean_profile"]["pinball_ratio"]
        return given | {"methods": methods | {"model": model}}
