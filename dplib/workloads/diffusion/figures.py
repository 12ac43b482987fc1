"""Forecasts drawn as fans, beside the readings."""

import numpy as np
from matplotlib.figure import Figure

from dplib.report.plotting import BLUE, new_panels
from dplib.workloads.diffusion.results import Fans

_BANDS = [("q05", "q95", 0.15, "90% interval"), ("q25", "q75", 0.35, "50% interval")]


def fan_figure(fans: Fans) -> Figure:
    """A panel for each fan."""
    figure, panels = new_panels(len(fans.fans), 1, height=1.45 * len(fans.fans) + 0.7)
    for panel, fan in zip(panels, fans.fans, strict=True):
        curve = {key: np.array(values, dtype=float) for key, values in fan if key != "label"}
        past = np.arange(1 - len(curve["history"]), 1) * fans.step_hours
        future = np.arange(1, len(curve["truth"]) + 1) * fans.step_hours
        for low, high, shade, label in _BANDS:
            edges = (curve[low], curve[high])
            panel.fill_between(future, *edges, color=BLUE, alpha=shade, linewidth=0, label=label)
        readings = np.append(curve["history"], curve["truth"])
        panel.plot(
            np.append(past, future), readings, color="black", linewidth=0.9, label="readings"
        )
        panel.plot(future, curve["mean"], color=BLUE, label="forecast mean")
        panel.set_ylabel(fan.label)
    panels[-1].set_xlabel("hours from the start of the forecast")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
