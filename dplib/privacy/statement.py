"""The privacy statement: what ran, its epsilon, the deltas that it may have, and its ancestors."""

import math
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Self
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dplib.errors import InputError
from dplib.privacy.accounting import GaussianSteps, Guarantee, account, round_up

FORMAT_VERSION = 2
SCHEMA = "schema: "  # begins the `statistic` of each entry that paid for a data set's settings
CHECK = "held-out: "  # begins that of a sum over the held-out units, on which a decision rests
TRIALS = "search: trials"  # the `statistic` of the steps of all a search's trials
SCORES = f"{CHECK}search"  # and that of their scores
SPAN = "span of "  # begins the unit of a single series
# A release of format 1 may have a caveat that begins so. Such a model is now withheld instead.
UNCONFIRMED = "Settings that were read from the data without noise"
NOT_COVERED = (
    "Other models and figures from the same data: their costs add to this one.",
    "Choices made after seeing runs without privacy, or the exact metrics of the workspace.",
    "The series or records that are later given to the model as input.",
    "What can be learnt about anyone from patterns that many units share.",
)

SIMULATED_CLIENT = {"unit": "client"}  # who is protected, where public records were dealt out
PUBLIC_RECORDS = "The records that were declared public, which the training read without noise."
SHARED_COVARIATES = "The covariates that all units share, which the training read without noise."
VALIDATED = (
    "That the data passed validation, and whether it differed from the last training's when its "
    "settings were changed, or when this model was first judged."
)
CHANGED_IDS = "A unit whose id changes from one export to the next, and which so counts as two."
GATED = "That this model was released at all: it passed gates on exact held-out metrics."
PUBLIC_START = "The release that the training started from, whose data was declared public."
OTHER_PEOPLE = (
    "The people behind the earlier trainings in `unrelated`, who were declared to be others: "
    "those trainings' own epsilons cover them."
)
TRUSTED_SERVER = "The server, which is trusted: it sees each client's update before the noise."
RECURRING = "Whatever recurs or lasts beyond one span, such as a habit, or whose series this is."

_Positive = Annotated[float, Field(gt=0)]
_TAIL = 9.1  # deviations: the largest draw of `SecretStream`


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Gaussian(_Record):
    """Training, or one statistic: clipped sums over Poisson samples of the units, with noise."""

    kind: Literal["gaussian"] = "gaussian"
    sample_rate: float
    noise_multiplier: float  # the noise over the most that one unit can move a step's sums
    steps: int
    clip_norm: _Positive | None  # None where a rule found or moved it
    statistic: str | None = None  # what was summed, if not the updates of training
    # The chance that a value of one unit alone is shown. It comes out of the stated delta.
    threshold_delta: Annotated[float, Field(ge=0, lt=1, exclude_if=lambda delta: not delta)] = 0.0

    @property
    def cost(self) -> GaussianSteps:
        """The fields of this entry that decide epsilon."""
        return GaussianSteps(self.sample_rate, self.noise_multiplier, self.steps)


class Laplace(_Record):
    """Published metrics or a count: integers with discrete Laplace noise, at no cost in delta."""

    kind: Literal["laplace"] = "laplace"
    epsilon: _Positive
    statistic: Annotated[str | None, Field(exclude_if=lambda name: not name)] = None


Mechanism = Annotated[Gaussian | Laplace, Field(discriminator="kind")]


class Federation(_Record):
    """How far a federated training's guarantee goes."""

    server: Literal["trusted"] = "trusted"  # it sees each client's update before the noise
    simulated_clients: int | None = None  # given where public records were dealt out among them


class Spend(_Record):
    """What runs on one data set cost together."""

    epsilon: float = 0.0
    delta: float = 0.0
    runs: int = 0
    non_private_runs: int = 0
    per_record_runs: int = 0  # of `runs`, those that protected only a part of a unit, like a record


class NoisyMean(_Record):
    """A published metric: its mean over held-out units, each of which counts for at most `cap`."""

    value: float
    cap: float
    margin: float  # the noise moves the value by less than about this, 19 times in 20


class Trial(_Record):
    """One candidate of a search, and its trial's mean loss on the held-out units, with noise."""

    settings: dict[str, float | str]
    score: Annotated[float, Field(ge=0, le=1)]
    diverged: bool = False  # its weights were not finite, so it scores 1


class Choice(_Record):
    """What a search found. The final run had the settings of the trial with the lowest score."""

    chosen: dict[str, float | str]
    trials: tuple[Trial, ...]
    margin: float  # the noise moves a score by less than about this, 19 times in 20


class Price(_Record):
    """What one training cost."""

    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]


class Statement(_Record):
    """The contents of statement.json. Nothing in it is read from private data without noise.

    The release is (epsilon, delta)-DP for one `unit`, under the given `adjacency`.

    Attributes:
        mechanisms: Everything that was noised. Anyone can recompute epsilon from these entries.
        not_covered: What the guarantee leaves out, in sentences.

    Example:
        >>> steps = Gaussian(sample_rate=1, noise_multiplier=20, steps=100, clip_norm=1)
        >>> Statement.of([steps], delta=1e-5, unit="household").epsilon
        1.9931
    """

    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: uuid4().hex)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    epsilon: Annotated[float, Field(ge=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    unit: str
    windows_per_reading: int | None = None  # given where the unit is a window of one series
    adjacency: Literal["add_or_remove", "replace_span"] = "add_or_remove"
    span_hours: Annotated[int, Field(gt=0)] | None = None  # whose readings a neighbour replaces
    accountant: str
    mechanisms: Annotated[tuple[Mechanism, ...], Field(min_length=1)]
    # What let the model pass its gates and replace the last. No unit is in both these and training.
    decisions: Annotated[tuple[Gaussian, ...], Field(exclude_if=lambda each: not each)] = ()
    search: Annotated[Choice | None, Field(exclude_if=lambda search: not search)] = None
    threshold_rule: Literal["fixed", "dp_lac", "dp_clac", "quantile", "dynamic", "automatic"] = (
        "fixed"
    )
    histogram_steps: Annotated[int, Field(ge=0, le=2)] = 0  # the first steps, which noised votes
    federation: Federation | None = None
    population: int | None = None
    public_data: bool = False
    declared: tuple[str, ...] = ()  # the data's settings that its holder gave, and nothing paid for
    spent_before: Spend | None = None  # None where no ledger kept count
    metrics: dict[str, NoisyMean] | None = None
    not_covered: tuple[str, ...] = NOT_COVERED
    files: dict[str, str] = {}  # the SHA-256 of every other file of the release
    ancestors: tuple["Statement", ...] = ()  # earlier trainings of these weights, each taken alone
    own: Price | None = None  # of `mechanisms`, where `ancestors` add to epsilon and delta
    unrelated: tuple["Statement", ...] = ()  # those of public data or other people, which do not

    @model_validator(mode="after")
    def _chain_is_flat(self) -> Self:
        if self.ancestors and not self.own:
            raise ValueError("`ancestors` need `own`, the cost of the last training")
        if any(each.own or each.unrelated for each in (*self.ancestors, *self.unrelated)):
            raise ValueError("an earlier training lists others; each should be listed once, alone")
        return self

    @property
    def has_unconfirmed_settings(self) -> bool:
        """Whether the release holds settings from the data that nobody has declared public."""
        return any(caveat.startswith(UNCONFIRMED) for caveat in self.not_covered)

    def links(self) -> tuple["Statement", ...]:
        """Return each training that is counted in epsilon, as its own statement, oldest first."""
        alone: dict[str, Any] = {"ancestors": (), "own": None, "unrelated": (), "files": {}}
        return *self.ancestors, self.model_copy(update=alone | dict(self.own or {}))

    @model_validator(mode="after")
    def _fits_its_adjacency(self) -> Self:
        if (self.adjacency == "replace_span") != bool(self.span_hours):
            raise ValueError("the adjacency `replace_span` and `span_hours` go together")
        if self.span_hours and self.unit != span_unit(self.span_hours):
            raise ValueError("`unit` names another span than `span_hours`")
        if self.span_hours and not all(
            each.kind == "gaussian" and each.sample_rate == 1 and not each.statistic
            for each in self.mechanisms
        ):
            raise ValueError("only training steps without sampling are priced for a span")
        return self

    @classmethod
    def of(cls, mechanisms: Sequence[Gaussian | Laplace], delta: float, **facts: Any) -> Self:
        """The statement for `mechanisms`, with epsilon computed from them and from nothing else."""
        guarantee = worse_side(mechanisms, facts.get("decisions", ()), delta)._asdict()
        if facts.get("federation"):
            facts["not_covered"] = (*facts.get("not_covered", NOT_COVERED), TRUSTED_SERVER)
        return cls.model_validate({"mechanisms": mechanisms, "delta": delta, **facts, **guarantee})


def span_unit(hours: int) -> str:
    """The unit of a single series, as the statement and the ledger name it."""
    number, noun = (hours, "hour") if hours % 24 else (hours // 24, "day")
    return f"{SPAN}{number} {noun}{'s' * (number > 1)}"


def total_epsilon(mechanisms: Sequence[Gaussian | Laplace], delta: float) -> Guarantee:
    """Account the Gaussian entries together, and add each Laplace entry's epsilon.

    The Gaussian entries get the part of `delta` that the thresholds of votes leave over.
    """
    gaussians = [each.cost for each in mechanisms if isinstance(each, Gaussian)]
    pure = [each.epsilon for each in mechanisms if isinstance(each, Laplace)]
    if (left := exact_sum([delta, -threshold_delta(mechanisms)])) <= 0 < delta:
        raise InputError(f"delta is {delta:g}, and the thresholds of the schema alone take more")
    training = account(gaussians, left) if gaussians or not pure else Guarantee(0.0, "gaussian")
    return training._replace(epsilon=exact_sum([training.epsilon, *pure]))


def worse_side(
    mechanisms: Sequence[Gaussian | Laplace], decisions: Sequence[Gaussian], delta: float
) -> Guarantee:
    """The guarantee for the training units, or for the held-out ones if theirs is weaker."""
    sides = [mechanisms]
    if decisions:
        shared = (
            each
            for each in mechanisms
            if is_for_schema(each) or is_held_out(each) or isinstance(each, Laplace)
        )
        sides.append([*shared, *decisions])
    return max((total_epsilon(each, delta) for each in sides), key=lambda each: each.epsilon)


def threshold_delta(mechanisms: Sequence[Gaussian | Laplace]) -> float:
    """The delta that these entries have of their own."""
    return exact_sum([each.threshold_delta for each in mechanisms if isinstance(each, Gaussian)])


def is_for_schema(entry: Gaussian | Laplace) -> bool:
    """Whether an entry paid for a data set's settings, and not for a model or its metrics."""
    return (entry.statistic or "").startswith(SCHEMA)


def is_held_out(entry: Gaussian | Laplace) -> bool:
    """Whether an entry is a sum over the held-out units."""
    return (entry.statistic or "").startswith(CHECK)


def exact_sum(values: Sequence[float]) -> float:
    """The sum of the numbers as they are written, so that ten times 0.1 is 1 and no more."""
    return float(sum(Decimal(str(value)) for value in values))


def check_delta(
    delta: float, population: float | None, entries: Sequence[Gaussian], prefix: str = ""
) -> None:
    """Refuse a delta that is too large or too small. `prefix` leads the names of the settings."""
    if is_too_large(delta, population):
        assert population
        raise InputError(
            f"delta is {delta:g}, which among {population:,.0f} units would allow one's data to be "
            f"published whole; set `{prefix}delta` well below 1 / population, like "
            f"1.0e-{math.ceil(math.log10(population)) + 1}"
        )
    if delta < (least := round_up(tail_delta(entries), digits=2)):
        larger = "" if is_too_large(least, population) else f", or `{prefix}delta` to {least:.1e}"
        raise InputError(
            f"delta is {delta:g}, but noise in floating point ends at {_TAIL} deviations, so a "
            f"noise multiplier of {min(each.noise_multiplier for each in entries):g} supports no "
            f"delta below {least:g}; lower `{prefix}epsilon`, or raise "
            f"`{prefix}noise_multiplier`{larger}"
        )


def is_too_large(delta: float, population: float | None) -> bool:
    """Whether publishing one unit at random would meet this delta."""
    return delta * (population or 1) >= 1 - 1e-12  # 49 * (1 / 49) rounds to less than 1


def tail_delta(entries: Sequence[Gaussian]) -> float:
    """About how often a unit moves a sum to where the noise alone could not have taken it."""
    beyond = [math.erfc((_TAIL - 1 / each.noise_multiplier) / math.sqrt(2)) / 2 for each in entries]
    chances = [each.sample_rate * each.steps * p for each, p in zip(entries, beyond, strict=True)]
    return min(sum(chances), 1.0)


def chained(last: Statement, earlier: Sequence[Statement], unrelated: Collection[str]) -> Statement:
    """Add to `last` the cost of the `earlier` trainings that its weights have been through.

    Public data costs nothing, and nor do the trainings of other people, whose ids are `unrelated`.
    Epsilons add, and so do deltas. Accounting all the steps together would give less, but holds
    only if every training was fixed before the first. Whoever trains again has seen the earlier
    result, and adding holds however the trainings were chosen (Rogers et al. 2016).
    """
    unrelated = {unrelated} if isinstance(unrelated, str) else {*unrelated}
    if unknown := unrelated - {each.id for each in earlier}:
        raise InputError(
            f"`unrelated` names {min(map(str, unknown))!r}, which is not the id of a training of "
            f"these weights; theirs are {[each.id for each in earlier]}"
        )
    free = [each for each in earlier if each.public_data or each.id in unrelated]
    paid = [each for each in earlier if each not in free]
    if others := [each for each in paid if _protected(each) != _protected(last)]:
        raise InputError(
            f"these weights were trained to protect one {others[0].unit!r}, and what that cost one "
            f"{last.unit!r} is unknown; build a new model. If the two are the same, pass the same "
            "`unit_name`; if nobody in that data is in this, pass "
            f"`unrelated={[each.id for each in others]}`"
        )

    # What an earlier training did not cover, its weights still do not.
    inherited = [caveat for each in paid for caveat in each.not_covered]
    caveats = [c for c in (*last.not_covered, *inherited) if c != OTHER_PEOPLE]
    caveats += [PUBLIC_START if each.public_data else OTHER_PEOPLE for each in free]
    whole = {"not_covered": tuple(dict.fromkeys(caveats)), "unrelated": tuple(free)}
    if not paid:
        return last.model_copy(update=whole)
    epsilon = exact_sum([each.epsilon for each in (*paid, last)])
    delta = exact_sum([each.delta for each in (*paid, last)])
    if is_too_large(delta, last.population):
        raise InputError(
            f"with the earlier trainings of these weights, delta would come to {delta:g}, which is "
            "1 / population or more; lower `delta`, or build a new model"
        )
    own = Price(epsilon=last.epsilon, delta=last.delta)
    totals = {"epsilon": epsilon, "delta": delta, "own": own, "ancestors": tuple(paid)}
    return last.model_copy(update=whole | totals)


def _protected(statement: Statement) -> tuple[str, str]:
    return statement.unit, statement.adjacency
