"""What a model has to achieve before it is released."""

from collections.abc import Callable, Mapping, Set
from typing import Any, Self

from pydantic import model_validator

from dplib.errors import InputError
from dplib.params.fields import Number, Settings, suggest
from dplib.results.metrics import Metrics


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


def parse_gates(
    given: Any, parse: Callable[[Any], dict[str, Gate]], metrics: Metrics
) -> dict[str, Gate]:
    """Read `require`. A bare number is a floor where higher is better, and otherwise a ceiling."""
    if isinstance(given, str) and given.lower() == "none":
        return {}
    if isinstance(given, dict):
        given = {str(name).lower(): limit for name, limit in given.items()}
        for name, limit in given.items():
            if not isinstance(limit, dict | Gate):
                given[name] = {_direction(name, metrics): limit}
    gates = parse(given)
    for name in gates.keys() & metrics.keys():
        highest = max(gates[name].at_least or 0, gates[name].at_most or 0)
        if metrics[name].is_share and metrics[name].higher_is_better and highest > 1:
            raise ValueError(f"{name} is a share of 1; write 90% as 0.9")
    return gates


def _direction(name: str, metrics: Metrics) -> str:
    if name not in metrics:
        raise ValueError(f"this workload does not measure {name!r}; {suggest(name, [*metrics])}")
    if (higher_is_better := metrics[name].higher_is_better) is None:
        raise ValueError(
            f"say which way {name} should go, like {{at_least: 0.9}} or {{at_most: 0.9}}"
        )
    return "at_least" if higher_is_better else "at_most"
