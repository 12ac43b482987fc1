"""The HTML report: one file that needs no network, and reads well in a narrow frame."""

from collections.abc import Iterator, Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context

from dplib.report.blocks import (
    Block,
    Box,
    Definitions,
    Heading,
    Plot,
    Text,
    sentences,
    titled,
    with_code,
)
from dplib.report.card import explain
from dplib.report.claims import Judgement
from dplib.report.descriptions import count, describe_optimizer, describe_training
from dplib.report.findings import findings_of
from dplib.report.plotting import STYLE, data_uri
from dplib.report.results import Arms, DatasetResult, Result, Service
from dplib.report.sections.attacks import adversarial_section, membership_section
from dplib.report.sections.claims import claims_section
from dplib.report.sections.dataset import dataset_section
from dplib.report.sections.gradients import blocks_section, gradients_section, threshold_section
from dplib.report.sections.groups import groups_section
from dplib.report.sections.overview import findings_section, overview_section
from dplib.report.sections.search import search_section
from dplib.report.sections.service import service_section
from dplib.report.sections.study import study_section
from dplib.report.studies import studies_of, twin_of


def render(
    datasets: dict[str, DatasetResult],
    experiments: Arms,
    failed: Mapping[str, str] | None = None,
    other_releases: Sequence[str] = (),
    services: Mapping[str, Service] | None = None,
    claims: Sequence[Judgement] = (),
) -> str:
    """The report on these data sets and experiments. `failed` says why others have no results."""
    twins = {result.name: twin_of(result, experiments) for result in experiments}
    findings = {r.name: findings_of(r, twins[r.name], datasets.get(r.dataset)) for r in experiments}
    studies = studies_of(experiments)
    minor = {arm.name for study in studies for arm in study.minor_arms}

    failed, services = failed or {}, services or {}
    header = [*overview_section(experiments, datasets, findings, failed, other_releases, services)]
    main = [*claims_section(claims)] if claims else []
    main += findings_section(experiments, findings) if experiments else []
    main += service_section([*services.values()]) if services else []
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


def experiment_section(result: Result, twin: Result | None, is_minor: bool) -> Iterator[Block]:
    """A minor arm of a study has its figures folded away, with only its essential plots."""
    yield Heading(f"Experiment: {result.name}", 2, f"experiment-{result.name}")
    yield Text(_how_it_was_trained(result))
    for warning in result.warnings:
        yield Text(titled("Warning:", with_code(f"{warning}.")), "notice")
    yield from _outcome(result)

    blocks: list[Block] = []
    if result.statement:
        blocks += [Heading("Privacy statement"), Definitions(explain(result.statement))]
    blocks += [*result.report.section(result), *search_section(result)]
    blocks += [*groups_section(result), *adversarial_section(result)]
    blocks += [*threshold_section(result), *gradients_section(result), *blocks_section(result)]
    blocks += membership_section(result, twin)
    if is_minor:
        shown = [each for each in blocks if not isinstance(each, Plot) or each.is_essential]
        blocks = [Box([*_without_empty_headings(shown)], "All its figures")]
    yield from blocks


def _without_empty_headings(blocks: list[Block]) -> Iterator[Block]:
    for block, after in zip(blocks, [*blocks[1:], None], strict=True):
        if not (isinstance(block, Heading) and isinstance(after, Heading | None)):
            yield block


def _how_it_was_trained(result: Result) -> str:
    run, local = result.run, None
    if clients := run.federated:
        work = count(clients.local_epochs or 1, "local epoch")
        work = count(clients.local_steps, "local step") if clients.local_steps else work
        local = f"Each client takes {work} of SGD at {clients.local_learning_rate:g}."
    optimiser = "server's optimiser" if clients else "optimiser"
    why = ", because its GPU worker found no GPU" if run.lacked_gpu else ""
    return sentences(
        f"Trained on {result.dataset} with {describe_training(run)}.",
        f"The {optimiser} is {describe_optimizer(run.training)}.",
        local,
        run.device and f"The training ran on {run.device_name}{why}.",
        result.scores.has_newer_data
        and "The data has changed since. The scores below are of the present held-out units, and "
        "the baselines that are fitted have the present training units.",
        run.repeats > 1
        and f"It was trained {run.repeats} times. The scores, the groups, the blocks and the "
        f"attacks below are the first training's, and the other {run.terms.gradient} figures pool "
        "all.",
    )


def _outcome(result: Result) -> Iterator[Text]:
    gates = result.gates
    if result.is_private and gates.failed:
        why = f"so it has no privacy statement: {'; '.join(gates.failed)}. Its budget stays spent."
        yield Text(titled("Withheld,", why), "notice")
    elif result.is_private and result.to_confirm:
        until = f"until these settings are confirmed as public: {', '.join(result.to_confirm)}."
        yield Text(titled("Withheld", f"{until} The model is paid for, and waits."), "notice")
    elif gates.required and not gates.failed:
        yield Text(f"Gates passed: {', '.join(gates.required)}.")
    if result.not_promoted:
        why = f"since {result.not_promoted}. Its budget stays spent."
        yield Text(titled("Withheld,", with_code(why)), "notice")
