"""The studies of Xu and Chen (arXiv 2603.04881), each drawn where a study's arms vary that way."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from dplib.report import quality, sweeps
from dplib.report.attacks import attacked_score, clean_score
from dplib.report.differences import differing
from dplib.report.groups import (
    Place,
    axis_label,
    group_score,
    groups_in,
    metric_of,
    telling_places,
)
from dplib.report.plotting import LOOKS, legend_above, log_axes, new_panels, with_bars
from dplib.report.quality import Score
from dplib.report.results import Arms, ExperimentResult
from dplib.report.sweeps import FEATURE, NOISE, PADDING, ROTATION, Axis, Sweep, sweep

Position = Callable[[ExperimentResult], float | None]
Measure = Callable[[ExperimentResult], Score | None]

_MOST_ROWS = 3  # of panels, one for each line of a sweep
_MOST_TICKS = 6
_LOSS, _ATTACKED = "loss, NLL in nats", "accuracy under attack"


def sweep_figures(arms: Arms) -> Iterator[tuple[str, Figure, Sweep]]:
    """Each figure that the arms allow, with its name and what it was drawn from."""
    with_groups = [arm for arm in arms if telling_places([arm])]
    if (found := sweep(with_groups, NOISE)) and len(found.lines) <= _MOST_ROWS:
        yield "noise", _by_group(found, by_ratio=False), found
    rated = [arm for arm in with_groups if _ratio(telling_places([arm])[0], arm)]
    found = sweep(rated, NOISE, FEATURE) or sweep(rated, NOISE) or sweep(rated, FEATURE)
    if found and len(found.lines) <= _MOST_ROWS:
        yield "ratio", _by_group(found, by_ratio=True), found
    if arms[0].family != "classification":
        return
    found = sweep([arm for arm in arms if arm.is_private and attacked_score(arm)], NOISE)
    if found and "training.steps" in differing(found.arms):
        yield "steps", _accumulated(found), found
    for axis in (FEATURE, PADDING):
        found = sweep(arms, NOISE, axis)
        if found and len(found.lines) <= _MOST_ROWS and _is_grid(found, axis):
            yield f"phase of {axis.keys[0]}", _phase_map(found, axis), found
    accuracy, loss = (partial(quality.score_of, key=key) for key in ("accuracy", "nll"))
    if found := sweep(arms, ROTATION):
        yield "rotation", _along(found, ROTATION, {"accuracy": accuracy, _LOSS: loss}), found
    if found := sweep(arms, PADDING):
        measures: dict[str, Measure] = {"accuracy": accuracy}
        if all(map(attacked_score, found.arms)):
            measures = {"clean accuracy": clean_score, _ATTACKED: attacked_score}
        yield "padding", _along(found, PADDING, measures), found


def _by_group(found: Sweep, by_ratio: bool) -> Figure:
    """A line for each group, so each line of the sweep gets a row of panels."""
    first, places = found.arms[0], telling_places(found.arms)[: len(LOOKS)]
    labels = {metric_of(first): axis_label(first)}
    if first.family == "classification":
        labels["nll"] = _LOSS
    if all(map(attacked_score, found.arms)) and first.family == "classification":
        labels["adversarial_accuracy"] = _ATTACKED
    rows = [(label, arms) for label, arms in found.lines if len(arms) > 1]
    figure, panels = new_panels(len(rows), len(labels), height=0.9 + 2 * len(rows))
    for row, (title, arms) in enumerate(rows):
        panels[row * len(labels)].set_title(title, loc="left", fontsize=9)
        for panel, (key, label) in zip(panels[row * len(labels) :], labels.items(), strict=False):
            for look, place in enumerate(places):
                position = partial(_ratio, place) if by_ratio else NOISE.value
                measure = partial(group_score, place=place, key=key)
                _line(panel, arms, position, measure, look, place.name)
            _label(panel, label)
    if by_ratio:
        for panel in panels:
            log_axes(panel, "x")
            if FEATURE.varies(found.arms):  # neighbours are then of different data sets
                for line in panel.lines:
                    line.set_linestyle("")
    else:
        _ticks(panels, NOISE, found.arms)
    label = "the group's feature norm over sigma_n" if by_ratio else NOISE.label
    figure.supxlabel(f"{label}, on a log scale", fontsize=9)
    legend_above(figure, panels)
    return figure


def _accumulated(found: Sweep) -> Figure:
    def error(arm: ExperimentResult) -> Score | None:
        return quality.minus(Score(1, 1, 1), attacked_score(arm))

    figure, [panel] = new_panels(1, 1, height=3.2)
    for look, (label, arms) in enumerate(found.lines):
        _line(panel, arms, sweeps.accumulated_noise, error, look, label)
    log_axes(panel, "x")
    panel.set(xlabel="sqrt(steps) * sigma_n, on a log scale", ylabel="error under attack")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(figure, [panel])
    return figure


def _along(found: Sweep, axis: Axis, measures: dict[str, Measure]) -> Figure:
    figure, panels = new_panels(1, len(measures), height=3.0)
    for panel, (label, measure) in zip(panels, measures.items(), strict=True):
        for look, (name, arms) in enumerate(found.lines):
            _line(panel, arms, axis.value, measure, look, name)
        _label(panel, label)
        panel.set_xlabel(axis.label)
    if _ATTACKED in measures:
        panels[1].sharey(panels[0])
        panels[0].autoscale(axis="y")
    _ticks(panels, axis, found.arms)
    legend_above(figure, panels)
    return figure


def _is_grid(found: Sweep, axis: Axis) -> bool:
    """Whether some level of the axis was run at two levels of noise."""
    cells = {(axis.value(arm), NOISE.value(arm)) for arm in found.arms}
    return len(cells) > len(_levels(axis, found.arms))


def _phase_map(found: Sweep, axis: Axis) -> Figure:
    across, up = _levels(NOISE, found.arms), _levels(axis, found.arms)
    rows = [(label, arms) for label, arms in found.lines if len(arms) > 1]
    figure, panels = new_panels(len(rows), 1, height=0.6 + (1.0 + 0.3 * len(up)) * len(rows))
    for panel, (title, arms) in zip(panels, rows, strict=True):
        grid = np.full((len(up), len(across)), np.nan)
        for arm in arms:
            if score := quality.headline_score(arm):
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


def _ratio(place: Place, arm: ExperimentResult) -> float | None:
    groups = (groups_in(repeat).get(place) for repeat in arm.fairness)
    ratios = [ratio for each in groups if each and (ratio := each.get("feature_to_noise_ratio"))]
    return fmean(ratios) if ratios else None


def _line(
    panel: Axes, arms: Arms, position: Position, measure: Measure, look: int, label: str
) -> None:
    found = ((position(arm), measure(arm)) for arm in arms)
    if points := sorted((at, score) for at, score in found if at is not None and score):
        values, bars = with_bars([score for _, score in points])
        panel.errorbar([at for at, _ in points], values, bars, label=label, **LOOKS[look])


def _label(panel: Axes, label: str) -> None:
    panel.set_ylabel(label)
    if "accuracy" in label:
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def _levels(axis: Axis, arms: Arms) -> list[float]:
    return sorted({axis.value(arm) or 0 for arm in arms})


def _ticks(panels: Sequence[Axes], axis: Axis, arms: Arms) -> None:
    """A tick at each level that was run. The panels share their x axis."""
    levels, panel = _levels(axis, arms), panels[0]
    if axis is NOISE:  # linear below the least noise, so that clipping alone has a place at 0
        panel.set_xscale("symlog", linthresh=min(filter(None, levels)), linscale=0.6)
        panel.xaxis.set_minor_locator(NullLocator())
    shown = levels[:: -(-len(levels) // _MOST_TICKS)]
    panel.set_xticks(shown, [f"{each:.3g}" for each in shown])
    panel.autoscale_view()
    if sum(len(f"{each:.3g}") for each in shown) > 24:  # or they would run into each other
        for each in panels:
            each.tick_params(axis="x", labelrotation=60)
