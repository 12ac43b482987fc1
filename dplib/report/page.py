"""The HTML report: one file that needs no network, and reads well in a narrow frame."""

from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context

from dplib.report.blocks import Plot
from dplib.report.differences import twin_of
from dplib.report.findings import findings_of
from dplib.report.plotting import STYLE, data_uri
from dplib.report.results import Arms, DatasetResult
from dplib.report.sections.dataset import dataset_section
from dplib.report.sections.experiment import experiment_section
from dplib.report.sections.overview import findings_section, overview_section
from dplib.report.sections.study import study_section
from dplib.report.studies import studies_of


def render(
    datasets: dict[str, DatasetResult],
    experiments: Arms,
    failed: Mapping[str, str] | None = None,
    other_releases: Sequence[str] = (),
) -> str:
    """The report on these data sets and experiments. `failed` says why others have no results."""
    twins = {result.name: twin_of(result, experiments) for result in experiments}
    findings = {r.name: findings_of(r, twins[r.name], datasets.get(r.dataset)) for r in experiments}
    studies = studies_of(experiments)
    minor = {arm.name for study in studies for arm in study.minor_arms}

    header = [*overview_section(experiments, datasets, findings, failed or {}, other_releases)]
    main = [*findings_section(experiments, findings)] if experiments else []
    for study in studies:
        main += study_section(study)
    for result in experiments:
        main += experiment_section(result, twins[result.name], result.name in minor)
    for dataset in datasets.values():
        main += dataset_section(dataset)

    environment = Environment(
        loader=PackageLoader("dplib.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["drawn"] = draw
    with rc_context(STYLE):
        return environment.get_template("report.html").render(header=header, main=main)


def draw(plot: Plot) -> str:
    """A plot as the source of an image."""
    return data_uri(plot.draw())
