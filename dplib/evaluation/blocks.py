"""What clipping, noise and orthogonalisation did to each block of a model. Not for release."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dplib.results.diagnostics import BlockFigures, Blocks, Spectrum

Arrays = Mapping[str, NDArray[Any]]


def summarize_blocks(arrays: Arrays) -> Blocks:
    """The figures in blocks.safetensors. One that was never measured is None."""
    blocks = [_block(arrays, *each) for each in enumerate(_names(arrays, "blocks"))]
    spectra = []
    for index, name in enumerate(_names(arrays, "spectra")):
        before, after = arrays[f"spectra/{index}"].tolist()
        spectra.append(Spectrum(name=name, before=before, after=after))
    return Blocks(blocks=blocks, spectra=spectra)


def _block(arrays: Arrays, index: int, name: str) -> BlockFigures:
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


def _names(arrays: Arrays, part: str) -> list[str]:
    encoded = arrays.get(f"{part}/names")
    return [] if encoded is None else encoded.tobytes().decode().split("\n")
