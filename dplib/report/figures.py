"""The report's plots, by experiment and by study."""

from itertools import cycle, product

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.privacy.accounting import attack_ceiling
from dplib.report.block_figures import block_figure, spectra_figure
from dplib.report.fan_figure import fan_figure
from dplib.report.plotting import (
    BLUE,
    COLOURS,
    GREEN,
    GREY,
    ORANGE,
    STYLE,
    data_uri,
    log_axes,
    new_panels,
)
from dplib.report.results import ExperimentResult

_DASHES = ("-", "--", ":")
_PARTS = {"total": ("#bbbbbb", "-"), "conditioning": (ORANGE, "--"), "other": (BLUE, ":")}


def draw(result: ExperimentResult, twin: ExperimentResult | None) -> dict[str, str]:
    """Every plot of one experiment, by name."""
    with rc_context(STYLE):
        plots = {"fans": fan_figure(result.examples)} if result.family == "series" else {}
        if result.curves and result.tails:
            plots |= {"tails": _tails(result), "curves": _curves(result)}
        if blocks := [each for each in result.blocks["blocks"] if each["norm_p50"]]:
            plots["blocks"] = block_figure(blocks)
        if result.blocks["spectra"]:
            plots["spectra"] = spectra_figure(result.blocks["spectra"])
        if result.membership:
            plots["roc"] = _roc(result, twin)
        return {name: data_uri(figure) for name, figure in plots.items()}


def draw_study(arms: list[ExperimentResult]) -> str:
    """The arms' training losses, in one plot."""
    with rc_context(STYLE):
        figure, [panel] = new_panels(1, 1, height=3.2)
        for arm, (dashes, colour) in zip(arms, cycle(product(_DASHES, COLOURS))):
            steps, losses = ([point[key] for point in arm.curves] for key in ("step", "loss"))
            panel.plot(steps, losses, dashes, color=colour, linewidth=1)
        panel.set(xlabel="step", ylabel="mean training loss")
        figure.legend(panel.lines, [arm.name for arm in arms], loc="outside right upper")
        return data_uri(figure)


def _tails(result: ExperimentResult) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    for part, tail in result.tails.items():
        colour, dashes = _PARTS.get(part, (GREEN, "-"))
        panel.plot(tail["norm"], tail["share"], dashes, color=colour, label=part)
    if mechanism := result.run["mechanism"]:
        panel.axvline(mechanism["clip_norm"], color=GREEN, linewidth=1, label="clip norm")
    panel.set(xlabel="a unit's gradient norm, before clipping", ylabel="share of gradients above")
    log_axes(panel, "xy")
    panel.legend()
    return figure


def _curves(result: ExperimentResult) -> Figure:
    clipped = result.run["mechanism"] is not None
    figure, panels = new_panels(1, 2 + clipped, height=2.4)

    def plot(panel: Axes, key: str, label: str, colour: str, dashes: str = "-") -> None:
        steps, values = zip(*((point["step"], point[key]) for point in result.curves), strict=True)
        panel.plot(steps, values, dashes, color=colour, label=label, linewidth=1)
        panel.set_xlabel("step")

    plot(panels[0], "loss", "loss", GREY)
    panels[0].set_ylabel("mean training loss")
    plot(panels[1], "total_norm_p99", "p99", ORANGE, "--")
    plot(panels[1], "total_norm_p50", "median", BLUE)
    panels[1].set_ylabel("gradient norm")
    log_axes(panels[1], "y")
    if clipped:
        plot(panels[2], "clip_rate", "rate", BLUE)
        plot(panels[2], "clip_severity", "severity", ORANGE, "--")
        panels[2].set(ylabel="clipping", ylim=(0, 1.02))
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels[1:]:
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1)
    return figure


def _roc(result: ExperimentResult, twin: ExperimentResult | None) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    rates = np.geomspace(1e-3, 1, 200)
    if result.run["mechanism"]:
        most = [attack_ceiling(rate, result.run["epsilon"], result.run["delta"]) for rate in rates]
        panel.plot(rates, most, color=GREEN, label="the most that epsilon allows")
    panel.plot(rates, rates, ":", color=GREY, label="guessing")
    for each, colour, dashes in ((twin, ORANGE, "--"), (result, BLUE, "-")):
        if each and each.membership:
            roc = each.membership["roc"]
            panel.plot(roc["false"], roc["true"], dashes, color=colour, label=each.name)
    log_axes(panel, "xy")
    panel.set(xlabel="held-out units wrongly accused", ylabel="training units found")
    panel.set(xlim=(1e-3, 1), ylim=(1e-3, 1.1))
    panel.legend(loc="lower right")
    return figure
