"""The settings of a training that every workload shares: its privacy, optimiser and runtime."""

import re
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from dplib.params.adaptive_clipping import RuleName, Threshold, ThresholdOrName
from dplib.params.federated import FEDERATED_AVERAGING, Federated
from dplib.params.fields import Count, Decay, NonNegative, OrNone, Positive, Probability, Settings


class Privacy(Settings):
    """What one training may cost: an epsilon to calibrate the noise to, or the noise itself."""

    epsilon: Positive | None = None
    noise_multiplier: Positive | None = None
    delta: Probability

    @model_validator(mode="after")
    def _sets_the_noise_once(self) -> Self:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either epsilon or noise_multiplier, and not both")
        return self


def _read_privacy(given: Any) -> Any:
    # Only the word turns privacy off: a key left empty by accident must not.
    if isinstance(given, str) and given.lower() == "none":
        return None
    if not isinstance(given, dict | Privacy):
        raise ValueError("should be like {epsilon: 3, delta: 1.0e-6}, or the word none")
    return given


def _write_privacy(privacy: Privacy | None) -> Any:
    return privacy.model_dump(exclude_none=True) if privacy else "none"


PrivacyOrNone = Annotated[
    Privacy | None, BeforeValidator(_read_privacy), PlainSerializer(_write_privacy)
]


class Muon(Settings):
    """The options of `muon` and `muon_bc`. The defaults are those of the DP-Muon paper."""

    polynomial: Literal["taylor", "jordan"] = "taylor"
    degree: Annotated[Count, Field(le=2)] = 2
    iterations: Count = 5
    momentum: Decay = 0.95
    nesterov: bool = False
    normalization: Literal["capped", "plain"] = "capped"
    shape_scaling: Literal["none", "original", "match_rms_adamw"] = "none"
    probes: Count = 1
    probe_scale: Literal["accumulated", "fresh"] = "accumulated"
    adam_learning_rate: Positive | None = None


def read_number_or_auto(given: Any) -> float | Literal["auto"]:
    """A finite number above 0, or the word."""
    if isinstance(given, str) and given.lower() == "auto":
        return "auto"
    try:
        return _FINITE.validate_python(given)
    except ValidationError:
        raise ValueError(f"is {given!r}; it should be a number above 0, or auto") from None


_FINITE = TypeAdapter(Positive, config=ConfigDict(allow_inf_nan=False))
_FOLLOWS_THE_OPTIMIZER = cast(Any, None)


class Training(Settings):
    """The optimisation. A change here trains again, and spends budget."""

    steps: Count = 200
    batch_size: Count = 128
    clip_norm: Annotated[float | Literal["auto"], PlainValidator(read_number_or_auto)] = 0.5
    threshold: ThresholdOrName = Threshold()
    clipping: Literal["flat", "per_matrix", "automatic"] = _FOLLOWS_THE_OPTIMIZER
    keep_clipping: bool = False
    freeze: Annotated[Literal["smallest", "largest"] | None, OrNone] = None
    optimizer: Literal["sgd", "adam", "adam_bc", "muon", "muon_bc"] = "adam"
    learning_rate: Positive = 0.01
    schedule: Literal["trapezoid", "warm_up", "constant"] = "trapezoid"
    momentum: Decay = 0.9
    weight_decay: NonNegative = 0.0
    variance_floor: Positive = 0.1
    muon: Muon = Muon()
    ema: Decay = 0.95

    @property
    def uses_muon(self) -> bool:
        """Whether the hidden matrices are orthogonalised."""
        return self.optimizer in ("muon", "muon_bc")

    def rule(self, has_public: bool) -> RuleName:
        """The threshold's rule: the one named, or else the best that the data allows."""
        if self.threshold.rule or self.clip_norm != "auto":
            return self.threshold.rule or "fixed"
        return "dp_lac" if has_public else "dp_clac"

    def serving(self, clients: Federated | None) -> Self:
        """These settings with the defaults of a federated server, if there are clients."""
        if clients is None:
            return self
        averaging = FEDERATED_AVERAGING if self.optimizer == "sgd" else {}
        # No one number suits updates, whose size follows the local rate.
        return self.with_defaults(clip_norm="auto", **averaging)

    @property
    def has_unread_options(self) -> bool:
        """Whether `threshold` sets options, and leaves the rule to be `fixed`."""
        has_options = self.threshold != Threshold()
        return has_options and not self.threshold.rule and self.clip_norm != "auto"

    @model_validator(mode="after")
    def _resolve_clipping(self) -> Self:
        is_other = "clipping" in self.model_fields_set and self.clipping != "automatic"
        if self.threshold.rule == "automatic" and is_other:
            raise ValueError("the rule `automatic` is a way of clipping; set `clipping` to it too")
        if self.clipping is _FOLLOWS_THE_OPTIMIZER:
            # Past pydantic, which would count the key among those that the user set.
            vars(self)["clipping"] = "per_matrix" if self.uses_muon else "flat"
        if self.threshold.rule == "automatic":
            vars(self)["clipping"] = "automatic"
        return self


_OPTIMISATION = {"steps", "batch_size", "optimizer", "learning_rate", "schedule", "momentum", "ema"}


class Pretraining(Settings):
    """A training without noise on public or simulated records, before the private one."""

    steps: Count | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None

    def like(self, training: Training, **others: Any) -> Training:
        """The whole settings. A key that is left out is as in `others`, or else in `training`."""
        shared = training.model_dump(include=_OPTIMISATION)
        return Training(**shared | others | self.model_dump(exclude_none=True))


def _check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name.lower()):
        raise ValueError(f"{name!r} is not a device; use auto, cpu, cuda, or the like of cuda:1")
    return name.lower()


class Runtime(Settings):
    """Where and in what pieces a step is computed. A change here does not train again."""

    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    microbatch_size: Count = 1024
    autocast: bool = False
    processes: Annotated[Count, Field(le=64)] = 1
