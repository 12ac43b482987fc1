"""What a model has to achieve before it is released."""

from collections.abc import Mapping, Set
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from dplib.errors import InputError
from dplib.params.fields import Number, Settings, suggest

_HIGHER_IS_BETTER = ("accuracy", "f1", "bleu", "rouge_l")
_OF_SYNTHESIS = ("auc", "error", "ratio", "loss")
_LOWER_IS_BETTER = ("rmse", "mae", "crps", "nll", "gap", "parity", "odds", *_OF_SYNTHESIS)


class Gate(Settings):
    """The range in which a metric has to lie, ends included."""

    at_least: Number | None = None
    at_most: Number | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least, at_most or both")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so no model could pass")
        return self

    def failure(self, metric: str, value: float | None) -> str | None:
        """Why `value` does not pass. A metric that could not be measured never does."""
        if value is None:
            return f"{metric} could not be measured"
        if self.at_least is not None and not value >= self.at_least:
            return f"{metric} is {value:.6g}, and at least {self.at_least:g} is required"
        if self.at_most is not None and not value <= self.at_most:
            return f"{metric} is {value:.6g}, and at most {self.at_most:g} is allowed"
        return None


def failures(gates: Mapping[str, Gate], metrics: Mapping[str, float | None]) -> list[str]:
    """A line for each gate that is not passed."""
    return [line for name in gates if (line := gates[name].failure(name, metrics.get(name)))]


def check_names(gates: Mapping[str, Gate], metrics: Set[str]) -> None:
    """Refuse a gate that no training could pass, before one is paid for."""
    for name in gates.keys() - metrics:
        raise InputError(
            f"`require` names {name!r}, which this experiment does not measure; "
            f"{suggest(name, sorted(metrics))}"
        )


def _bare_numbers(given: Any) -> Any:
    """A bare number is a floor or a ceiling, where the metric's name says which."""
    if isinstance(given, str) and given.lower() == "none":
        return {}
    if not isinstance(given, dict):
        return given
    gates = {str(name).lower(): limit for name, limit in given.items()}
    for name, limit in gates.items():
        if not isinstance(limit, dict | Gate):
            gates[name] = {_direction(name): limit}
    return gates


def _shares_are_of_one(gates: dict[str, Gate]) -> dict[str, Gate]:
    for name, gate in gates.items():
        if "accuracy" in name and max(gate.at_least or 0, gate.at_most or 0) > 1:
            raise ValueError(f"{name} is a share of 1; write 90% as 0.9")
    return gates


def _direction(name: str) -> str:
    for words, direction in ((_HIGHER_IS_BETTER, "at_least"), (_LOWER_IS_BETTER, "at_most")):
        if any(word in name for word in words):
            return direction
    raise ValueError(f"say which way {name} should go, like {{at_least: 0.9}} or {{at_most: 0.9}}")


Gates = Annotated[
    dict[str, Gate], BeforeValidator(_bare_numbers), AfterValidator(_shares_are_of_one)
]
