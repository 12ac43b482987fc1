"""Plots of a clipping threshold: the histograms that started it, and the way that it went."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dplib.evaluation.adaptive_clipping import CLEAR_MODE
from dplib.report.plotting import BLUE, GREY, ORANGE, log_axes, new_panels
from dplib.report.results import course
from dplib.report.terms import Terms

Records = list[dict[str, Any]]  # one for each repeat

_NEAR_THE_FLOOR = 5  # times the floor; from further off it would only flatten the curves
_OTHER_REPEATS = "#9a9a9a"


def course_figure(records: Records, terms: Terms) -> Figure:
    """The threshold, each loss that was measured, and the share clipped."""
    labels = {
        "clip_norm": "threshold",
        "public_loss": "public\nvalidation loss",
        "noised_loss": f"{terms.unit}s' loss,\nwith noise",
        "clipped_share": f"{terms.gradient}s\nclipped",
    }
    keys = [key for key in labels if any(course(record, key) for record in records)]
    figure, panels = new_panels(len(keys), 1, height=0.7 + 1.15 * len(keys))
    for panel, key in zip(panels, keys, strict=True):
        for repeat, record in enumerate(records):
            _trace(panel, course(record, key), repeat)
        panel.set_ylabel(labels[key])
        if key == "clipped_share":
            panel.set_ylim(-0.04, 1.04)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    for record in records:
        if record["floor"] and min(record["clip_norm"]) < _NEAR_THE_FLOOR * record["floor"]:
            panels[0].axhline(record["floor"], color=ORANGE, linestyle="--", label="floor")
    low, high = panels[0].dataLim.intervaly
    panels[0].set_ylim(low / 1.5, high * 1.5)  # or a drift of a few percent would fill the panel
    log_axes(panels[0], "y")
    panels[-1].set_xlabel(terms.step)
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.align_ylabels()
    _legend(figure, panels[0], len(records))
    return figure


def histogram_figure(records: Records, terms: Terms) -> Figure:
    """The noised votes of each histogram, and the bin that won."""
    first = records[0]
    figure, panels = new_panels(1, len(first["histograms"]), height=2.4)
    places = np.log2(first["bins"])
    for panel, survey in zip(panels, first["histograms"], strict=True):
        votes = np.array([record["histograms"][survey] for record in records])
        panel.bar(places, votes[0], color=BLUE, label="first repeat")
        for other in votes[1:]:
            panel.plot(places, other, ".", color=_OTHER_REPEATS, label="other repeats")
        chosen = (places[votes.argmax(1)], votes.max(1))
        panel.plot(*chosen, "o", color="black", fillstyle="none", markersize=8, label="chosen")
        clear, label = CLEAR_MODE * first["vote_noise_std"], f"{CLEAR_MODE} deviations of noise"
        panel.axhline(clear, color=ORANGE, linestyle="--", label=label)
        panel.axhline(0, color=GREY, linewidth=0.6)
        step = 2 if len(panels) == 1 else 5
        panel.set_xticks(places[::step], [_power_of_two(each) for each in first["bins"][::step]])
        panel.set_xlabel("starting threshold" if survey == "threshold" else "starting loss")
        panel.margins(y=0.1)
    panels[0].set_ylabel(f"{terms.unit}s' votes, with noise")
    _legend(figure, panels[0], len(records))
    return figure


def _trace(panel: Axes, points: dict[int, float], repeat: int) -> None:
    colour, label = (_OTHER_REPEATS, "other repeats") if repeat else (BLUE, "first repeat")
    marker = "." if len(points) <= 12 else ""  # so that a loss that is seldom measured looks it
    steps, values, layer = [*points], [*points.values()], 2 if repeat else 3
    panel.plot(steps, values, color=colour, marker=marker, linewidth=1, label=label, zorder=layer)


def _legend(figure: Figure, panel: Axes, repeats: int) -> None:
    """Each label once, and no word of repeats where there are none."""
    handles, labels = panel.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    first = entries.pop("first repeat")
    if entries := ({"first repeat": first} if repeats > 1 else {}) | entries:
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=len(entries))


def _power_of_two(value: float) -> str:
    return f"{value:g}" if value >= 1 else f"1/{1 / value:g}"
