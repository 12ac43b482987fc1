"""The look that the report's plots share."""

import base64
import io
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, ORANGE, GREEN, GREY = *COLOURS[:3], "#555555"
MARKERS = [*zip(COLOURS, "osD^vPX", strict=True)]
# The marker tells lines apart in print. Past seven, they are hollow and dashed.
LOOKS: list[Any] = [
    {"color": colour, "marker": marker, "markersize": 4, "elinewidth": 0.8} | second
    for second in ({}, {"linestyle": "--", "markerfacecolor": "white"})
    for colour, marker in MARKERS
]
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a column's name is text, even with a dollar in it
    "axes.formatter.use_mathtext": False,
}


def new_panels(
    rows: int, columns: int, height: float, share_x: bool = True
) -> tuple[Figure, list[Axes]]:
    """A figure as wide as the page."""
    figure = Figure((6.8, height), layout="constrained")
    return figure, [*figure.subplots(rows, columns, sharex=share_x, squeeze=False).flat]


def with_bars(scores: Sequence[tuple[float, float, float]]) -> tuple[np.ndarray, np.ndarray]:
    """Scores as the values and the lengths that `errorbar` takes."""
    value, low, high = np.array(scores).T
    return value, np.array([value - low, high - value])


def legend_above(figure: Figure, panels: Sequence[Axes]) -> None:
    """Each label of the panels once, unless there is nothing to tell apart."""
    # Not through `get_legend_handles_labels`, which hides a name that begins with an underscore.
    drawn: list[Any] = [each for panel in panels for each in panel.containers]
    if len(entries := {str(each.get_label()): each for each in drawn}) > 1:
        labels = [*map(shortened, entries)]
        columns = max(1, min(5, 100 // (8 + max(map(len, labels)))))
        figure.legend(entries.values(), labels, loc="outside upper center", ncols=columns)


def shortened(name: str) -> str:
    """A name that leaves room for the plot."""
    return name if len(name) <= 40 else f"{name[:24]}…{name[-15:]}"


def log_axes(panel: Axes, which: str) -> None:
    """Put `x`, `y` or `xy` on a log scale."""
    for letter in which:
        panel.set(**{f"{letter}scale": "log"})
        axis = getattr(panel, f"{letter}axis")
        axis.set_major_formatter("{x:g}")  # the default is written in maths, which is off
        low, high = axis.get_view_interval()
        if high < 4 * low:
            axis.set_minor_formatter("{x:g}")
        else:
            axis.set_minor_locator(NullLocator())  # laying out ticks is most of a report's time
        if high < 100 * low:  # or there may be a single power of ten to read the scale from
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def date_axis(panel: Axes, times: Sequence[datetime]) -> None:
    """Label `x` with dates. Times that are nearly the same still get an axis of a few days."""
    first, last = (pick(times).replace(tzinfo=None) for pick in (min, max))
    if last - first < timedelta(minutes=1):
        limits: Any = (first - timedelta(days=2), last + timedelta(days=2))
        panel.set_xlim(*limits)
    locator = AutoDateLocator(minticks=3, maxticks=9)
    panel.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))


def data_uri(figure: Figure) -> str:
    """The figure inside a link, so that the page is one file."""
    if layout := figure.get_layout_engine():  # left to `savefig`, it would draw everything twice
        layout.execute(figure)
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
