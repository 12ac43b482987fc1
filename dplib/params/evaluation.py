"""The settings of evaluation that workloads share. A change here does not train again."""

from typing import Annotated, Literal

from pydantic import Field

from dplib.params.fields import Count, Positive, Seed, Settings

CountOrZero = Count | Literal[0]  # 0 turns an analysis off
Several = Annotated[Count, Field(ge=2)]


class GroupSettings(Settings):
    """How groups are compared."""

    least_units: Several = 20
    gradient_units: CountOrZero = 64


class TextGroupSettings(GroupSettings):
    """Few gradients, since each is a pass through a language model."""

    gradient_units: CountOrZero = 8


class AttackSettings(Settings):
    """Projected gradient ascent in l-infinity. The defaults suit pixels in [0, 1]."""

    records: CountOrZero = 250
    radius: Positive = 4 / 255
    steps: Count = 20
    restarts: Count = 1


class EvaluationSettings(Settings):
    """What the `evaluation` block of every workload has."""

    seed: Seed = 0
    fairness: GroupSettings = GroupSettings()
