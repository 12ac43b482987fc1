"""Plots of a model's blocks: each hidden matrix, and all its other parameters together."""

import math
from itertools import takewhile
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dplib.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    log_axes,
    new_panels,
)
from dplib.report.terms import Terms

_SPECTRA_IN_A_ROW = 3


def block_figure(blocks: list[dict[str, Any]], terms: Terms) -> Figure:
    """Norms and, with privacy, the clip rate and the signal to noise, block by block."""
    private = blocks[0]["clip_rate"] is not None
    figure, panels = new_panels(1 + 2 * private, 1, height=4.4 if private else 2.0)
    numbers = np.arange(1, len(blocks) + 1)

    def column(key: str) -> Any:
        return np.array([block[key] for block in blocks], dtype=float)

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


def spectra_figure(spectra: list[dict[str, Any]]) -> Figure:
    """The singular values of some matrices' momentum, before and after orthogonalisation."""
    columns = min(len(spectra), _SPECTRA_IN_A_ROW)
    rows = math.ceil(len(spectra) / columns)
    figure, panels = new_panels(rows, columns, height=0.6 + 1.6 * rows, share_x=False)
    names = short_names([each["name"] for each in spectra])
    for panel, spectrum, name in zip(panels, spectra, names, strict=False):
        place = np.linspace(0, 1, len(spectrum["before"]))
        panel.plot(place, spectrum["before"], "--", color=GREY, label="before")
        panel.plot(place, spectrum["after"], color=BLUE, label="after")
        panel.set_title(name, fontsize=8)
        panel.set(ylim=(0, 1.05 * max(1, *spectrum["after"])), xticks=[])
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
