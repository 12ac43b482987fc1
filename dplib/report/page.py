"""The HTML report: one file that needs no network, and reads well in a narrow frame."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from dplib.data.quality import DESCRIPTIONS
from dplib.privacy.accounting import attack_ceiling, strength
from dplib.report import figures, words
from dplib.report.block_figures import short_names
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.report.studies import studies_of

_QUALITY = {"units": "Units", "rows": "Rows after cleaning", "missing": "Of them missing"}
_METHODS = {
    "model": "This model",
    "untrained": "Untrained model",
    "untuned": "Untuned model",
    "seasonal_naive": "Seasonal naive",
    "mean_profile": "Mean profile",
    "interpolation": "Linear interpolation",
    "ridge": "Ridge, not private",
}


def render(datasets: dict[str, DatasetResult], experiments: list[ExperimentResult]) -> str:
    """The report on these data sets and experiments."""
    environment = Environment(
        loader=PackageLoader("dplib.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "strength": strength}
    twins = {result.name: _twin(result, experiments) for result in experiments}
    return environment.get_template("report.html").render(
        datasets=datasets,
        experiments=experiments,
        studies=studies_of(experiments),
        short_names=short_names,
        twins=twins,
        plots={result.name: figures.draw(result, twins[result.name]) for result in experiments},
        words=words,
        attack_ceiling=attack_ceiling,
        methods=_METHODS,
        quality_labels=_QUALITY | DESCRIPTIONS,
    )


def _twin(result: ExperimentResult, experiments: list[ExperimentResult]) -> ExperimentResult | None:
    """The run without privacy of the same model on the same data, if there is one."""
    twins = (
        other
        for other in experiments
        if result.statement and not other.statement
        if (other.dataset, other.run["config"]) == (result.dataset, result.run["config"])
    )
    return next(twins, None)
