"""What a training's gradients were like: their tails, their blocks and the clipping threshold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dplib.params.training import LEAST_LOSS
from dplib.results.diagnostics import BlockFigures, Blocks, Spectrum, Tail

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


def summarize_blocks(arrays: Columns) -> Blocks:
    """The figures in blocks.safetensors. One that was never measured is None."""
    blocks = [_block(arrays, *each) for each in enumerate(_names(arrays, "blocks"))]
    spectra = []
    for index, name in enumerate(_names(arrays, "spectra")):
        before, after = arrays[f"spectra/{index}"].tolist()
        spectra.append(Spectrum(name=name, before=before, after=after))
    return Blocks(blocks=blocks, spectra=spectra)


def _block(arrays: Columns, index: int, name: str) -> BlockFigures:
    counts, edges = arrays["blocks/counts"][index], arrays["blocks/edges"]
    steps = arrays["blocks/noised_steps"].item()
    return BlockFigures(
        name=name,
        norm_p50=_quantile(counts, edges, 0.5),
        norm_p95=_quantile(counts, edges, 0.95),
        clip_rate=_mean(arrays["blocks/clipped"][index], counts.sum()) if steps else None,
        signal_to_noise=_mean(arrays["blocks/signal_to_noise"][index], steps),
    )


def _quantile(counts: NDArray[Any], edges: NDArray[Any], share: float) -> float | None:
    """The middle of the quantile's bin. The open bins at the ends stand for 0 and the last edge."""
    if not counts.any():
        return None
    middles = [0, *np.sqrt(edges[:-1] * edges[1:]), edges[-1]]
    return float(middles[np.searchsorted(counts.cumsum(), share * counts.sum())])


def _mean(total: float, count: int) -> float | None:
    return float(total / count) if count and math.isfinite(total) else None


def _names(arrays: Columns, part: str) -> list[str]:
    encoded = arrays.get(f"{part}/names")
    return [] if encoded is None else encoded.tobytes().decode().split("\n")


CLEAR_MODE = 4  # deviations of the noise


def threshold_warnings(record: Mapping[str, Any]) -> list[str]:
    """What went wrong, judged from public and noised figures alone."""
    warnings = []
    for survey, votes in record["histograms"].items():
        top, noise = int(np.argmax(votes)), record["vote_noise_std"]
        if votes[top] < CLEAR_MODE * noise:
            warnings.append(
                f"the {survey} histogram's top bin has {votes[top]:.1f} votes, against noise of "
                f"{noise:.2g}, so its value of {record['bins'][top]:g} may be chance; raise "
                "`training.batch_size`"
            )
        elif top in (0, len(votes) - 1):
            rescaled = (
                "the local learning rate or the loss" if survey == "threshold" else "the loss"
            )
            warnings.append(
                f"the {survey} histogram peaks in its end bin, {record['bins'][top]:g}, and the "
                f"right value may lie beyond; rescale {rescaled}"
            )
    read = {"dp_lac": record["public_loss"], "dp_clac": record["noised_loss"][:-1]}
    if any(loss is None or loss <= LEAST_LOSS for loss in read.get(record["rule"], ())):
        warnings.append(
            "the loss reached zero or was not finite, so its ratios say nothing of the threshold; "
            "for a loss that can be negative, or for few units in a step, use the rule `quantile`"
        )
    floor = record["floor"]
    if floor and floor < record["clip_norm"][0] and floor in record["clip_norm"]:
        warnings.append(
            f"the threshold hit its floor of {floor:.3g} after {record['clip_norm'].index(floor)} "
            "updates. Unless the loss fell as far, noise in the loss drove it there; set "
            "`training.threshold.ratchet: false`, or raise `training.batch_size`"
        )
    return warnings


def clipped_share(history: Columns, steps: int) -> list[float | None]:
    """For each step, the share of its units that were shortened. It is exact, and private."""
    units = np.bincount(history["step"], minlength=steps)
    shortened = np.bincount(history["step"], ~(history["kept"] >= 1), minlength=steps)
    return [
        float(some / all_) if all_ else None for some, all_ in zip(shortened, units, strict=True)
    ]
