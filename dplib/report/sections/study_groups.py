"""A study's groups: arm by arm, what they lost to clipping and to noise, and what remedies gave."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from dplib.report import costs
from dplib.report.blocks import (
    Block,
    Cell,
    Heading,
    Note,
    Plot,
    Table,
    Text,
    estimate_cell,
    sentences,
)
from dplib.report.groups import group_score, places_of
from dplib.report.plotting import GREY
from dplib.report.results import Arms
from dplib.report.scores import Score, is_clear
from dplib.report.sections.groups import HARDEST, dots_by_group, metric_by_group, name_cell
from dplib.report.studies import Study
from dplib.results.metrics import Metric


def study_groups_section(study: Study) -> Iterator[Block]:
    """Whichever of these comparisons the arms allow."""
    if not (arms := study.with_groups):
        return
    metric = arms[0].group_metric
    if len(arms) > 1 and not study.is_large:
        places = places_of(arms)
        series = {arm.name: {place: group_score(arm, place) for place in places} for arm in arms}
        yield Heading("Groups, arm by arm", 4)
        yield Plot(
            partial(metric_by_group, arms, series),
            "Each group in each arm",
            "Bars are spreads; a group does worse in one arm than in another only where they do "
            "not overlap.",
        )
        rows = [
            [name_cell(place, small), *(estimate_cell(s[place], metric) for s in series.values())]
            for place, small in places.items()
        ]
        yield Table(["Group", *series], rows)
    for breakdown in costs.breakdowns(arms):
        yield from _breakdown(breakdown, metric, "dataset" in study.differing)
    yield from _remedies(costs.remedies(arms), metric)
    yield from _long_tail(arms, metric)


def _breakdown(found: costs.Breakdown, metric: Metric, name_the_data: bool) -> Iterator[Block]:
    plain, losses = found.plain, found.losses()
    label = f"rise of the {plain.axis_label(metric)}"
    label = f"{metric.noun} lost, in points" if metric.is_share else label

    def draw() -> Figure:
        figure = dots_by_group([plain], losses, worst_is_low=False)
        [panel] = figure.axes
        panel.axvline(0, color=GREY, linewidth=0.8)
        panel.set_xlabel(label)
        if metric.is_share:
            panel.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}"))
        return figure

    yield Heading("Lost to clipping and to noise" + f", on {plain.dataset}" * name_the_data, 4)
    caption = "The further right, the more a group lost; a bar that reaches zero is no clear loss."
    yield Plot(draw, "What each group lost to clipping and to noise", caption)
    rows = [
        [name_cell(place, too_small), estimate_cell(group_score(plain, place), metric)]
        + [_change(lost[place], metric, "lost", "gained", too_small) for lost in losses.values()]
        for place, too_small in places_of([plain]).items()
    ]
    yield Table(["Group", "Without privacy", *(f"Lost {step}" for step in losses)], rows)
    yield Text(
        f"Figures are the {label}: to clipping, from {plain.name} to {found.clipped.name}, which "
        "clips and adds no noise; to noise, from there to "
        f"{' or '.join(arm.name for arm in found.private)}.",
        "reading",
    )


def _remedies(remedies: list[costs.Remedy], metric: Metric) -> Iterator[Block]:
    if not remedies:
        return
    places, rows = dict.fromkeys(str(each.place) for each in remedies if each.place), []
    for each in remedies:
        label, style = (each.label, None) if each.base else ("no remedy", "model")
        row = [Cell(each.arm.name, [label], style=style), estimate_cell(each.worst, metric)]
        row.append(_change(each.worst_gain, metric, "better", "worse"))
        if places:
            row.append(_change(each.extra_gap, metric, "wider", "narrower"))
            row.append(_change(each.gap_closed, metric, "better", "worse"))
        rows.append(row)
    yield Heading("Remedies", 4)
    gaps = ["Extra gap", "Gap closed"] if places else []
    yield Table(["Experiment", "Worst group", "Gain", *gaps], rows)
    reading = sentences(
        f"Each remedy is set against the shaded arm above it{', in points' * metric.is_share}.",
        places
        and f"The gap is overall {metric.noun} less that of the group that does worst without "
        f"privacy ({'; '.join(places)}), and the extra gap is how much wider it is than without "
        "privacy. A gap also closes when the others get worse, so read it beside the gain.",
    )
    yield Text(reading, "reading")


def _long_tail(arms: Arms, metric: Metric) -> Iterator[Block]:
    rows = [
        [
            Cell(arm.name, [f"against {plain.name}"]),
            *(_change(lost, metric, "lost", "gained") for lost in (tail, rest)),
            _change(more, metric, "tail lost more", "rest lost more"),
        ]
        for arm, plain, (tail, rest, more) in costs.tail_losses(arms)
    ]
    if rows:
        yield Heading("The long tail", 4)
        yield Table(
            ["Experiment", "Lost in the hardest tenth", "Lost in the rest", "Difference"], rows
        )
        yield Text(f"Points of {metric.noun}. {HARDEST}", "reading")


def _change(
    change: Score | None, metric: Metric, above: str, below: str, too_small: bool = False
) -> Cell:
    """A difference over its spread, and over the word for its sign if that is clear."""
    if change is None:
        return Cell("n/a" if too_small else "")
    if not any(change):
        return Cell("0", ["no change"])
    value, low, high = map(metric.format_change, change)
    verdict = Note("not clear")
    if is_clear(change, metric):
        verdict = Note(above if change.low > 0 else below, "clear")
    return Cell(value, [f"{low} to {high}", None if too_small else verdict])
