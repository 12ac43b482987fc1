"""The HTML report: one file that needs no network, and reads well in a narrow frame."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from dplib.data.quality import DESCRIPTIONS
from dplib.evaluation.robustness import MULTIPLES
from dplib.privacy.accounting import attack_ceiling, strength
from dplib.report import attacks, costs, figures, groups, quality, words
from dplib.report.block_figures import short_names
from dplib.report.differences import describe_privacy
from dplib.report.group_figures import MOST_ROWS
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.report.studies import settings_of, studies_of
from dplib.report.study_figures import draw_study

_QUALITY = {"units": "Units", "rows": "Rows after cleaning", "missing": "Of them missing"}


def render(
    datasets: dict[str, DatasetResult],
    experiments: list[ExperimentResult],
    failed: Mapping[str, str] | None = None,
) -> str:
    """The report on these data sets and experiments. `failed` says why others have no results."""
    environment = Environment(
        loader=PackageLoader("dplib.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "strength": strength}
    environment.filters["lookup"] = lambda key, table: table[key]
    environment.globals["quality"] = quality  # which the macros use too
    twins = {result.name: _twin(result, experiments) for result in experiments}
    studies = studies_of(experiments)
    brief = {arm.name for study in studies if study.is_large for arm in study.arms[1:]}
    plots = {r.name: figures.draw(r, twins[r.name], r.name in brief) for r in experiments}
    return environment.get_template("report.html").render(
        datasets=datasets,
        experiments=experiments,
        failed=failed or {},
        studies=studies,
        draw_study=draw_study,
        settings_of=settings_of,
        short_names=short_names,
        twins=twins,
        plots=plots,
        brief=brief,
        words=words,
        groups=groups,
        attacks=attacks,
        costs=costs,
        describe_privacy=describe_privacy,
        most_rows=MOST_ROWS,
        multiples=[f"At {multiple:g} \N{MULTIPLICATION SIGN}" for multiple in MULTIPLES],
        attack_ceiling=attack_ceiling,
        methods=quality.METHODS,
        quality_labels=_QUALITY | DESCRIPTIONS,
    )


def _twin(result: ExperimentResult, experiments: list[ExperimentResult]) -> ExperimentResult | None:
    """The same model on the same data without privacy: if possible plain, and with its clients."""
    twins = (
        other
        for other in experiments
        if result.is_private and not other.is_private
        if (other.dataset, other.run["config"]) == (result.dataset, result.run["config"])
    )
    clients = result.run.get("federated")
    return min(twins, key=lambda t: (t.only_clips, t.run.get("federated") != clients), default=None)
