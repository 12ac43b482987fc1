"""Synthetic households beside real ones. Only the synthetic are ever drawn one by one."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dplib.report.plotting import BLUE, GREEN, GREY, ORANGE, log_axes, new_panels
from dplib.workloads.synthesis.results import Curves

_LINES: dict[str, Any] = {
    "train": {"label": "real, training", "color": "black"},
    "test": {"label": "real, held out", "color": GREY, "linestyle": ":"},
    "gaussian": {"label": "private Gaussian", "color": GREEN, "linestyle": "-.", "linewidth": 0.9},
    "untuned": {"label": "before tuning", "color": ORANGE, "linestyle": "--", "linewidth": 0.9},
    "model": {"label": "this model", "color": BLUE},
}
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_PROFILES = {"mean": "mean", "p5": "5th percentile", "p50": "median", "p95": "95th percentile"}


def _lines(curves: dict[str, Curves]) -> dict[str, Any]:
    """A split with very few real homes has no curves."""
    return {name: look for name, look in _LINES.items() if name in curves}


def profiles_figure(curves: dict[str, Curves], channel: str) -> Figure:
    """The mean and three percentiles of the readings at each time of day."""
    figure, panels = new_panels(2, 2, height=4.4)
    for panel, (key, title) in zip(panels, _PROFILES.items(), strict=True):
        for name, look in _lines(curves).items():
            values = getattr(curves[name], key)
            panel.plot((np.arange(len(values)) + 0.5) * 24 / len(values), values, **look)
        panel.set(xticks=range(0, 25, 6), xlim=(0, 24), ylim=(0, None))
        panel.set_title(title, fontsize=9)
    figure.supxlabel("hour of the day", fontsize=9)
    figure.supylabel(channel, fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def spreads_figure(curves: dict[str, Curves], channel: str) -> Figure:
    """The distributions of weekly totals and of daily peaks, and the autocorrelation."""
    figure, (totals, peaks, lags) = new_panels(1, 3, height=2.6, share_x=False)
    for name, look in _lines(curves).items():
        own = curves[name]
        totals.plot(own.percentiles, own.totals, **look)
        peaks.plot(own.percentiles, own.peaks, **look)
        lags.plot(own.lags, np.array(own.autocorrelation, dtype=float), **look)
    totals.set(xlabel="percentile of weeks", ylabel=f"weekly total, {channel}")
    peaks.set(xlabel="percentile of days", ylabel=f"daily peak, {channel}")
    lags.set(xlabel="lag in hours", ylabel="autocorrelation", xticks=range(0, 49, 12))
    for panel, key in ((totals, "totals"), (peaks, "peaks")):
        if min(min(getattr(each, key)) for each in curves.values()) > 0:
            log_axes(panel, "y")
    figure.legend(*lags.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def homes_figure(homes: list[list[float]], channel: str) -> Figure:
    """Two weeks of each of a few synthetic homes."""
    figure, panels = new_panels(len(homes), 1, height=1.1 * len(homes) + 0.5)
    for panel, home in zip(panels, homes, strict=True):
        panel.plot(np.arange(len(home)) * 14 / len(home), home, color=BLUE, linewidth=0.8)
        panel.set(xlim=(0, 14), ylim=(0, None))
    panels[-1].set_xticks(range(14), _WEEKDAYS * 2, ha="left")
    panels[-1].set_xlabel("day, over two weeks")
    figure.supylabel(channel, fontsize=9)
    return figure
