"""The HTML report: one file that needs no network, and reads well in a narrow frame."""

import re
from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from dplib.evaluation.robustness import MULTIPLES
from dplib.privacy.accounting import attack_ceiling, strength
from dplib.report import attacks, costs, figures, groups, overview, quality
from dplib.report import descriptions as words
from dplib.report.block_figures import short_names
from dplib.report.comparison import twin_of
from dplib.report.data_figure import LABELS, draw_quality
from dplib.report.differences import describe_privacy
from dplib.report.findings import by_kind, findings_of
from dplib.report.group_figures import MOST_ROWS
from dplib.report.protection import unit_of
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.report.studies import settings_of, studies_of
from dplib.report.study_figures import draw_study


def render(
    datasets: dict[str, DatasetResult],
    experiments: list[ExperimentResult],
    failed: Mapping[str, str] | None = None,
    other_releases: Sequence[str] = (),
) -> str:
    """The report on these data sets and experiments. `failed` says why others have no results."""
    environment = Environment(
        loader=PackageLoader("dplib.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "strength": strength, "with_code": _with_code}
    environment.filters["lookup"] = lambda key, table: table[key]
    environment.globals["quality"] = quality  # which the macros use too
    twins = {result.name: twin_of(result, experiments) for result in experiments}
    studies = studies_of(experiments)
    brief = {arm.name for study in studies for arm in study.minor_arms}
    plots = {r.name: figures.draw(r, twins[r.name], r.name in brief) for r in experiments}
    return environment.get_template("report.html").render(
        datasets=datasets,
        experiments=experiments,
        failed=failed or {},
        other_releases=other_releases,
        overview=overview,
        findings={
            r.name: findings_of(r, twins[r.name], datasets.get(r.dataset)) for r in experiments
        },
        by_kind=by_kind,
        studies=studies,
        unit_of=unit_of,
        draw_quality=draw_quality,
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
        quality_labels=LABELS,
    )


def _with_code(text: str) -> Markup:
    """Escape a sentence, and set what it has between backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
