"""The report's plots of one experiment."""

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from dplib.privacy.accounting import attack_ceiling
from dplib.report.attack_figure import attack_figure
from dplib.report.block_figures import block_figure, spectra_figure
from dplib.report.group_figures import groups_figure
from dplib.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    STYLE,
    data_uri,
    log_axes,
    new_panels,
)
from dplib.report.results import ExperimentResult
from dplib.report.threshold_figures import course_figure, histogram_figure
from dplib.workloads.diffusion.figures import fan_figure
from dplib.workloads.synthesis.figures import synthesis_figures

_PARTS = {"total": ("#bbbbbb", "-"), "conditioning": (ORANGE, "--"), "other": (BLUE, ":")}
_PARTS |= {"head": _PARTS["conditioning"], "backbone": _PARTS["other"]}


def draw(result: ExperimentResult, twin: ExperimentResult | None, brief: bool) -> dict[str, str]:
    """One experiment's plots by name: all, or if `brief` those that no other arm can stand for."""
    with rc_context(STYLE):
        plots = {} if brief else _details(result, twin)
        if result.thresholds:
            plots["threshold"] = course_figure(result.thresholds, result.terms)
        if result.thresholds and result.thresholds[0]["histograms"]:
            plots["histograms"] = histogram_figure(result.thresholds, result.terms)
        if result.curves and result.tails and (result.only_clips or not brief):
            plots["curves"] = _curves(result)
        return {name: data_uri(figure) for name, figure in plots.items()}


def _details(result: ExperimentResult, twin: ExperimentResult | None) -> dict[str, Figure]:
    plots = {"fans": fan_figure(result.examples)} if result.family == "series" else {}
    if result.family == "synthesis":
        plots |= synthesis_figures(result)
    if result.fairness:
        plots["groups"] = groups_figure(result)
    if result.robustness and result.robustness[0]["curves"]:
        plots["attacks"] = attack_figure(result)
    if result.curves and result.tails:
        plots["tails"] = _tails(result)
    if len(blocks := [each for each in result.blocks["blocks"] if each["norm_p50"]]) > 1:
        plots["blocks"] = block_figure(blocks, result.terms)
    if result.blocks["spectra"]:
        plots["spectra"] = spectra_figure(result.blocks["spectra"])
    if result.membership:
        plots["roc"] = _roc(result, twin)
    return plots


def _tails(result: ExperimentResult) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    for part, tail in result.tails.items():
        colour, dashes = _PARTS.get(part, (GREEN, "-"))
        panel.plot(tail["norm"], tail["share"], dashes, color=colour, label=part)
    if result.thresholds:
        half = result.run["training"]["steps"] // 2  # as in the tails
        used = [norm for record in result.thresholds for norm in record["clip_norm"][half:-1]]
        panel.axvspan(min(used), max(used), fc=(GREEN, 0.15), ec=GREEN, label="threshold")
    elif not result.is_plain:
        clip_norm = (result.run["mechanism"] or result.run["training"])["clip_norm"]
        panel.axvline(clip_norm, color=GREEN, linewidth=1, label="threshold")
    _, unit, gradient = result.terms
    panel.set_xlabel(f"a {unit}'s {gradient} norm, before clipping")
    panel.set_ylabel(f"share of {gradient}s above")
    log_axes(panel, "xy")
    panel.legend()
    return figure


def _curves(result: ExperimentResult) -> Figure:
    clipped = "clip_rate" in result.curves[0]
    figure, panels = new_panels(1, 2 + clipped, height=2.4)

    def plot(panel: Axes, key: str, label: str, colour: str, dashes: str = "-") -> None:
        steps, values = zip(*((point["step"], point[key]) for point in result.curves), strict=True)
        panel.plot(steps, values, dashes, color=colour, label=label, linewidth=1)
        panel.set_xlabel(result.terms.step)

    plot(panels[0], "loss", "loss", GREY)
    panels[0].set_ylabel("mean training loss")
    plot(panels[1], "total_norm_p99", "p99", ORANGE, "--")
    plot(panels[1], "total_norm_p50", "median", BLUE)
    panels[1].set_ylabel(f"{result.terms.gradient} norm")
    log_axes(panels[1], "y")
    if clipped:
        plot(panels[2], "clip_rate", "rate", BLUE)
        plot(panels[2], "clip_severity", "severity", ORANGE, "--")
        panels[2].set(ylabel="share clipped", ylim=(-0.02, 1.02))
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels[1:]:
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1)
    return figure


def _roc(result: ExperimentResult, twin: ExperimentResult | None) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    assert result.membership
    least = np.clip(1 / result.membership["others"], 1e-3, 0.2)  # a lower rate cannot be measured
    rates = np.geomspace(least, 1, 200)
    if result.is_private:
        most = [attack_ceiling(rate, result.run["epsilon"], result.run["delta"]) for rate in rates]
        panel.plot(rates, most, color=GREEN, label="the most that epsilon allows")
    panel.plot(rates, rates, ":", color=GREY, label="guessing")
    for each, colour, dashes in ((twin, ORANGE, "--"), (result, BLUE, "-")):
        if each and each.membership:
            roc = each.membership["roc"]
            panel.plot(roc["false"], roc["true"], dashes, color=colour, label=each.name)
    panel.set(xlabel="held-out units wrongly accused", ylabel="training units found")
    panel.set(xlim=(least, 1), ylim=(least / 2, 1.1))
    log_axes(panel, "xy")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axis.set_minor_locator(NullLocator())
    panel.legend(loc="lower right")
    return figure
