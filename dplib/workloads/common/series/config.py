"""The settings that workloads on series share: DP-aware AdaLN-Zero and groups."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from dplib.params.experiments import GroupSettings, Several
from dplib.params.fields import OrNone, Settings
from dplib.params.training import read_number_or_auto

QUANTITIES = ("condition", "gamma", "beta", "alpha")
TIGHTNESS = {"loose": 1.0, "medium": 0.9, "tight": 0.75, "too_tight": 0.5}

Operator = Literal["tanh", "hard_clamp", "clamp_ste", "soft_clamp_band"]
_LEAST, _MOST = 1e-12, 1e12  # the operators square a limit in float32


def _read_limit(given: Any) -> float | Literal["auto"]:
    limit = read_number_or_auto(given)
    if limit != "auto" and not _LEAST <= limit <= _MOST:
        raise ValueError(f"is {limit:g}; it should be from {_LEAST:g} to {_MOST:g}, or none")
    return limit


_Number = Annotated[float | Literal["auto"], PlainValidator(_read_limit)]
Limit = Annotated[_Number | None, OrNone]


class Bounds(Settings):
    """The limits of an `AdaLNZero` block. They do not change epsilon. `None` leaves one free.

    Args:
        condition: The largest norm of the conditioning vector.
        gamma, beta, alpha: The largest size of the scale, the shift and the gate.
        operator: The function that applies those three limits.
        tightness: In params.yaml a limit may be `auto`. It is then the multiple that this names of
            its p99 in a run without bounds.

    Example:
        >>> Bounds(gamma=0.5, alpha=None).gamma
        0.5
    """

    condition: Limit = 2.0
    gamma: Limit = 1.0
    beta: Limit = 1.0
    alpha: Limit = 1.0
    operator: Operator = "tanh"
    tightness: Literal["loose", "medium", "tight", "too_tight"] = "medium"

    @property
    def is_calibrated(self) -> bool:
        """Whether any limit is `auto`."""
        return any(getattr(self, name) == "auto" for name in QUANTITIES)


class CalibratedBounds(Bounds):
    """The paper does not publish its limits, only how it found them."""

    condition: Limit = "auto"
    gamma: Limit = "auto"
    beta: Limit = "auto"
    alpha: Limit = "auto"


class SeriesGroupSettings(GroupSettings):
    """Few units make a group, since each has many windows."""

    least_units: Several = 10
