"""What the `diagnose` stage writes of a training's gradients. It is exact, and not for release."""

from collections.abc import Iterable

from pydantic import BaseModel

from dplib.results.metrics import Metric

# The figures of a training about which a claim can be made, beside those of its evaluation.
GRADIENT_METRICS = {
    each.key: each
    for each in (
        Metric("total_norm_p99", "Gradient norm, p99"),
        Metric("conditioning_norm_p99", "Conditioning layers' gradient norm, p99"),
        Metric("clip_rate", "Clip rate", is_share=True),
    )
}


class Tail(BaseModel):
    """Gradient norms, and the share of gradients above each."""

    norm: list[float]
    share: list[float]


class BlockFigures(BaseModel):
    """One hidden matrix, or all other parameters, in the second half of training."""

    name: str
    norm_p50: float | None  # of a unit's gradient before clipping, to within 2.2%
    norm_p95: float | None
    clip_rate: float | None
    signal_to_noise: float | None  # the mean norm of the clipped sum over that of its noise


class Spectrum(BaseModel):
    """The singular values of a matrix's momentum, and what Muon makes of each."""

    name: str
    before: list[float]
    after: list[float]


class Blocks(BaseModel):
    """blocks.json."""

    blocks: list[BlockFigures] = []
    spectra: list[Spectrum] = []


class ThresholdHistory(BaseModel):
    """An entry of thresholds.json: how one repeat's clipping threshold moved."""

    rule: str
    clip_norm: list[float]  # this and the two losses have a value before the first step too
    public_loss: list[float | None]
    noised_loss: list[float | None]
    clipped_share: list[float | None]
    floor: float | None
    bins: list[float]
    histograms: dict[str, list[float]]  # the noised votes for "threshold" and for "loss"
    vote_noise_std: float
    warnings: list[str] = []

    def curves(self) -> dict[str, dict[int, float]]:
        """Each quantity by the number of steps taken, wherever it is known."""
        numbered: dict[str, Iterable[tuple[int, float | None]]] = {
            "clip_norm": enumerate(self.clip_norm),
            "public_loss": enumerate(self.public_loss),
            "noised_loss": enumerate(self.noised_loss),
            "clipped_share": enumerate(self.clipped_share, 1),
        }
        return {
            name: {step: value for step, value in points if value is not None}
            for name, points in numbered.items()
        }


class Diagnostics(BaseModel):
    """Each field is the file of that name in out/diagnose/NAME."""

    gradients: dict[str, float]  # the loss, the clipping, and quantiles of each part's norms
    curves: list[dict[str, float]]  # the same figures over training, each with its "step"
    tails: dict[str, Tail]  # by part of the model
    blocks: Blocks
    thresholds: list[ThresholdHistory]  # none if the threshold was given, in a central training

    def of_repeat(self, key: str, repeat: int) -> float | None:
        """One of the `GRADIENT_METRICS` of a repeated training."""
        return self.gradients.get(repeat_key(key, repeat))


def repeat_key(key: str, repeat: int) -> str:
    """Where gradients.json has one repeat's figure, counting from 0. Its other keys pool them."""
    return f"repeat_{repeat + 1}/{key}"
