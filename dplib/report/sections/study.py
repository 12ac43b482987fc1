"""A study's part of the page: a table of its arms, and the plots that compare them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.privacy.accounting import strength
from dplib.report.blocks import (
    Block,
    Bullets,
    Cell,
    Heading,
    Note,
    Plot,
    Table,
    Text,
    estimate_cell,
    link,
    sentences,
)
from dplib.report.descriptions import RULE_NAMES, count, describe_optimizer, unit_of
from dplib.report.plotting import COLOURS, GREY, LOOKS, MARKERS, new_panels, shortened, with_bars
from dplib.report.results import Arms, Result
from dplib.report.scores import (
    Score,
    attacked_score,
    format_deviation,
    ranking_score,
    standing,
    worst_name,
    worst_score,
)
from dplib.report.sections.study_groups import study_groups_section
from dplib.report.sections.sweeps import sweep_plots
from dplib.report.studies import (
    Study,
    describe_privacy,
    name_with_privacy,
    nominal_epsilon,
    settings_of,
)
from dplib.results.metrics import Metric

_MARKER_OF_RULE = dict(zip([*RULE_NAMES.values(), None], MARKERS, strict=True))
_REFERENCE_DASHES = ("--", ":", "-.", (0, (8, 2)), (0, (5, 1, 1, 1, 1, 1)))
_DODGE = 0.02  # of the axis, so that the bars at one epsilon do not hide each other
_MOST_COLUMNS = 5  # beside the metrics, before the lesser metrics give way


def study_section(study: Study) -> Iterator[Block]:
    """The table, who wins, and every comparison that the arms allow."""
    dataset = study.arms[0].dataset
    yield Heading(f"Study: {study.name}" if study.name else f"Side by side on {dataset}", 2)
    if unit := study.shared_unit:
        where = "" if "dataset" in study.differing else f", in the data set {dataset}"
        yield Text(f"Epsilon is for one {unit}{where}.", "reading")
    yield _table(study)

    swept = [*sweep_plots(study.arms)]
    # A sweep over data sets or steps says it better, since its arms do not compete.
    if study.scores and not any(s.is_one_line or "dataset" in study.differing for s in swept):
        yield ranking_plot(study)
    if verdicts := study.verdicts():
        yield Bullets(verdicts, "verdicts")
    for each in swept:
        tuned = each.sweep.tuned and f"These arms also differ in {', '.join(each.sweep.tuned)}."
        yield Heading(each.plot.description, 4)
        yield each.plot._replace(caption=sentences(each.plot.caption, tuned))
    yield from study.report.study_section(study.arms)
    yield from study_groups_section(study)
    if study.is_large:
        yield Text(
            "In a study of this size, only the first private arm has all its own plots. The others "
            "have tables.",
            "reading",
        )
    if len(study.arms) <= len(LOOKS):
        yield Heading("Training loss", 4)
        yield Plot(
            partial(_losses, study.arms),
            "Each arm's training loss",
            "A lower line learnt more; it is the loss on each batch, before it is learnt from, "
            "over all of an arm's repeats.",
        )


def ranking_plot(study: Study) -> Plot:
    """The arms against epsilon where they fall into lines, and otherwise one under another."""
    title = f"Each arm's {study.arms[0].axis_label(study.ranking)}"
    caption = "Bars and grey bands are spreads{}; where two overlap, neither wins."
    if 0 < len(lines := study.lines()) <= len(MARKERS):
        caption = caption.format(", set slightly apart at each epsilon")
        return Plot(partial(_against_epsilon, study, lines), f"{title} against epsilon", caption)
    return Plot(partial(_arm_by_arm, study), title, caption.format(""))


def _table(study: Study) -> Table:
    report, arms = study.report, study.arms
    headline, *lesser = report.METRICS.main
    settings: dict[str, Callable[[Result], Cell]] = {} if study.shared_unit else {"Unit": _unit}
    settings["Epsilon"] = _epsilon
    if {"rule", "start"} & {*study.differing}:
        settings["Threshold"] = _threshold
    if "local rate" in study.differing:
        settings["Local rate"] = _local_rate

    beside: dict[str, Callable[[Result], Cell]] = {
        report.BASELINES[name]: partial(_baseline, name)
        for name in report.STUDY_BASELINES
        if any(name in arm.scores.methods for arm in arms)
    }
    style = "optional" if beside else None  # short of room, the lesser metrics give way
    if study.with_groups:
        beside["Worst group"] = _worst_group
    if any(arm.robustness for arm in arms):
        beside["Under attack"] = _attacked

    rows: list[list[Cell]] = [
        [_name(study, arm), *(cell(arm) for cell in settings.values()), _metric(arm, headline)]
        + [cell(arm) for cell in beside.values()]
        + [replace(_metric(arm, metric), style=style) for metric in lesser]
        for arm in arms
    ]
    for arm, figures in study.untuned():
        first, *rest = (estimate_cell(figures[each.key], each) for each in report.METRICS.main)
        name = Cell("Untuned model", [f"as {arm.name} began"])
        rows.append([name, Cell("", span=len(settings)), first, *[Cell("")] * len(beside), *rest])
    lesser_headings = (Cell(metric.label, style=style) for metric in lesser)
    headings = ["Experiment", *settings, headline.label, *beside]
    is_crowded = len(settings) + len(beside) > _MOST_COLUMNS
    return Table([*headings, *lesser_headings], rows, "table crowded" if is_crowded else "table")


def _name(study: Study, arm: Result) -> Cell:
    notes: list[Note | str] = []
    if "dataset" in study.differing or not study.shared_unit:
        notes.append(arm.dataset)
    if "optimizer" in study.differing:
        notes.append(describe_optimizer(arm.run.training))
    if arm.gates.failed:
        notes.append(Note("gates failed", "warning"))
    elif arm.gates.required:
        notes.append(Note("gates passed", "passed"))
    if arm.warnings:
        notes.append(Note(count(len(arm.warnings), "warning"), "warning"))
    return Cell(link(arm.name), notes)


def _unit(arm: Result) -> Cell:
    return Cell(unit_of(arm.run) if arm.is_private else "none")


def _epsilon(arm: Result) -> Cell:
    if arm.epsilon is None:
        return Cell(describe_privacy(arm), ["not released"])
    state = Note("not released") if arm.run.paired else Note("withheld", "warning")
    return Cell(f"{arm.epsilon:g}", [strength(arm.epsilon), None if arm.statement else state])


def _threshold(arm: Result) -> Cell:
    given = arm.run.training.clip_norm
    if not arm.is_private:
        return Cell("none" if arm.is_plain else f"at {given:g}")
    rule = RULE_NAMES[arm.run.clipping_rule]
    if given != "auto":
        return Cell(rule, [f"{'at' if arm.run.clip_norm else 'from'} {given:g}"])
    starts = [each.clip_norm[0] for each in arm.diagnostics.thresholds]
    ends = dict.fromkeys(f"{each:.3g}" for each in (min(starts), max(starts)))
    return Cell(rule, ["histogram:", "\N{EN DASH}".join(ends)])


def _local_rate(arm: Result) -> Cell:
    return Cell(f"{arm.run.federated.local_learning_rate:g}" if arm.run.federated else "central")


def _metric(arm: Result, metric: Metric) -> Cell:
    if deviation := format_deviation(arm, metric):
        return Cell(metric.format(arm.metrics[f"{metric.key}_mean"]), [deviation])
    return estimate_cell(arm.scores.methods["model"][metric.key], metric)


def _baseline(name: str, arm: Result) -> Cell:
    if (score := arm.report.baselines(arm).get(name)) is None:
        return Cell("none")
    metric = arm.report.METRICS.ranking
    verdict = Note("not beaten", None if name in arm.report.YARDSTICKS else "warning")
    is_beaten = standing(metric, ranking_score(arm), score) == "better"
    return Cell(metric.format(score.value), ["beaten" if is_beaten else verdict])


def _attacked(arm: Result) -> Cell:
    return estimate_cell(attacked_score(arm), arm.attack_metric) if arm.robustness else Cell("")


def _worst_group(arm: Result) -> Cell:
    if not arm.fairness:
        return Cell("")
    return estimate_cell(worst_score(arm), arm.group_metric, worst_name(arm))


def _against_epsilon(study: Study, lines: dict[str, Arms]) -> Figure:
    figure, [panel] = new_panels(1, 1, height=min(2.9 + 0.4 * len(lines), 4.4))
    epsilons = sorted({nominal_epsilon(arm) for arms in lines.values() for arm in arms})
    dodge = _DODGE * np.log2(epsilons[-1] / epsilons[0])
    by_rule = lines.keys() <= _MARKER_OF_RULE.keys()  # a rule looks the same in every study
    for place, (label, arms) in enumerate(lines.items()):
        at = np.log2([*map(nominal_epsilon, arms)]) + dodge * (place - (len(lines) - 1) / 2)
        values, bars = with_bars([study.scores[arm.name] for arm in arms])
        colour, marker = _MARKER_OF_RULE[label] if by_rule else MARKERS[place]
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
        colour, marker = _MARKER_OF_RULE[rule]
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
    axis, metric = getattr(panel, f"{letter}axis"), study.ranking
    better = "higher" if metric.higher_is_better else "lower"
    gap = " " if letter == "x" else "\n"
    axis.set_label_text(f"{study.arms[0].axis_label(metric)};{gap}{better} is better")
    if metric.is_share:
        axis.set_major_formatter(PercentFormatter(1))
    if panel.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3)


def _losses(arms: Arms) -> Figure:
    figure, [panel] = new_panels(1, 1, height=max(2.4, 0.23 * len(arms)))
    for arm, colour, dashes in zip(arms, cycle(COLOURS), cycle(("-", "--", "-.", ":"))):
        steps, losses = ([each[key] for each in arm.diagnostics.curves] for key in ("step", "loss"))
        panel.plot(steps, losses, dashes, color=colour, linewidth=1)
    panel.set_xlabel(" or ".join(sorted({arm.run.terms.step for arm in arms})))
    panel.set_ylabel("mean training loss")
    figure.legend(panel.lines, [arm.name for arm in arms], loc="outside right upper")
    return figure
