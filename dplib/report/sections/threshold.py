"""The clipping threshold: the histograms that started it, and how it moved."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dplib.evaluation.adaptive_clipping import CLEAR_MODE
from dplib.report.blocks import Block, Heading, Plot, Text
from dplib.report.plotting import BLUE, GREY, ORANGE, log_axes, new_panels
from dplib.report.results import Result
from dplib.results.diagnostics import ThresholdHistory
from dplib.results.run import RunFacts, Terms

_NEAR_THE_FLOOR = 5  # times the floor; from further off it would only flatten the curves
_OTHER_REPEATS = "#9a9a9a"


def threshold_section(result: Result) -> Iterator[Block]:
    """Where the threshold began and ended, and how it moved in each repeat."""
    if not (records := result.diagnostics.thresholds):
        return
    first, terms = records[0], result.run.terms
    yield Heading("Clipping threshold")
    chosen = ", which the histogram chose," if "threshold" in first.histograms else ""
    which = ", in the first repeat" if records[1:] else ""
    start, *_, end = first.clip_norm
    yield Text(f"It began at {start:.3g}{chosen} and ended at {end:.3g}{which}.")
    yield Plot(
        partial(history_figure, records, terms),
        f"The threshold, the loss and the share clipped, {terms.step} by {terms.step}",
        f"The threshold, on a log scale, {_expected(first.rule, result.run)}.",
        is_essential=True,
    )
    if first.histograms:
        yield Plot(
            partial(histogram_figure, records, terms),
            f"The noised histogram of the {terms.unit}s' votes",
            f"Each {terms.unit} votes for one bin and the tallest wins, which may be chance unless "
            "it stands above the dashed line.",
            is_essential=True,
        )


def _expected(rule: str, run: RunFacts) -> str:
    if loss := {"dp_lac": "public", "dp_clac": "noised"}.get(rule):
        return (
            f"should fall as the {loss} loss does; if it falls while that loss is level, it is "
            "following noise"
        )
    if rule == "quantile":
        share = 100 - 100 * run.training.threshold.quantile
        return f"should settle where {share:.3g}% of {run.terms.gradient}s are clipped"
    return (
        f"does not react to the {run.terms.gradient}s; if almost none is clipped, a lower one "
        "would add less noise"
    )


def history_figure(records: list[ThresholdHistory], terms: Terms) -> Figure:
    """The threshold, each loss that was measured, and the share clipped."""
    labels = {
        "clip_norm": "threshold",
        "public_loss": "public\nvalidation loss",
        "noised_loss": f"{terms.unit}s' loss,\nwith noise",
        "clipped_share": f"{terms.gradient}s\nclipped",
    }
    keys = [key for key in labels if any(record.curves()[key] for record in records)]
    figure, panels = new_panels(len(keys), 1, height=0.7 + 1.15 * len(keys))
    for panel, key in zip(panels, keys, strict=True):
        for repeat, record in enumerate(records):
            _trace(panel, record.curves()[key], repeat)
        panel.set_ylabel(labels[key])
        if key == "clipped_share":
            panel.set_ylim(-0.04, 1.04)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    for record in records:
        if record.floor and min(record.clip_norm) < _NEAR_THE_FLOOR * record.floor:
            panels[0].axhline(record.floor, color=ORANGE, linestyle="--", label="floor")
    low, high = panels[0].dataLim.intervaly
    panels[0].set_ylim(low / 1.5, high * 1.5)  # or a drift of a few percent would fill the panel
    log_axes(panels[0], "y")
    panels[-1].set_xlabel(terms.step)
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.align_ylabels()
    _legend(figure, panels[0], len(records))
    return figure


def histogram_figure(records: list[ThresholdHistory], terms: Terms) -> Figure:
    """The noised votes of each histogram, and the bin that won."""
    first = records[0]
    figure, panels = new_panels(1, len(first.histograms), height=2.4)
    places = np.log2(first.bins)
    for panel, subject in zip(panels, first.histograms, strict=True):
        votes = np.array([record.histograms[subject] for record in records])
        panel.bar(places, votes[0], color=BLUE, label="first repeat")
        for other in votes[1:]:
            panel.plot(places, other, ".", color=_OTHER_REPEATS, label="other repeats")
        chosen = (places[votes.argmax(1)], votes.max(1))
        panel.plot(*chosen, "o", color="black", fillstyle="none", markersize=8, label="chosen")
        clear, label = CLEAR_MODE * first.vote_noise_std, f"{CLEAR_MODE} deviations of noise"
        panel.axhline(clear, color=ORANGE, linestyle="--", label=label)
        panel.axhline(0, color=GREY, linewidth=0.6)
        step = 2 if len(panels) == 1 else 5
        panel.set_xticks(places[::step], [_power_of_two(each) for each in first.bins[::step]])
        panel.set_xlabel("starting threshold" if subject == "threshold" else "starting loss")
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
