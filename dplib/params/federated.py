"""The clients of a federated training. The server is set under `training`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dplib.params.fields import Count, Positive, Settings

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
