"""A study as lines along one setting, such as each group against the noise (arXiv 2603.04881)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from dplib.report.blocks import Plot
from dplib.report.descriptions import noise_over_clip_norm
from dplib.report.plotting import LOOKS, legend_above, log_axes, new_panels, with_bars
from dplib.report.results import Arms, Result
from dplib.report.scores import Place, Score, group_score, groups_in, judged_places
from dplib.report.studies import differing, grouped, label_of
from dplib.results.metrics import Metric

_MOST_LINES = 14  # as many as there are looks


class Axis(NamedTuple):
    """A quantity to plot against, and the settings that move it."""

    label: str
    keys: tuple[str, ...]
    value: Callable[[Result], float | None]

    def varies(self, arms: Arms) -> bool:
        """Whether its own settings give it two values. Clipping alone is not a level of noise."""
        levels = [arm for arm in arms if self.value(arm) or self is not NOISE]
        return self.keys[0] in differing(levels) and len({*map(self.value, levels)}) > 1


class Sweep(NamedTuple):
    """Lines of arms under their labels, and the settings that were changed along with the axis."""

    lines: list[tuple[str, Arms]]
    tuned: list[str]

    @property
    def arms(self) -> Arms:
        return [arm for _, arms in self.lines for arm in arms]


class SweepPlot(NamedTuple):
    """A plot of a sweep. `is_one_line` says that its arms are points of one curve."""

    name: str
    sweep: Sweep
    plot: Plot
    is_one_line: bool = False


def noise_std(arm: Result) -> float | None:
    """sigma_n, the noise on the averaged gradient: of a central training at one threshold."""
    if arm.run.federated or not arm.run.clip_norm:
        return None
    if arm.only_clips:
        return 0.0
    total = noise_over_clip_norm(arm.run) * arm.run.clip_norm
    return float(f"{total / arm.run.expected_batch_size:.3g}")  # or equal levels would differ


def setting_axis(label: str, *keys: str) -> Axis:
    """An axis along the first of these settings, which the others move with."""
    return Axis(label, keys, lambda arm: arm.settings.get(keys[0]))


NOISE = Axis("noise on the mean gradient, sigma_n", ("privacy",), noise_std)
FEATURE = setting_axis("norm of the weakest feature", "feature_norm", "data.norms")


def sweep(arms: Arms, *axes: Axis) -> Sweep | None:
    """The arms along these axes, if each of them varies and some line has two arms."""
    arms = [arm for arm in arms if all(axis.value(arm) is not None for axis in axes)]
    if not all(axis.varies(arms) for axis in axes):
        return None
    along = [key for axis in axes for key in axis.keys]
    rest = [key for key in differing(arms) if key not in along]
    # A number that only ever changes along with the axis was tuned for it, and makes no new line.
    choices = [key for key in rest if not _is_number(arms, key)]
    apart: list[str] = []
    for key in [*choices, *(key for key in rest if key not in choices)]:
        known = apart if key in choices else along + apart
        if len(_by(arms, [*known, key])) > len(_by(arms, known)):
            apart.append(key)
    lines = _by(arms, apart)
    if not len(lines) < len(arms) or len(lines) > _MOST_LINES:
        return None
    tuned = [key for key in rest if any(key in differing(line) for line in lines)]
    ordered = (sorted(line, key=lambda arm: axes[0].value(arm) or 0) for line in lines)
    return Sweep([(label_of(line[0], apart), line) for line in ordered], tuned)


def _is_number(arms: Arms, key: str) -> bool:
    return all(type(arm.settings.get(key)) in (int, float) for arm in arms)


def _by(arms: Arms, keys: list[str]) -> list[Arms]:
    return [*grouped(arms, lambda arm: tuple(map(arm.settings.get, keys))).values()]


Position = Callable[[Result], float | None]
Measure = Callable[[Result], Score | None]

MOST_ROWS = 3  # of panels, one for each line of a sweep
_MOST_TICKS = 6


def sweep_plots(arms: Arms) -> Iterator[SweepPlot]:
    """Each plot that the arms allow, those of their workload included."""
    with_groups = [arm for arm in arms if judged_places([arm])]
    if (found := sweep(with_groups, NOISE)) and len(found.lines) <= MOST_ROWS:
        plot = Plot(
            partial(_by_group, found, by_ratio=False),
            "Each group against the noise",
            "The sooner a group's line turns, the less noise it bears; sigma_n is the noise "
            "multiplier times the clip norm over the expected batch size, and 0 is clipping only. "
            "Bars are spreads.",
        )
        yield SweepPlot("noise", found, plot)
    rated = [arm for arm in with_groups if _ratio(judged_places([arm])[0], arm)]
    found = sweep(rated, NOISE, FEATURE) or sweep(rated, NOISE) or sweep(rated, FEATURE)
    if found and len(found.lines) <= MOST_ROWS:
        plot = Plot(
            partial(_by_group, found, by_ratio=True),
            "Each group against its feature-to-noise ratio",
            "Where the groups coincide, the ratio alone explains their figures; where they part, "
            "share, clipping or the luck of a training matter too. Bars are spreads.",
        )
        yield SweepPlot("ratio", found, plot)
    yield from arms[0].report.sweeps(arms)


def _by_group(found: Sweep, by_ratio: bool) -> Figure:
    """A line for each group, so each line of the sweep gets a row of panels."""
    first, places = found.arms[0], judged_places(found.arms)[: len(LOOKS)]
    measured = {key for group in groups_in(first.fairness[0]).values() for key in group.figures}
    metrics = [first.group_metric, *(m for m in first.report.GROUP_CURVES if m.key in measured)]
    rows = [(label, arms) for label, arms in found.lines if len(arms) > 1]
    figure, panels = new_panels(len(rows), len(metrics), height=0.9 + 2 * len(rows))
    for row, (title, arms) in enumerate(rows):
        panels[row * len(metrics)].set_title(title, loc="left", fontsize=9)
        for panel, metric in zip(panels[row * len(metrics) :], metrics, strict=False):
            for look, place in enumerate(places):
                position = partial(_ratio, place) if by_ratio else NOISE.value
                measure = partial(group_score, place=place, metric=metric)
                draw_line(panel, arms, position, measure, look, place.name)
            label_metric(panel, metric, first)
    if by_ratio:
        for panel in panels:
            log_axes(panel, "x")
            if FEATURE.varies(found.arms):  # neighbours are then of different data sets
                for line in panel.lines:
                    line.set_linestyle("")
    else:
        set_ticks(panels, NOISE, found.arms)
    label = "the group's feature norm over sigma_n" if by_ratio else NOISE.label
    figure.supxlabel(f"{label}, on a log scale", fontsize=9)
    legend_above(figure, panels)
    return figure


def _ratio(place: Place, arm: Result) -> float | None:
    groups = (groups_in(repeat).get(place) for repeat in arm.fairness)
    ratios = [ratio for each in groups if each and (ratio := each.feature_to_noise_ratio)]
    return fmean(ratios) if ratios else None


def draw_line(
    panel: Axes, arms: Arms, position: Position, measure: Measure, look: int, label: str
) -> None:
    """One line with its spreads, through the arms that have a position and a figure."""
    found = ((position(arm), measure(arm)) for arm in arms)
    if points := sorted((at, score) for at, score in found if at is not None and score):
        values, bars = with_bars([score for _, score in points])
        panel.errorbar([at for at, _ in points], values, bars, label=label, **LOOKS[look])


def label_metric(panel: Axes, metric: Metric, arm: Result) -> None:
    """Name the y axis after a metric."""
    label = arm.axis_label(metric)
    panel.set_ylabel(f"{arm.attack_metric.noun} {label}" if metric.is_adversarial else label)
    if metric.is_share:
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def levels_of(axis: Axis, arms: Arms) -> list[float]:
    """The values of an axis that were run."""
    return sorted({axis.value(arm) or 0 for arm in arms})


def set_ticks(panels: Sequence[Axes], axis: Axis, arms: Arms) -> None:
    """A tick at each level that was run. The panels share their x axis."""
    levels, panel = levels_of(axis, arms), panels[0]
    if axis is NOISE:  # linear below the least noise, so that clipping alone has a place at 0
        panel.set_xscale("symlog", linthresh=min(filter(None, levels)), linscale=0.6)
        panel.xaxis.set_minor_locator(NullLocator())
    shown = levels[:: -(-len(levels) // _MOST_TICKS)]
    panel.set_xticks(shown, [f"{each:.3g}" for each in shown])
    panel.autoscale_view()
    if sum(len(f"{each:.3g}") for each in shown) > 24:  # or they would run into each other
        for each in panels:
            each.tick_params(axis="x", labelrotation=60)
