"""One experiment by class and by group, and the plot with a row for each group."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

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
from dplib.report.plotting import LOOKS, legend_above, new_panels, shortened, with_bars
from dplib.report.results import Arms, Result
from dplib.report.scores import (
    TAIL,
    Place,
    Score,
    as_score,
    figure_of,
    gap_is_clear,
    groups_in,
    places_of,
    title_of,
)
from dplib.results.evaluation import Grouping, Subset
from dplib.results.metrics import Metric, attack_metrics, format_number

Series = Mapping[str, Mapping[Place, Score | None]]

_MOST_ROWS = 40
_SHARE = Metric("share", "Share", is_share=True)
HARDEST = (
    "The hardest tenth of each class is that of which a logistic regression without privacy is "
    "least sure."
)


def groups_section(result: Result) -> Iterator[Block]:
    """The first training's figures for each grouping, and for the long tail."""
    if not result.fairness:
        return
    first, known = result.fairness[0], result.report.METRICS
    groups = [*groups_in(first).values()]
    keys = dict.fromkeys(key for group in groups for key in group.figures)
    metrics = [known[key] for key in keys if key in known]
    causes = {}  # of a group's disadvantage, by their names in `Gradients`
    if any(group.trained_gradients for group in groups):
        causes["median_norm"] = f"{result.run.terms.gradient.capitalize()} norm"
        causes |= {} if result.is_plain else {"clip_factor": "Clip factor"}

    yield Heading("Groups")
    attacked = result.robustness[0].records if any(m.is_adversarial for m in metrics) else 0
    caption = sentences(
        "Bars are 95% intervals; two groups differ clearly only where theirs do not overlap.",
        len(groups) > _MOST_ROWS and f"Only the {_MOST_ROWS} worst are drawn.",
        0 < attacked < (result.scores.records or 0)
        and f"Only {attacked:,} records were attacked, so a group's figure under attack is rough, "
        "and may by chance be above its clean one.",
    )
    title = f"Each group's {result.axis_label(result.group_metric)}"
    yield Plot(partial(groups_figure, result), title, caption)
    for name, grouping in first.groupings.items():
        yield _grouping_table(name, grouping, metrics, causes)
        yield Text(_describe_gaps(grouping, result.group_metric))
    reading = sentences(
        "Share is of the training units. A group that is too small has no say in the worst group "
        "or a gap, and one of only a few units has no figures.",
        result.report.GROUP_NOTE,
        causes
        and f"The {result.run.terms.gradient} norm is the median before clipping, at the end of "
        "training and under it at the start.",
        "clip_factor" in causes and "The clip factor is how much of that norm clipping keeps.",
        any(each.demographic_parity is not None for each in first.groupings.values())
        and "Where groups differ in their true labels, even a perfect model has a gap in "
        "demographic parity.",
        any(group.feature_to_noise_ratio for group in groups)
        and "Feature to noise is the feature's norm over sigma_n; in effect it counts times the "
        "share and the clip factor.",
    )
    yield Text(reading, "reading")
    if first.long_tail:
        rows: list[list[Cell | str]] = [
            [name_cell(TAIL[name], part.too_small), f"{part.records:,}", *_figures(part, metrics)]
            for name, part in first.long_tail.items()
        ]
        yield Table(["Long tail", "Held-out records", *(each.label for each in metrics)], rows)
        yield Text(HARDEST, "reading")


def name_cell(name: object, too_small: bool, is_worst: bool = False) -> Cell:
    """The heading of a group's row."""
    worst = Note("worst", "clear") if is_worst else None
    return Cell(str(name), [Note("too small to judge", "warning") if too_small else worst])


def _figures(subset: Subset, metrics: Sequence[Metric]) -> list[Cell]:
    return [estimate_cell(figure_of(subset, metric), metric) for metric in metrics]


def _grouping_table(
    name: str, grouping: Grouping, metrics: Sequence[Metric], causes: Mapping[str, str]
) -> Table:
    is_rated, rows = any(group.feature_to_noise_ratio for group in grouping.groups), []
    for group in grouping.groups:
        is_worst = group.name == grouping.worst and bool(grouping.gap)
        row: list[Cell | str] = [name_cell(group.name, group.too_small, is_worst)]
        row += [f"{group.units:,}", _SHARE.format(group.share), *_figures(group, metrics)]
        for key in causes:
            initial = getattr(group.initial_gradients, key, None)
            start = None if initial is None else f"from {format_number(initial)}"
            row.append(Cell(format_number(getattr(group.trained_gradients, key, None)), [start]))
        if is_rated:
            effective = group.effective_ratio
            note = None if effective is None else f"in effect {format_number(effective)}"
            row.append(Cell(format_number(group.feature_to_noise_ratio), [note]))
        rows.append(row)
    headings = [f"By {title_of(name)}", "Held-out units", "Share", *(m.label for m in metrics)]
    return Table([*headings, *causes.values(), *["Feature to noise"] * is_rated], rows)


def _describe_gaps(grouping: Grouping, metric: Metric) -> str:
    if grouping.gap is None:
        return "Too few are large enough to compare."
    said = "There is no gap between them."
    if grouping.gap:
        doubt = "" if gap_is_clear(grouping, metric) else ", but their intervals overlap"
        gap = metric.format_gap(grouping.gap)
        said = f"The worst is {grouping.worst}, {gap} from the best{doubt}."
    if grouping.is_one_label:
        return (
            f"{said} Nearly every record gets the same label, so these figures do not show that "
            "the model is fair, and no gap in parity is given."
        )
    if grouping.demographic_parity is None or grouping.equalized_odds is None:
        return said
    return (
        f"{said} The gap in demographic parity, how often a class is predicted, is "
        f"{_SHARE.format_gap(grouping.demographic_parity)}; that in equalised odds, the same among "
        f"records of one true class, is {_SHARE.format_gap(grouping.equalized_odds)}."
    )


def groups_figure(result: Result) -> Figure:
    """The first training, as it is and under attack."""
    groups, metric = groups_in(result.fairness[0]), result.group_metric
    series = {
        label: {place: as_score(figure_of(group, each)) for place, group in groups.items()}
        for each, label in ((metric, "clean"), (attack_metrics(metric)[1], "under attack"))
    }
    return metric_by_group([result], {k: v for k, v in series.items() if any(v.values())})


def metric_by_group(arms: Arms, series: Series) -> Figure:
    """`dots_by_group` for the metric by which the groups are compared."""
    metric = arms[0].group_metric
    figure = dots_by_group(arms, series, worst_is_low=metric.sign > 0)
    [panel] = figure.axes
    better = "higher" if metric.higher_is_better else "lower"
    panel.set_xlabel(f"{arms[0].axis_label(metric)}; {better} is better")
    if metric.is_share:
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def dots_by_group(arms: Arms, series: Series, worst_is_low: bool) -> Figure:
    """A row for each group, and in it a dot and a bar for each series."""
    small = places_of(arms)

    def rank(place: Place) -> float:
        scores = filter(None, (each.get(place) for each in series.values()))
        return min((s.value if worst_is_low else -s.value for s in scores), default=np.inf)

    worst = sorted(small, key=rank)[:_MOST_ROWS]
    places = [place for place in small if place in worst]
    figure, [panel] = new_panels(1, 1, height=1.0 + (0.13 + 0.06 * len(series)) * len(places))
    for number, ((label, scores), look) in enumerate(zip(series.items(), LOOKS, strict=False)):
        shift = 0.8 * ((number + 0.5) / len(series) - 0.5)
        if rows := {row + shift: s for row, place in enumerate(places) if (s := scores.get(place))}:
            values, bars = with_bars([*rows.values()])
            panel.errorbar(values, [*rows], xerr=bars, label=label, **look | {"linestyle": ""})
    for row in range(0, len(places), 2):
        panel.axhspan(row - 0.5, row + 0.5, color="#f4f4f4", linewidth=0, zorder=0)
    names = [shortened(str(each)) + " (too small)" * small[each] for each in places]
    panel.set_yticks(range(len(places)), names)
    panel.set(ylabel="class or group", ylim=(len(places) - 0.5, -0.5))
    legend_above(figure, [panel])
    return figure
