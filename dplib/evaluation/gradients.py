"""How long the tails of the per-unit gradient norms were, and what clipping did to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dplib.results.diagnostics import Tail

Columns = Mapping[str, NDArray[Any]]

_QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
_MOST_CURVE_POINTS = 100


def norms_by_part(history: Columns) -> dict[str, NDArray[np.float64]]:
    """The norm before clipping, of the whole gradient and of each part of the model."""
    parts = {name[5:]: history[name] for name in sorted(history) if name.startswith("norm/")}
    total = np.sqrt(sum(norms**2 for norms in parts.values()))
    return {"total": total} | (parts if len(parts) > 1 else {})


def summarize(history: Columns, clip_norm: float | None) -> dict[str, float]:
    """The mean loss, quantiles of each norm, and clipping, over the entries of `history`.

    The clip rate is the share of units whose gradient was shortened, in any block. The severity is
    the mean share of its norm that a gradient lost; one that was lengthened lost nothing.
    """
    parts = norms_by_part(history)
    finite = np.isfinite(parts["total"]) & np.isfinite(history["loss"])
    if not finite.any():
        return {}
    figures = {"loss": history["loss"][finite].mean(), "non_finite_rate": 1 - finite.mean()}
    for part, norms in parts.items():
        quantiles = np.quantile(norms[finite], [*_QUANTILES.values()])
        figures |= {f"{part}_norm_{name}": q for name, q in zip(_QUANTILES, quantiles, strict=True)}
    if clip_norm:
        flat = 1 / np.maximum(parts["total"] / clip_norm, 1)  # for a history without the column
        lost = 1 - np.minimum(history.get("kept", flat)[finite], 1)
        figures |= {"clip_rate": (lost > 0).mean(), "clip_severity": lost.mean()}
    return {name: float(figure) for name, figure in figures.items()}


def curves(history: Columns, clip_norm: float | None) -> list[dict[str, float]]:
    """`summarize` over training, in spans of steps. Each point bears its span's last step."""
    steps = history["step"]
    if not len(steps):
        return []
    span = int(steps.max()) // _MOST_CURVE_POINTS + 1
    edges = np.flatnonzero(np.diff(steps // span)) + 1
    points = []
    for rows in np.split(np.arange(len(steps)), edges):
        if figures := summarize({name: history[name][rows] for name in history}, clip_norm):
            points.append({"step": int(steps[rows[-1]]) + 1} | figures)
    return points


def survival(history: Columns) -> dict[str, Tail]:
    """For each part, norms and the share of gradients above each, evenly on a log scale."""
    tails = {}
    for part, norms in norms_by_part(history).items():
        if len(finite := norms[np.isfinite(norms)]):
            shares = np.geomspace(0.99, 1 / len(finite), 60)
            tails[part] = Tail(norm=np.quantile(finite, 1 - shares).tolist(), share=[*shares])
    return tails
