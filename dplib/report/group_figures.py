"""Plots with a row for each class and group, and in it a dot and a bar for each series."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from dplib.report.costs import Split
from dplib.report.groups import (
    Place,
    axis_label,
    figure_of,
    group_score,
    groups_in,
    metric_of,
    places_of,
    sign_of,
)
from dplib.report.plotting import GREY, LOOKS, legend_above, new_panels, shortened, with_bars
from dplib.report.quality import Score, over_repeats
from dplib.report.results import Arms, ExperimentResult

Series = Mapping[str, Mapping[Place, Score | None]]

MOST_ROWS = 40


def groups_figure(result: ExperimentResult) -> Figure:
    """The first training, as it is and under attack."""
    groups = groups_in(result.fairness[0])
    series = {
        label: {place: over_repeats([figure_of(each, key)]) for place, each in groups.items()}
        for key, label in ((metric_of(result), "clean"), ("adversarial_accuracy", "under attack"))
    }
    return _of_the_metric([result], {k: v for k, v in series.items() if any(v.values())})


def arms_figure(arms: Arms) -> Figure:
    """Each arm over its repeats."""
    places = places_of(arms)
    series = {arm.name: {place: group_score(arm, place) for place in places} for arm in arms}
    return _of_the_metric(arms, series)


def split_figure(split: Split) -> Figure:
    """What was lost to clipping, and to each private arm's noise."""
    figure = _dots([split.plain], split.losses(), worst_is_low=False)
    [panel] = figure.axes
    panel.axvline(0, color=GREY, linewidth=0.8)
    if metric_of(split.plain) == "accuracy":
        panel.set_xlabel("accuracy lost, in points")
        panel.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}"))
    else:
        panel.set_xlabel(f"rise of the {axis_label(split.plain)}")
    return figure


def _of_the_metric(arms: Arms, series: Series) -> Figure:
    higher = sign_of(metric_of(arms[0])) > 0
    figure = _dots(arms, series, worst_is_low=higher)
    [panel] = figure.axes
    panel.set_xlabel(f"{axis_label(arms[0])}; {'higher' if higher else 'lower'} is better")
    if higher:
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _dots(arms: Arms, series: Series, worst_is_low: bool) -> Figure:
    small = places_of(arms)

    def rank(place: Place) -> float:
        scores = filter(None, (each.get(place) for each in series.values()))
        return min((s.value if worst_is_low else -s.value for s in scores), default=np.inf)

    worst = sorted(small, key=rank)[:MOST_ROWS]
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
