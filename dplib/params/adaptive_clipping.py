"""How the clipping threshold moves during a training."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dplib.params.fields import Count, Positive, Probability, Settings

RuleName = Literal["fixed", "dp_lac", "dp_clac", "quantile", "dynamic", "automatic"]
NO_RULE = "`threshold` has options, but no rule reads them; name its `rule`"
_Share = Annotated[Positive, Field(le=1)]

LEAST_LOSS = 1e-3  # that DP-CLAC can tell from zero


class Threshold(Settings):
    """A rule and its options. Each rule reads its own, so the arms of a study can share a block."""

    rule: RuleName | None = None
    floor: _Share = 0.01
    ratchet: bool | None = None
    validation_units: Count | None = None
    loss_share: Probability = 1 / 3
    quantile: Probability = 0.5
    quantile_rate: _Share = 0.2
    clip_decay: _Share = 0.3
    noise_decay: Annotated[_Share, Field(ge=0.1)] = 0.8


def needs_public_records(remedy: str) -> str:
    """Why DP-LAC is refused, and what to do."""
    return (
        "dp_lac reads a validation loss without noise, so its validation set must be declared "
        f"public: {remedy}. Without such records use the rule dp_clac, which pays for a noised "
        "loss from the budget"
    )


def as_block(given: Any) -> Any:
    """A rule's name alone, spelt out."""
    return {"rule": given} if isinstance(given, str) else given


ThresholdOrName = Annotated[Threshold, BeforeValidator(as_block)]
