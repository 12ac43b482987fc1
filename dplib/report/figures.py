"""The report's plots, each as a data URI, so that the page is one file."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.privacy.accounting import attack_ceiling
from dplib.report.results import ExperimentResult

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _GREEN, _GREY = "#0072b2", "#d55e00", "#009e73", "#555555"
_PARTS = {"total": ("#bbbbbb", "-"), "conditioning": (_ORANGE, "--"), "other": (_BLUE, ":")}
_BANDS = [("q05", "q95", 0.15, "90% interval"), ("q25", "q75", 0.35, "50% interval")]
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a column's name is text, even with a dollar in it
    "axes.formatter.use_mathtext": False,
}


def draw(result: ExperimentResult, twin: ExperimentResult | None) -> dict[str, str]:
    """Every plot of one experiment, by name."""
    with rc_context(_STYLE):
        plots = {"fans": _fans(result.fans)}
        if result.curves and result.tails:
            plots |= {"tails": _tails(result), "curves": _curves(result)}
        if result.membership:
            plots["roc"] = _roc(result, twin)
        return {name: _data_uri(figure) for name, figure in plots.items()}


def _fans(fans: dict[str, Any]) -> Figure:
    figure, panels = _panels(len(fans["fans"]), 1, height=1.45 * len(fans["fans"]) + 0.7)
    for panel, fan in zip(panels, fans["fans"], strict=True):
        curve = {key: np.array(fan[key], dtype=float) for key in fan if key != "label"}
        past = np.arange(1 - len(curve["history"]), 1) * fans["step_hours"]
        future = np.arange(1, len(curve["truth"]) + 1) * fans["step_hours"]
        for low, high, shade, label in _BANDS:
            edges = (curve[low], curve[high])
            panel.fill_between(future, *edges, color=_BLUE, alpha=shade, linewidth=0, label=label)
        readings = np.append(curve["history"], curve["truth"])
        panel.plot(
            np.append(past, future), readings, color="black", linewidth=0.9, label="readings"
        )
        panel.plot(future, curve["mean"], color=_BLUE, label="forecast mean")
        panel.set_ylabel(fan["label"])
    panels[-1].set_xlabel("hours from the start of the forecast")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _tails(result: ExperimentResult) -> Figure:
    figure, [panel] = _panels(1, 1, height=2.9)
    for part, tail in result.tails.items():
        colour, dashes = _PARTS.get(part, (_GREEN, "-"))
        panel.plot(tail["norm"], tail["share"], dashes, color=colour, label=part)
    if mechanism := result.run["mechanism"]:
        panel.axvline(mechanism["clip_norm"], color=_GREEN, linewidth=1, label="clip norm")
    panel.set(xlabel="a unit's gradient norm, before clipping", ylabel="share of gradients above")
    _log_axes(panel, "xy")
    panel.legend()
    return figure


def _curves(result: ExperimentResult) -> Figure:
    clipped = result.run["mechanism"] is not None
    figure, panels = _panels(1, 2 + clipped, height=2.4)

    def plot(panel: Axes, key: str, label: str, colour: str, dashes: str = "-") -> None:
        steps, values = zip(*((point["step"], point[key]) for point in result.curves), strict=True)
        panel.plot(steps, values, dashes, color=colour, label=label, linewidth=1)
        panel.set_xlabel("step")

    plot(panels[0], "loss", "loss", _GREY)
    panels[0].set_ylabel("mean training loss")
    plot(panels[1], "total_norm_p99", "p99", _ORANGE, "--")
    plot(panels[1], "total_norm_p50", "median", _BLUE)
    panels[1].set_ylabel("gradient norm")
    _log_axes(panels[1], "y")
    if clipped:
        plot(panels[2], "clip_rate", "rate", _BLUE)
        plot(panels[2], "clip_severity", "severity", _ORANGE, "--")
        panels[2].set(ylabel="clipping", ylim=(0, 1.02))
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels[1:]:
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1)
    return figure


def _roc(result: ExperimentResult, twin: ExperimentResult | None) -> Figure:
    figure, [panel] = _panels(1, 1, height=2.9)
    rates = np.geomspace(1e-3, 1, 200)
    if result.run["mechanism"]:
        most = [attack_ceiling(rate, result.run["epsilon"], result.run["delta"]) for rate in rates]
        panel.plot(rates, most, color=_GREEN, label="the most that epsilon allows")
    panel.plot(rates, rates, ":", color=_GREY, label="guessing")
    for each, colour, dashes in ((twin, _ORANGE, "--"), (result, _BLUE, "-")):
        if each and each.membership:
            roc = each.membership["roc"]
            panel.plot(roc["false"], roc["true"], dashes, color=colour, label=each.name)
    _log_axes(panel, "xy")
    panel.set(xlabel="held-out units wrongly accused", ylabel="training units found")
    panel.set(xlim=(1e-3, 1), ylim=(1e-3, 1.1))
    panel.legend(loc="lower right")
    return figure


def _panels(rows: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((6.8, height), layout="constrained")
    return figure, [*figure.subplots(rows, columns, sharex=True, squeeze=False).flat]


def _log_axes(panel: Axes, which: str) -> None:
    for letter in which:
        panel.set(**{f"{letter}scale": "log"})
        axis = getattr(panel, f"{letter}axis")
        axis.set_major_formatter("{x:g}")  # the default is written in maths, which is off
        low, high = axis.get_view_interval()
        axis.set_minor_formatter("{x:g}" if high < 10 * low else "")


def _data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
