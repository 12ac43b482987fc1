"""The calibration and precision-recall plots of a classifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.report.plotting import GREY, MARKERS, new_panels, shortened
from dplib.workloads.classification.results import ClassificationScores

_FAINT: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
_CROWDED, _ROOT_TICKS = 0.3, (0.01, 0.05, 0.15, 0.3, 0.6, 1)


def risks_figure(scores: ClassificationScores, labels: Mapping[str, str]) -> Figure:
    """Calibration, and beside it precision against recall where one class is of interest."""
    has_curve = bool(scores.precision_recall.get("model"))
    figure, panels = new_panels(1, 1 + has_curve, height=3.3, share_x=False)
    _calibration(panels[0], scores, labels)
    if has_curve:
        _precision_recall(panels[1], scores)
    for panel in panels:
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(
                PercentFormatter(1, decimals=0 if axis.get_view_interval()[1] > 0.1 else 1)
            )
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _calibration(panel: Axes, scores: ClassificationScores, labels: Mapping[str, str]) -> None:
    highest = 0.0
    for (method, bins), (colour, marker) in zip(scores.calibration.items(), MARKERS, strict=False):
        x, y, records = np.array([(b.predicted, b.observed, b.records) for b in bins]).T
        highest, look = max(highest, *x, *y), _weight(method)
        panel.plot(x, y, color=colour, marker=marker, markersize=4, label=labels[method], **look)
        if method == "model":
            panel.errorbar(x, y, 1.96 * np.sqrt(y * (1 - y) / records), fmt="none", elinewidth=0.8)
    top = min(1.15 * highest, 1.02) or 1
    panel.plot((0, top), (0, top), **_FAINT)
    panel.set(xlim=(0, top), ylim=(0, top))
    if len(scores.classes) == 2 and scores.rarest and top > _CROWDED:
        for axis in "xy":  # or most of the bins would crowd into one corner
            getattr(panel, f"set_{axis}scale")("function", functions=(_root, np.square))
            getattr(panel, f"set_{axis}ticks")([each for each in _ROOT_TICKS if each <= top])
    if scores.positive:
        name = shortened(scores.positive)
        panel.set(xlabel=f"predicted probability of {name}", ylabel="share that has that class")
    else:
        panel.set(
            xlabel="predicted probability of the likeliest class", ylabel="share that is right"
        )
        panel.set_box_aspect(0.7)


def _precision_recall(panel: Axes, scores: ClassificationScores) -> None:
    for (method, points), (colour, _) in zip(
        scores.precision_recall.items(), MARKERS, strict=False
    ):
        recalls, precisions = zip(*((each.recall, each.precision) for each in points), strict=True)
        panel.plot(recalls, precisions, color=colour, **_weight(method))
    assert scores.positive
    hits, true, flagged = scores.tally(scores.positive)
    panel.axhline(true / np.sum(scores.confusion), **_FAINT)
    if flagged:
        point = (hits / true, hits / flagged)
        panel.plot(*point, "k*", markersize=9, label="Its labels", zorder=4, clip_on=False)
    name = shortened(scores.positive)
    panel.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel=f"recall of {name}", ylabel="precision")


def _root(shares: Any) -> Any:
    return np.sign(shares) * np.sqrt(np.abs(shares))


def _weight(method: str) -> dict[str, Any]:
    """The model's line lies over the baselines'."""
    return {"linewidth": 1.8, "zorder": 3} if method == "model" else {"linewidth": 1, "alpha": 0.7}
