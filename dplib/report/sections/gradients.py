"""A training's gradient norms and clipping: as a whole, block by block, and the threshold."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dplib.evaluation.diagnostics import CLEAR_MODE
from dplib.report.blocks import Block, Box, Heading, Plot, Table, Text, sentences
from dplib.report.plotting import BLUE, GREEN, GREY, ORANGE, log_axes, new_panels
from dplib.report.results import Result
from dplib.results.diagnostics import BlockFigures, Spectrum, ThresholdHistory
from dplib.results.metrics import format_number
from dplib.results.run import RunFacts, Terms

_PARTS = {"total": ("#bbbbbb", "-"), "conditioning": (ORANGE, "--"), "other": (BLUE, ":")}
_PARTS |= {"head": _PARTS["conditioning"], "backbone": _PARTS["other"]}
_SPECTRA_IN_A_ROW = 3


def gradients_section(result: Result) -> Iterator[Block]:
    """The tails of the norms, and the loss and the clipping over training."""
    found, (_, unit, gradient) = result.diagnostics, result.run.terms
    if not (found.curves and found.tails):
        return
    yield Heading(f"{gradient.capitalize()}s")
    caption = sentences(
        "The second half of training. The further a curve reaches to the right, the heavier its "
        "tail; all that lies past the threshold is cut.",
        found.thresholds and not result.run.clip_norm and "A band spans the thresholds in use.",
    )
    yield Plot(partial(_tails, result), f"Tails of the {unit}s' {gradient} norms", caption)
    figures, levels = found.gradients, ("p50", "p95", "p99", "max")
    rows = [
        [part.capitalize(), *(format_number(figures[f"{part}_norm_{level}"]) for level in levels)]
        for part in found.tails
        if f"{part}_norm_max" in figures
    ]
    yield Table([f"{gradient.capitalize()} norm", "Median", "p95", "p99", "Largest"], rows)
    clipping = "Nothing is clipped in this run."
    if "clip_rate" in figures:
        clipping = (
            f"The clip rate is the share of {unit}s that were clipped ({figures['clip_rate']:.0%} "
            f"in the second half), and the severity the mean share of each {gradient} that "
            f"clipping took ({figures['clip_severity']:.0%})."
        )
    yield Plot(
        partial(_curves, result),
        f"Loss, {gradient} norms and clipping over training",
        f"The loss should fall and then level off. {clipping}",
        is_essential=result.only_clips,
    )


def blocks_section(result: Result) -> Iterator[Block]:
    """The norms and the signal of each block, and what Muon made of the momentum."""
    found, terms = result.diagnostics.blocks, result.run.terms
    if blocks := [each for each in found.blocks if each.norm_p50]:
        yield Heading("Blocks")
        caption = sentences(
            "Each hidden matrix is a block, and all other parameters are one more; the second half "
            "of training.",
            result.is_private
            and f"Signal to noise is the norm of a {terms.step}'s clipped sum over that of its "
            f"noise. Far below 1, a block learns only over many {terms.step}s, and a larger "
            f"{'cohort' if result.run.federated else 'batch'} helps most.",
        )
        title = f"{terms.gradient.capitalize()} norms, clip rate and signal to noise for each block"
        if blocks[1:]:
            yield Plot(partial(block_figure, blocks, terms), title, caption)
        names, rows = short_names([each.name for each in blocks]), []
        for number, (name, each) in enumerate(zip(names, blocks, strict=True), 1):
            figures = (each.norm_p50, each.norm_p95, each.clip_rate, each.signal_to_noise)
            rows.append([f"{number}: {name}", *map(format_number, figures)])
        table = Table(["Block", "Median norm", "p95", "Clip rate", "Signal to noise"], rows)
        what = f"{len(blocks)} blocks" if blocks[1:] else "block"
        yield Box([table], f"The {what} as a table", is_open=len(blocks) == 1)
    if found.spectra:
        yield Plot(
            partial(spectra_figure, found.spectra),
            "Singular values of the momentum before and after orthogonalisation",
            f"The last {terms.step}'s momentum. Muon lifts every direction towards 1, those that "
            "are only noise too.",
        )


def _tails(result: Result) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    for part, tail in result.diagnostics.tails.items():
        colour, dashes = _PARTS.get(part, (GREEN, "-"))
        panel.plot(tail.norm, tail.share, dashes, color=colour, label=part)
    if result.diagnostics.thresholds:
        half = result.run.training.steps // 2  # as in the tails
        used = [x for each in result.diagnostics.thresholds for x in each.clip_norm[half:-1]]
        panel.axvspan(min(used), max(used), fc=(GREEN, 0.15), ec=GREEN, label="threshold")
    elif clip_norm := result.run.clip_norm:
        panel.axvline(clip_norm, color=GREEN, linewidth=1, label="threshold")
    _, unit, gradient = result.run.terms
    panel.set_xlabel(f"a {unit}'s {gradient} norm, before clipping")
    panel.set_ylabel(f"share of {gradient}s above")
    log_axes(panel, "xy")
    panel.legend()
    return figure


def _curves(result: Result) -> Figure:
    curves = result.diagnostics.curves
    clipped = "clip_rate" in curves[0]
    figure, panels = new_panels(1, 2 + clipped, height=2.4)

    def plot(panel: Axes, key: str, label: str, colour: str, dashes: str = "-") -> None:
        steps, values = zip(*((point["step"], point[key]) for point in curves), strict=True)
        panel.plot(steps, values, dashes, color=colour, label=label, linewidth=1)
        panel.set_xlabel(result.run.terms.step)

    plot(panels[0], "loss", "loss", GREY)
    panels[0].set_ylabel("mean training loss")
    plot(panels[1], "total_norm_p99", "p99", ORANGE, "--")
    plot(panels[1], "total_norm_p50", "median", BLUE)
    panels[1].set_ylabel(f"{result.run.terms.gradient} norm")
    log_axes(panels[1], "y")
    if clipped:
        plot(panels[2], "clip_rate", "rate", BLUE)
        plot(panels[2], "clip_severity", "severity", ORANGE, "--")
        panels[2].set(ylabel="share clipped", ylim=(-0.02, 1.02))
        panels[2].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels[1:]:
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=1)
    return figure


def block_figure(blocks: list[BlockFigures], terms: Terms) -> Figure:
    """Norms and, with privacy, the clip rate and the signal to noise, block by block."""
    private = blocks[0].clip_rate is not None
    figure, panels = new_panels(1 + 2 * private, 1, height=4.4 if private else 2.0)
    numbers = np.arange(1, len(blocks) + 1)

    def column(key: str) -> Any:
        return np.array([getattr(block, key) for block in blocks], dtype=float)

    panels[0].plot(numbers, column("norm_p95"), "v", color=ORANGE, markersize=3, label="p95")
    panels[0].plot(numbers, column("norm_p50"), "o", color=BLUE, markersize=3, label="median")
    panels[0].set_ylabel(f"{terms.gradient} norm")
    log_axes(panels[0], "y")
    panels[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    if private:
        panels[1].bar(numbers, column("clip_rate"), color=BLUE)
        panels[1].set(ylabel="clip rate", ylim=(0, 1.02))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
        panels[2].bar(numbers, column("signal_to_noise"), color=GREEN)
        panels[2].set_ylabel("signal to noise")
    panels[-1].set_xlabel("block, as numbered in the table")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def spectra_figure(spectra: list[Spectrum]) -> Figure:
    """The singular values of some matrices' momentum, before and after orthogonalisation."""
    columns = min(len(spectra), _SPECTRA_IN_A_ROW)
    rows = math.ceil(len(spectra) / columns)
    figure, panels = new_panels(rows, columns, height=0.6 + 1.6 * rows, share_x=False)
    names = short_names([each.name for each in spectra])
    for panel, spectrum, name in zip(panels, spectra, names, strict=False):
        place = np.linspace(0, 1, len(spectrum.before))
        panel.plot(place, spectrum.before, "--", color=GREY, label="before")
        panel.plot(place, spectrum.after, color=BLUE, label="after")
        panel.set_title(name, fontsize=8)
        panel.set(ylim=(0, 1.05 * max(1, *spectrum.after)), xticks=[])
    for unused in panels[len(spectra) :]:
        unused.set_axis_off()
    figure.supxlabel("singular values, from the largest to the smallest", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def short_names(names: list[str]) -> list[str]:
    """Parameters' names without the path that they all begin with, or peft's and torch's ending."""
    paths = [name.split(".")[:-2] for name in names if "." in name]
    alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    shared = "".join(f"{parts[0]}." for parts in alike)
    return [n.removeprefix(shared).removesuffix(".weight").removesuffix(".default") for n in names]


_NEAR_THE_FLOOR = 5  # times the floor; from further off it would only flatten the curves
_OTHER_REPEATS = "#9a9a9a"


def threshold_section(result: Result) -> Iterator[Block]:
    """Where the threshold began and ended, and how it moved in each repeat."""
    if not (records := result.diagnostics.thresholds):
        return
    first, terms = records[0], result.run.terms
    yield Heading("Clipping threshold")
    chosen = ", which the histogram chose," if "threshold" in first.histograms else ""
    which = ", in the first repeat" if records[1:] else ""
    start, *_, end = first.clip_norm
    yield Text(f"It began at {start:.3g}{chosen} and ended at {end:.3g}{which}.")
    yield Plot(
        partial(history_figure, records, terms),
        f"The threshold, the loss and the share clipped, {terms.step} by {terms.step}",
        f"The threshold, on a log scale, {_expected(first.rule, result.run)}.",
        is_essential=True,
    )
    if first.histograms:
        yield Plot(
            partial(histogram_figure, records, terms),
            f"The noised histogram of the {terms.unit}s' votes",
            f"Each {terms.unit} votes for one bin and the tallest wins, which may be chance unless "
            "it stands above the dashed line.",
            is_essential=True,
        )


def _expected(rule: str, run: RunFacts) -> str:
    if loss := {"dp_lac": "public", "dp_clac": "noised"}.get(rule):
        return (
            f"should fall as the {loss} loss does; if it falls while that loss is level, it is "
            "following noise"
        )
    if rule == "quantile":
        share = 100 - 100 * run.training.threshold.quantile
        return f"should settle where {share:.3g}% of {run.terms.gradient}s are clipped"
    return (
        f"does not react to the {run.terms.gradient}s; if almost none is clipped, a lower one "
        "would add less noise"
    )


def history_figure(records: list[ThresholdHistory], terms: Terms) -> Figure:
    """The threshold, each loss that was measured, and the share clipped."""
    labels = {
        "clip_norm": "threshold",
        "public_loss": "public\nvalidation loss",
        "noised_loss": f"{terms.unit}s' loss,\nwith noise",
        "clipped_share": f"{terms.gradient}s\nclipped",
    }
    keys = [key for key in labels if any(record.curves()[key] for record in records)]
    figure, panels = new_panels(len(keys), 1, height=0.7 + 1.15 * len(keys))
    for panel, key in zip(panels, keys, strict=True):
        for repeat, record in enumerate(records):
            _trace(panel, record.curves()[key], repeat)
        panel.set_ylabel(labels[key])
        if key == "clipped_share":
            panel.set_ylim(-0.04, 1.04)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    for record in records:
        if record.floor and min(record.clip_norm) < _NEAR_THE_FLOOR * record.floor:
            panels[0].axhline(record.floor, color=ORANGE, linestyle="--", label="floor")
    low, high = panels[0].dataLim.intervaly
    panels[0].set_ylim(low / 1.5, high * 1.5)  # or a drift of a few percent would fill the panel
    log_axes(panels[0], "y")
    panels[-1].set_xlabel(terms.step)
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.align_ylabels()
    _legend(figure, panels[0], len(records))
    return figure


def histogram_figure(records: list[ThresholdHistory], terms: Terms) -> Figure:
    """The noised votes of each histogram, and the bin that won."""
    first = records[0]
    figure, panels = new_panels(1, len(first.histograms), height=2.4)
    places = np.log2(first.bins)
    for panel, subject in zip(panels, first.histograms, strict=True):
        votes = np.array([record.histograms[subject] for record in records])
        panel.bar(places, votes[0], color=BLUE, label="first repeat")
        for other in votes[1:]:
            panel.plot(places, other, ".", color=_OTHER_REPEATS, label="other repeats")
        chosen = (places[votes.argmax(1)], votes.max(1))
        panel.plot(*chosen, "o", color="black", fillstyle="none", markersize=8, label="chosen")
        clear, label = CLEAR_MODE * first.vote_noise_std, f"{CLEAR_MODE} deviations of noise"
        panel.axhline(clear, color=ORANGE, linestyle="--", label=label)
        panel.axhline(0, color=GREY, linewidth=0.6)
        step = 2 if len(panels) == 1 else 5
        panel.set_xticks(places[::step], [_power_of_two(each) for each in first.bins[::step]])
        panel.set_xlabel("starting threshold" if subject == "threshold" else "starting loss")
        panel.margins(y=0.1)
    panels[0].set_ylabel(f"{terms.unit}s' votes, with noise")
    _legend(figure, panels[0], len(records))
    return figure


def _trace(panel: Axes, points: dict[int, float], repeat: int) -> None:
    colour, label = (_OTHER_REPEATS, "other repeats") if repeat else (BLUE, "first repeat")
    marker = "." if len(points) <= 12 else ""  # so that a loss that is seldom measured looks it
    steps, values, layer = [*points], [*points.values()], 2 if repeat else 3
    panel.plot(steps, values, color=colour, marker=marker, linewidth=1, label=label, zorder=layer)


def _legend(figure: Figure, panel: Axes, repeats: int) -> None:
    """Each label once, and no word of repeats where there are none."""
    handles, labels = panel.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    first = entries.pop("first repeat")
    if entries := ({"first repeat": first} if repeats > 1 else {}) | entries:
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=len(entries))


def _power_of_two(value: float) -> str:
    return f"{value:g}" if value >= 1 else f"1/{1 / value:g}"
