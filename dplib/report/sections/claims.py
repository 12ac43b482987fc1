"""The claims' part of the page: each paired difference beside the change that was claimed."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.report.blocks import Block, Cell, Heading, Note, Plot, Table, Text, link
from dplib.report.claims import Judgement
from dplib.report.plotting import BLUE, GREY, ORANGE, new_panels, shortened, with_bars

_WIDEST = 3  # times the claim; past it a log scale keeps one wide interval from squeezing the rest


def claims_section(judgements: Sequence[Judgement]) -> Iterator[Block]:
    """A table of the verdicts, and one plot of all the intervals."""
    yield Heading("Claims", 2)
    headings = ["Claim", "Arm", "Control", "Claimed", "Measured", "Verdict"]
    yield Table(headings, [*map(_row, judgements)])
    yield Text(
        "The measured change is the mean difference between pairs of trainings, over its 95% "
        "interval. That interval is of the training's randomness, from these initial weights and "
        "on these held-out records.",
        "reading",
    )
    if measured := [each for each in judgements if each.interval]:
        yield Plot(
            partial(_intervals, measured),
            "Each paired difference, as a share of the claimed change",
            "Small dots are pairs of trainings, and bars are 95% intervals of their mean.",
        )


def _row(judgement: Judgement) -> list[Cell]:
    claim, metric, measured = judgement.claim, judgement.metric, Cell("n/a")
    if judgement.interval:
        value, low, high = map(judgement.format, judgement.interval)
        measured = Cell(value, [f"{low} to {high}", f"{len(judgement.differences)} pairs"])
    means = [*map(metric.format, judgement.means)] or ["", ""]
    points = "points" if metric.is_share and not claim.change.is_relative else None
    why = Note(judgement.reason, "name") if judgement.reason else None  # a tone that wraps
    return [
        Cell(judgement.name, [metric.label]),
        Cell(link(claim.arm), [means[0]]),
        Cell(link(claim.control), [means[1]]),
        Cell(judgement.format(claim.change.size), [points]),
        measured,
        Cell(judgement.verdict, [why], "warning" if why else None),
    ]


def _intervals(judgements: Sequence[Judgement]) -> Figure:
    figure, [panel] = new_panels(1, 1, height=1.1 + 0.25 * len(judgements))
    for row, each in enumerate(judgements):
        claimed = each.claim.change.size
        shares = np.divide(each.differences, claimed)
        panel.plot(shares, np.full(len(shares), row), ".", color=GREY, alpha=0.4, markersize=4)
        low, value, high = sorted(end / claimed for end in each.interval or ())
        mean, bars = with_bars([(value, low, high)])
        panel.errorbar(mean, [row], xerr=bars, fmt="o", color=BLUE, markersize=4, capsize=2)
    panel.axvline(0, color=GREY, linewidth=1, label="no effect")
    panel.axvline(0.5, color=GREY, linewidth=1, linestyle=":", label="half the claim")
    panel.axvline(1, color=ORANGE, linewidth=1, linestyle="--", label="the claim")
    panel.set_yticks(range(len(judgements)), [shortened(each.name) for each in judgements])
    panel.set(xlabel="measured change, as a share of the claimed one")
    panel.set_ylim(len(judgements) - 0.5, -0.5)
    if max(map(abs, panel.get_xlim())) > _WIDEST:
        panel.set_xscale("symlog", linthresh=1, linscale=1)
        panel.set_xlabel(f"{panel.get_xlabel()} (logarithmic past 100%)")
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside upper center", ncols=3)
    return figure
