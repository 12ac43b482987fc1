"""The metrics of a forecaster, and the types of its scores."""

from typing import Any

from pydantic import BaseModel, model_validator

from dplib.results.evaluation import Methods, MetricValues, Scores
from dplib.results.metrics import DATA_UNIT, Metric, Metrics, attack_metrics, group_metrics

RMSE = Metric("rmse", "Forecast RMSE", unit=DATA_UNIT)
# A ratio is paired, so its interval leaves out how much the held-out units differ.
VS_MEAN_PROFILE = Metric("rmse_vs_mean_profile", "RMSE over the mean profile's")
MAE, CRPS = Metric("mae", "MAE", unit=DATA_UNIT), Metric("crps", "CRPS", unit=DATA_UNIT)
COVERAGE = Metric("coverage", "90% interval covers", higher_is_better=None)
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
METRICS = Metrics(
    main=(RMSE, VS_MEAN_PROFILE, CRPS),
    others=(
        *(MAE, COVERAGE, GAPS, SCATTERED, *DISTANCES),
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


class TaskScores(BaseModel):
    """The errors in one task. Each baseline also has the model's `rmse_ratio` to it."""

    methods: Methods
    distances: dict[str, MetricValues]  # by method
    windows: int  # behind the RMSE
    sampled_windows: int  # behind the other metrics
    clusters: int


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
    bounds: dict[str, BoundActivity] = {}  # a user's own model has none
    examples: Fans | None = None

    @model_validator(mode="before")
    @classmethod
    def _methods_are_the_forecasts(cls, given: dict[str, Any]) -> dict[str, Any]:
        methods = TaskScores.model_validate(given["tasks"]["forecast"]).methods
        model = methods["model"] | {VS_MEAN_PROFILE.key: methods["mean_profile"]["rmse_ratio"]}
        return given | {"methods": methods | {"model": model}}
