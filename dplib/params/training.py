"""The training settings that all workloads share: privacy, optimiser, clients, runtime."""

import re
from typing import Annotated, Any, Literal, Self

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

from dplib.params.fields import (
    Count,
    Decay,
    NonNegative,
    OrNone,
    Positive,
    Probability,
    Settings,
    unless_set,
)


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


# The defaults of a server that runs `sgd`: it adds the mean update as it is.
FEDERATED_AVERAGING = {"learning_rate": 1.0, "schedule": "constant", "momentum": 0.0, "ema": 0.0}

_OF_THE_SERVER = {
    "rounds": "steps",
    "cohort": "batch_size",
    "cohort_size": "batch_size",
    "sample_rate": "batch_size",
    "server_learning_rate": "learning_rate",
    "server_optimizer": "optimizer",
    "clip_norm": "clip_norm",
}


class Federated(Settings):
    """Who the clients are, and what each does with the model that it receives."""

    local_learning_rate: Positive = 0.1
    local_steps: Count | None = None
    local_epochs: Count | None = None
    local_batch_size: Count | None = None
    clients: Annotated[Count, Field(le=10**7)] | None = None
    dirichlet_alpha: Annotated[Positive, Field(ge=0.01)] = 1.0
    records_per_client: Count | None = None

    @property
    def is_one_gradient(self) -> bool:
        """Whether a client's update is a multiple of the gradient over all its rows."""
        return not self.local_batch_size and (self.local_steps or self.local_epochs or 1) == 1

    @model_validator(mode="before")
    @classmethod
    def _points_to_the_server(cls, given: Any) -> Any:
        for key in _OF_THE_SERVER.keys() & given if isinstance(given, dict) else ():
            raise ValueError(f"{key!r} belongs to the server; set `training.{_OF_THE_SERVER[key]}`")
        return given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.local_steps and self.local_epochs:
            raise ValueError("give either local_steps or local_epochs, and not both")
        if not self.clients and (self.records_per_client or self.dirichlet_alpha != 1):
            raise ValueError("dirichlet_alpha and records_per_client shape a split; add `clients`")
        return self


RuleName = Literal["fixed", "dp_lac", "dp_clac", "quantile", "dynamic", "automatic"]
NO_RULE = "`threshold` has options, but no rule reads them; name its `rule`"
_Share = Annotated[Positive, Field(le=1)]

LEAST_LOSS = 1e-3  # that DP-CLAC can tell from zero


class Threshold(Settings):
    """A rule and its options. Each rule reads its own, so the arms of a study can share a block."""

    rule: RuleName | None = None
    floor: _Share = 0.01
    ratchet: bool | None = None
    # Left out of every dump at its default, since paid models are found by those dumps.
    noise_limit: Annotated[Annotated[Positive, Field(gt=1)] | None, OrNone] = unless_set(3.0)
    validation_units: Count | None = None
    loss_share: Probability = 1 / 3
    quantile: Probability = 0.5
    quantile_rate: _Share = 0.2
    clip_decay: _Share = 0.3
    noise_decay: Annotated[_Share, Field(ge=0.1)] = 0.8


def needs_public_records(remedy: str) -> str:
    """Return the message that refuses DP-LAC without public records."""
    return (
        "dp_lac reads a validation loss without noise, so its validation set must be declared "
        f"public: {remedy}. Without such records use the rule dp_clac, which pays for a noised "
        "loss from the budget"
    )


def as_block(given: Any) -> Any:
    """Expand a rule's name into a block of settings."""
    return {"rule": given} if isinstance(given, str) else given


ThresholdOrName = Annotated[Threshold, BeforeValidator(as_block)]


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
    """Read a finite number above 0, or the word auto."""
    if isinstance(given, str) and given.lower() == "auto":
        return "auto"
    try:
        return _FINITE.validate_python(given)
    except ValidationError:
        raise ValueError(f"is {given!r}; it should be a number above 0, or auto") from None


_FINITE = TypeAdapter(Positive, config=ConfigDict(allow_inf_nan=False))


class Training(Settings):
    """The optimisation. A change here trains again, and spends budget."""

    steps: Count = 200
    batch_size: Count = 128
    clip_norm: Annotated[float | Literal["auto"], PlainValidator(read_number_or_auto)] = 0.5
    threshold: ThresholdOrName = Threshold()
    clipping: Literal["flat", "per_matrix", "automatic"] = "flat"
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

    def with_earlier_clipping(self) -> Self:
        """These settings as dplib 0.1 read them, where Muon clipped each matrix by default."""
        is_apart = self.uses_muon and self.clipping == "flat"
        return self.with_defaults(clipping="per_matrix") if is_apart else self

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
        if self.threshold.rule == "automatic":
            # Past pydantic, which would count the key among those that the user set.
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
        whole = Training(**shared | others | self.model_dump(exclude_none=True))
        # These settings are in the config by which a paid model is found, so their defaults stay.
        return whole.with_earlier_clipping()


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
