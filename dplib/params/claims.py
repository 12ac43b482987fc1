"""The block `claims`: what one experiment is said to gain over another, fixed before the run."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import PlainSerializer, PlainValidator, StringConstraints

from dplib.params.experiments import Experiment
from dplib.params.fields import Name, Settings, suggest
from dplib.results.diagnostics import GRADIENT_METRICS


class Change(NamedTuple):
    """A difference in a metric, as it is or in percent of the control's figure."""

    size: float
    is_relative: bool


def _parse_change(given: Any) -> Change:
    text = str(given).strip().replace("\N{MINUS SIGN}", "-")
    with suppress(ValueError):
        if math.isfinite(size := float(text.removesuffix("%"))) and size:
            return Change(size, text.endswith("%"))
    raise ValueError(
        f"{given!r} is not a change; write a difference other than zero, like 0.05 for five "
        "points more, or a share of the control's figure, like -8%"
    )


class Claim(Settings):
    """`arm` is said to differ from `control` by `change` in `metric`."""

    arm: Name
    control: Name
    metric: Annotated[str, StringConstraints(to_lower=True)]
    change: Annotated[
        Change,
        PlainValidator(_parse_change),
        PlainSerializer(lambda change: f"{change.size}%" if change.is_relative else change.size),
    ]
    long_tail: bool = False  # whether the figure is that of the hardest tenth, less the rest's

    def check(self, experiments: Mapping[str, Experiment]) -> None:
        """Refuse a claim that could not be judged, before anything is trained for it."""
        for name in (self.arm, self.control):
            if name not in experiments:
                raise ValueError(
                    f"there is no experiment {name!r}; {suggest(name, [*experiments])}"
                )
            if self.metric not in (metrics := experiments[name].metrics | GRADIENT_METRICS):
                remedy = suggest(self.metric, [*metrics])
                raise ValueError(f"{name} has no metric {self.metric!r}; {remedy}")
        if self.arm == self.control:
            raise ValueError("`arm` and `control` are one experiment; name two")
        arm, control = experiments[self.arm], experiments[self.control]
        if not arm.repeats == control.repeats > 1:
            raise ValueError(
                f"an interval needs pairs of trainings; give {self.arm} and {self.control} the "
                "same `repeats`, of at least 2"
            )
        size, is_relative = self.change
        if metrics[self.metric].is_share and not is_relative and abs(size) > 1:
            raise ValueError(f"{self.metric} is a share of 1; write five points as 0.05")
