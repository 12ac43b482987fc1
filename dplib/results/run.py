"""What the `train` and `release` stages write, and where a data set's budget stands."""

from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from dplib.params.training import Federated, Training
from dplib.privacy.statement import Choice, Federation, Spend, Statement


class Mechanism(BaseModel):
    """A training's noised steps in one entry. The statement lists each stage of falling noise."""

    sample_rate: float
    noise_multiplier: float  # of the first step
    steps: int
    clip_norm: float | None  # None where a rule found or moved it
    last_noise_multiplier: float | None = None  # if the noise fell


class Method(BaseModel):
    """What the statement says of how a training clipped."""

    threshold_rule: str = "fixed"
    histogram_steps: int = 0
    federation: Federation | None = None


class SearchFacts(BaseModel):
    """What a search tries, and with how much noise. Without privacy, there is none."""

    candidates: list[dict[str, float | str]]
    trial_noise_multiplier: float
    trial_rate_factor: float  # a trial's learning rate over its candidate's
    score_error: float  # the deviation of the noise on a score, as far as public figures tell


class Terms(NamedTuple):
    """What a training's steps, units and gradients are called."""

    step: str = "step"
    unit: str = "unit"
    gradient: str = "gradient"


FEDERATED_TERMS = Terms("round", "client", "update")


class RunFacts(BaseModel):
    """The part of run.json that follows from the settings, and so is known before training.

    This type is for reading. Paid models are found by a hash of the file's plain values, which
    `dplib.stages.planning.Training.facts` writes.
    """

    mechanism: Mechanism | None  # None without privacy, as are epsilon and delta
    epsilon: float | None
    delta: float | None
    population: int | None
    public: bool
    config: dict[str, Any]  # the settings of its `Workload`
    training: Training
    federated: Federated | None
    method: Method
    paired: bool
    expected_batch_size: float
    search: SearchFacts | None = None  # with one, `training` is the winner's once there is a winner

    @property
    def guarantee(self) -> tuple[float, float] | None:
        """Epsilon and delta, if the training is private."""
        return None if self.epsilon is None or self.delta is None else (self.epsilon, self.delta)

    @property
    def workload(self) -> str:
        return str(self.config["workload"])

    @property
    def unit_column(self) -> str | None:
        return self.config["data"]["unit"]

    @property
    def simulated_clients(self) -> int | None:
        return self.federated.clients if self.federated else None

    @property
    def terms(self) -> Terms:
        return FEDERATED_TERMS if self.federated else Terms()

    @property
    def clip_norm(self) -> float | None:
        """The threshold, if the training clipped and the threshold never moved."""
        if self.mechanism:
            return self.mechanism.clip_norm
        return float(self.training.clip_norm) if self.training.keep_clipping else None

    @property
    def clipping_rule(self) -> str:
        """The threshold's rule, where automatic clipping counts as one."""
        rule = self.method.threshold_rule
        return "automatic" if (rule, self.training.clipping) == ("fixed", "automatic") else rule


class Hardware(BaseModel):
    """The part of run.json that says what the training ran on. A resumed one names its last."""

    device: str | None = None  # as torch names it
    gpu_name: str | None = None
    lacked_gpu: bool = False  # whether it was sent to a GPU worker that found no GPU

    @property
    def device_name(self) -> str | None:
        """The device in words, like `the CPU` or `cuda:0 (NVIDIA H100)`."""
        if self.gpu_name:
            return f"{self.device} ({self.gpu_name})"
        return "the CPU" if self.device == "cpu" else self.device


class RunRecord(RunFacts, Hardware):
    """run.json: a finished training."""

    model_config = ConfigDict(populate_by_name=True)

    id: str  # of its charge in the ledger
    data_digest: str
    repeats: int
    began: float
    ended: float
    git_commit: str | None
    data_md5: str | None
    schema_charge: str | None = Field(default=None, alias="schema")  # if `init` paid for one
    code: dict[str, str] = {}  # the hash of each module of the user's own
    period: tuple[datetime, datetime] | None = None  # of the series that it was trained on
    succeeds: list[str] = []  # the ids of the models whose time was up
    parent: Statement | None = None  # of the release from which a warm start began
    choice: Choice | None = None  # what its search found


class GateResults(BaseModel):
    """The metrics that an experiment's `require` names, and why each that failed did."""

    required: list[str] = []
    failed: list[str] = []


class Receipt(BaseModel):
    """out/release/NAME.json. A training that is withheld, or not private, has no statement."""

    id: str | None
    statement: Statement | None = None
    gates: GateResults = GateResults()
    settings: str | None = None  # the hash of those under which the release was written
    not_promoted: str | None = None  # why it did not replace the model in service


class Amount(BaseModel):
    """An epsilon and a delta."""

    epsilon: float
    delta: float


class BudgetFigures(Amount):
    """A budget as it is declared."""

    renyi_order: float | None


class RecordedBudget(BaseModel):
    """A budget that the ledger recorded, and when."""

    declared: str
    budget: BudgetFigures | None


class Remainder(Amount):
    """What is left of a budget."""

    runs: int | None  # how many more like the last one fit, once there has been one


class ChargeSummary(BaseModel):
    """One charge. A training without privacy has no epsilon or delta."""

    id: str
    created: str
    experiment: str
    kind: str
    epsilon: float | None
    delta: float | None
    finished: bool


class BudgetSummary(BaseModel):
    """Where an account of the ledger stands. Public data has no budget, and nothing `left`."""

    budget: BudgetFigures | None
    declared: BudgetFigures | None  # in params.yaml
    rules: list[str]
    converted: bool
    spent: Spend  # by the training units
    held_out: Spend | None = None  # by the held-out units, once they have paid for a check
    left: Remainder | None
    charges: list[ChargeSummary]
    checks: list[ChargeSummary] = []  # which the held-out units paid for
    budgets: list[RecordedBudget]
