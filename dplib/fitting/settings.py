"""Checks the arguments that `fit` and `PrivateLoop` share, and plans the steps from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch.utils.data import DataLoader

from dplib.errors import InputError
from dplib.params.fields import parse
from dplib.params.training import (
    NO_RULE,
    Federated,
    Privacy,
    Runtime,
    Training,
    needs_public_records,
)
from dplib.training.planning import Plan, plan_training

_MICROBATCH_SIZE = 256  # on a CPU


@dataclass(frozen=True)
class Settings:
    """What a caller asked for. With `privacy`, none of it comes from the data."""

    privacy: Privacy | None
    population: int
    plan: Plan
    runtime: Runtime
    steps_per_epoch: int

    @classmethod
    def of(cls, source: str, arguments: Mapping[str, Any], units: int) -> "Settings":
        """Read a call's `arguments`. The number of `units` is used only without privacy."""
        given = {key: value for key, value in arguments.items() if value is not None}
        privacy = _privacy(source, given)
        population: Any = given.get("population", None if privacy else units)
        if not (_is_positive(population) and float(population).is_integer()):
            raise InputError(
                f"population is {population}; give a round, public figure for the number of units, "
                "like 1000"
            )
        if isinstance(loader := given["data"], DataLoader):
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            given = ({"batch_size": size} if size else {}) | given
        if not isinstance(given.get("optimizer", ""), str):
            del given["optimizer"]
        own = {key: given[key] for key in Training.model_fields if key in given}
        training = parse(Training, own, source=source)
        per_epoch = math.ceil(population / training.batch_size)
        if "epochs" in given:
            if "steps" in given or not _is_positive(given["epochs"]):
                raise InputError("give `epochs` as a positive number, or `steps`, and not both")
            steps = math.ceil(round(given["epochs"] * per_epoch, 6))
            training = parse(Training, own | {"steps": steps}, source=source)

        clients = (
            parse(Federated, given["federated"], source=source) if "federated" in given else None
        )
        training = training.with_defaults(clip_norm=1.0).serving(clients)
        has_public = "public_data" in given
        _check_rule(training, clients, has_public)
        speed = {"device": str(given["device"]), "autocast": given["autocast"]}
        speed |= {key: given[key] for key in given.keys() & {"microbatch_size"}}
        runtime = parse(Runtime, speed, source=source).with_defaults(
            microbatch_size=_MICROBATCH_SIZE
        )
        plan = plan_training(privacy, training, population, clients, has_public)
        return cls(privacy, int(population), plan, runtime, per_epoch)


def _privacy(source: str, given: Mapping[str, Any]) -> Privacy | None:
    if given.get("private") is False:  # only the word turns privacy off, and not a value left empty
        return None
    if given.get("private") is not True:
        raise InputError("`private` should be True, or False to train without privacy")
    return parse(Privacy, {k: given[k] for k in Privacy.model_fields if k in given}, source=source)


def _check_rule(training: Training, clients: Federated | None, has_public: bool) -> None:
    if training.has_unread_options:
        raise InputError(NO_RULE)
    if clients and clients.clients:
        raise InputError("each of `units` is a client; remove `clients` from `federated`")
    if training.rule(has_public) == "dp_lac" and not has_public:
        raise InputError(needs_public_records("pass it as `public_data`"))


def _is_positive(number: Any) -> bool:
    return isinstance(number, Real) and 0 < float(number) < math.inf
