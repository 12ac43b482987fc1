"""Plots of a study's arms."""

from itertools import cycle

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.report.bounds import tails_figure
from dplib.report.differences import name_with_privacy, nominal_epsilon
from dplib.report.group_figures import arms_figure, split_figure
from dplib.report.plotting import (
    COLOURS,
    GREY,
    LOOKS,
    MARKS,
    STYLE,
    data_uri,
    new_panels,
    shortened,
    with_bars,
)
from dplib.report.quality import SHARES, Score
from dplib.report.results import Arms
from dplib.report.studies import Study, settings_of
from dplib.report.sweep_figures import sweep_figures
from dplib.report.terms import RULE_NAMES

_MARK_OF_RULE = dict(zip([*RULE_NAMES.values(), None], MARKS, strict=True))
_REFERENCE_DASHES = ("--", ":", "-.", (0, (8, 2)), (0, (5, 1, 1, 1, 1, 1)))
_DODGE = 0.02  # of the axis, so that the bars at one epsilon do not hide each other


def draw_study(study: Study) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Every plot of one study by name, and for each sweep the settings tuned along with it."""
    plots, swept = {}, {}
    with rc_context(STYLE):
        for name, figure, sweep in sweep_figures(study.arms):
            plots[name], swept[name] = figure, sweep.tuned
        # A sweep over data sets or steps has said it better: its arms are not rivals, or one line.
        if study.scores and not ("steps" in swept or (swept and "dataset" in study.differing)):
            if 0 < len(lines := study.lines()) <= len(MARKS):
                plots["epsilons"] = _against_epsilon(study, lines)
            else:
                plots["arms"] = _arm_by_arm(study)
        if len(study.with_groups) > 1 and not study.is_large:
            plots["groups"] = arms_figure(study.with_groups)
        plots |= {f"split {number}": split_figure(each) for number, each in enumerate(study.splits)}
        if study.pairs:
            plots["tails"] = tails_figure(study.pairs)
        if len(study.arms) <= len(LOOKS):
            plots["losses"] = _losses(study.arms)
        return {name: data_uri(figure) for name, figure in plots.items()}, swept


def _against_epsilon(study: Study, lines: dict[str, Arms]) -> Figure:
    figure, [panel] = new_panels(1, 1, height=min(2.9 + 0.4 * len(lines), 4.4))
    epsilons = sorted({nominal_epsilon(arm) for arms in lines.values() for arm in arms})
    dodge = _DODGE * np.log2(epsilons[-1] / epsilons[0])
    by_rule = lines.keys() <= _MARK_OF_RULE.keys()  # a rule looks the same in every study
    for place, (label, arms) in enumerate(lines.items()):
        at = np.log2([*map(nominal_epsilon, arms)]) + dodge * (place - (len(lines) - 1) / 2)
        values, bars = with_bars([study.scores[arm.name] for arm in arms])
        colour, marker = _MARK_OF_RULE[label] if by_rule else MARKS[place]
        panel.errorbar(at, values, bars, color=colour, marker=marker, markersize=4, label=label)
    ticks = epsilons if epsilons[1:] else [epsilons[0] * factor for factor in (0.5, 1, 2)]
    panel.set_xticks(np.log2(ticks), [f"{each:g}" for each in ticks])
    panel.set_xlabel("epsilon, on a log scale; lower is more private")
    twins = (arm for arm in study.arms if not arm.is_private and arm.name in study.scores)
    references = {name_with_privacy(arm): study.scores[arm.name] for arm in twins}
    _finish(figure, panel, "y", study, references | study.baselines())
    return figure


def _arm_by_arm(study: Study) -> Figure:
    arms = [arm for arm in study.arms if arm.name in study.scores]
    figure, [panel] = new_panels(1, 1, height=1.3 + 0.2 * len(arms))
    rules = [settings_of(arm)["rule"] for arm in arms]
    for rule in dict.fromkeys(rules):
        rows = [row for row, own in enumerate(rules) if own == rule]
        values, bars = with_bars([study.scores[arms[row].name] for row in rows])
        colour, marker = _MARK_OF_RULE[rule]
        label = (rule if "rule" in study.differing else None) if rule else "No privacy"
        panel.errorbar(values, rows, xerr=bars, fmt=marker, color=colour, markersize=4, label=label)
    epsilons = {nominal_epsilon(arm) for arm in arms if arm.is_private}
    names = [
        shortened(name_with_privacy(arm) if arm.only_clips or len(epsilons) > 1 else arm.name)
        for arm in arms
    ]
    panel.set_yticks(range(len(arms)), names)
    panel.set(ylabel="arm", ylim=(len(arms) - 0.5, -0.5))
    panel.grid(axis="y", color="#eeeeee")
    _finish(figure, panel, "x", study, study.baselines())
    return figure


def _finish(
    figure: Figure, panel: Axes, letter: str, study: Study, references: dict[str, Score]
) -> None:
    """Label the metric's axis, `x` or `y`, and draw the reference lines across it."""
    line, band = (panel.axvline, panel.axvspan) if letter == "x" else (panel.axhline, panel.axhspan)
    for (label, score), dashes in zip(references.items(), cycle(_REFERENCE_DASHES)):
        line(score.value, color=GREY, linestyle=dashes, linewidth=1, label=label, zorder=1)
        band(score.low, score.high, color=GREY, alpha=0.1, linewidth=0)
    axis, headline = getattr(panel, f"{letter}axis"), study.headline
    better = "higher" if headline.higher_is_better else "lower"
    gap = " " if letter == "x" else "\n"
    axis.set_label_text(f"{headline.label};{gap}{better} is better")
    if headline.key in SHARES:
        axis.set_major_formatter(PercentFormatter(1))
    if panel.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3)


def _losses(arms: Arms) -> Figure:
    figure, [panel] = new_panels(1, 1, height=max(2.4, 0.23 * len(arms)))
    for arm, colour, dashes in zip(arms, cycle(COLOURS), cycle(("-", "--", "-.", ":"))):
        steps, losses = ([point[key] for point in arm.curves] for key in ("step", "loss"))
        panel.plot(steps, losses, dashes, color=colour, linewidth=1)
    panel.set_xlabel(" or ".join(sorted({arm.terms.step for arm in arms})))
    panel.set_ylabel("mean training loss")
    figure.legend(panel.lines, [arm.name for arm in arms], loc="outside right upper")
    return figure
