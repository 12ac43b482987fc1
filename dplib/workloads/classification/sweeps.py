"""The studies of Xu and Chen (arXiv 2603.04881), each drawn where a study's arms vary that way."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.report.blocks import Plot
from dplib.report.plotting import legend_above, log_axes, new_panels
from dplib.report.results import Arms, Result
from dplib.report.scores import Score, attacked_score, clean_score, minus, score_of
from dplib.report.sections.sweeps import (
    FEATURE,
    MOST_ROWS,
    NOISE,
    Axis,
    Measure,
    Sweep,
    SweepPlot,
    draw_line,
    label_metric,
    levels_of,
    set_ticks,
    setting_axis,
    sweep,
)
from dplib.report.studies import differing
from dplib.results.metrics import Metric
from dplib.workloads.classification.results import ACCURACY, ATTACKED, NLL

PADDING = setting_axis("padded share of the image", "data.padding")
ROTATION = setting_axis("rotation in degrees", "data.rotation")
_CLEAN = ACCURACY.variant("clean_accuracy", "Clean accuracy")
_PHASES = {
    FEATURE: "Accuracy over the noise and the strength of the feature",
    PADDING: "Accuracy over the noise and the padding, which weakens the features",
}


def classifier_sweeps(arms: Arms) -> Iterator[SweepPlot]:
    """Each of these plots that the arms allow."""
    found = sweep([arm for arm in arms if arm.is_private and attacked_score(arm)], NOISE)
    if found and "training.steps" in differing(found.arms):
        plot = Plot(
            partial(_accumulated, found),
            "Error under attack against the noise that training accumulated",
            "The lines coincide if that noise alone decides the error; where more steps lie lower, "
            "they also learnt more. Bars are spreads.",
        )
        yield SweepPlot("steps", found, plot, is_one_line=True)
    for axis, title in _PHASES.items():
        found = sweep(arms, NOISE, axis)
        if found and len(found.lines) <= MOST_ROWS and _is_grid(found, axis):
            caption = (
                "Lighter is more accurate. Without repeats a cell is one training, so neighbours "
                "may differ by chance."
            )
            plot = Plot(partial(_phase_map, found, axis), title, caption)
            yield SweepPlot(f"phase of {axis.keys[0]}", found, plot)
    measures: dict[Metric, Measure] = {m: partial(score_of, metric=m) for m in (ACCURACY, NLL)}
    if found := sweep(arms, ROTATION):
        plot = Plot(
            partial(_along, found, ROTATION, measures),
            "Accuracy and loss against rotation",
            "The private data is turned away from the public; pre-training harms where its line is "
            "worse than a fresh start's. Bars are spreads.",
        )
        yield SweepPlot("rotation", found, plot)
    if found := sweep(arms, PADDING):
        measures = {ACCURACY: measures[ACCURACY]}
        if all(map(attacked_score, found.arms)):
            measures = {_CLEAN: clean_score, ATTACKED: attacked_score}
        plot = Plot(
            partial(_along, found, PADDING, measures),
            "Accuracy against padding",
            "Padding shrinks the picture and leaves the noise as it is, so a falling line is the "
            "cost of a weaker feature. Beside an attack, clean accuracy is on the attacked "
            "records. Bars are spreads.",
        )
        yield SweepPlot("padding", found, plot)


def _accumulated_noise(arm: Result) -> float:
    """sqrt(steps) * sigma_n, by which noise alone grows the weights."""
    return math.sqrt(arm.run.training.steps) * (NOISE.value(arm) or 0)


def _accumulated(found: Sweep) -> Figure:
    def error(arm: Result) -> Score | None:
        return minus(Score(1, 1, 1), attacked_score(arm))

    figure, [panel] = new_panels(1, 1, height=3.2)
    for look, (label, arms) in enumerate(found.lines):
        draw_line(panel, arms, _accumulated_noise, error, look, label)
    log_axes(panel, "x")
    panel.set(xlabel="sqrt(steps) * sigma_n, on a log scale", ylabel="error under attack")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(figure, [panel])
    return figure


def _along(found: Sweep, axis: Axis, measures: dict[Metric, Measure]) -> Figure:
    figure, panels = new_panels(1, len(measures), height=3.0)
    for panel, (metric, measure) in zip(panels, measures.items(), strict=True):
        for look, (name, arms) in enumerate(found.lines):
            draw_line(panel, arms, axis.value, measure, look, name)
        label_metric(panel, metric, found.arms[0])
        panel.set_xlabel(axis.label)
    if ATTACKED in measures:
        panels[1].sharey(panels[0])
        panels[0].autoscale(axis="y")
    set_ticks(panels, axis, found.arms)
    legend_above(figure, panels)
    return figure


def _is_grid(found: Sweep, axis: Axis) -> bool:
    """Whether some level of the axis was run at two levels of noise."""
    cells = {(axis.value(arm), NOISE.value(arm)) for arm in found.arms}
    return len(cells) > len(levels_of(axis, found.arms))


def _phase_map(found: Sweep, axis: Axis) -> Figure:
    across, up = levels_of(NOISE, found.arms), levels_of(axis, found.arms)
    rows = [(label, arms) for label, arms in found.lines if len(arms) > 1]
    figure, panels = new_panels(len(rows), 1, height=0.6 + (1.0 + 0.3 * len(up)) * len(rows))
    for panel, (title, arms) in zip(panels, rows, strict=True):
        grid = np.full((len(up), len(across)), np.nan)
        for arm in arms:
            if score := score_of(arm, ACCURACY):
                cell = up.index(axis.value(arm) or 0), across.index(NOISE.value(arm) or 0)
                grid[cell] = score.value
        edges = (np.arange(len(levels) + 1) - 0.5 for levels in (across, up))
        cells = panel.pcolormesh(*edges, grid, cmap="cividis")
        middle = np.mean(cells.get_clim())
        for row, column in np.argwhere(np.isfinite(grid)):
            value = grid[row, column]
            colour = "black" if value > middle else "white"
            panel.text(column, row, f"{value:.1%}", color=colour, ha="center", va="center")
        panel.set_xticks(range(len(across)), [f"{each:g}" for each in across])
        panel.set_yticks(range(len(up)), [f"{each:g}" for each in up])
        panel.set_title(title, loc="left", fontsize=9)
        panel.set_ylabel(axis.label)
        figure.colorbar(cells, label="accuracy", format=PercentFormatter(1))
    panels[-1].set_xlabel(NOISE.label)
    return figure
