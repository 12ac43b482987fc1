"""The base class and the value types that every block of params.yaml is built from."""

import difflib
import json
import re
import unicodedata
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from dplib.errors import InputError

_SECONDS = {
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
}


class Settings(BaseModel):
    """A frozen block of settings, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), [*cls.model_fields])}")
        return {key: _as_choice(given[key], cls.model_fields[key].annotation) for key in given}

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which these stand for the keys that the user left out, and still count so."""
        copy = self.model_copy()
        vars(copy).update({k: v for k, v in defaults.items() if k not in self.model_fields_set})
        return copy


def unless_set(default: Any) -> Any:
    """A field that a config leaves out at its default, as the configs from before it do."""
    return Field(default=default, exclude_if=lambda given: given == default)


def _as_choice(given: Any, annotation: Any) -> Any:
    """A key's fixed choices may be typed in any letter case."""
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return given.lower() if literals and isinstance(given, str) else given


def fold(name: str) -> str:
    """Reduce a column's name to what matters: not its case, spaces or underscores."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def suggest(word: str, choices: list[str]) -> str:
    """Offer the choice nearest to a misspelt word, or all of them when none is near."""
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(choices)}"


def parse_duration(text: Any) -> timedelta:
    """Read a length of time such as 30min, 1h or 7d."""
    if isinstance(text, timedelta):
        return text
    match = re.fullmatch(r"(\d{1,7})\s*([a-z]+)", str(text).strip().lower())
    if not match or match[2] not in _SECONDS or int(match[1]) == 0:
        raise InputError(f"{text!r} is not a length of time; write it like 30min, 1h or 7d")
    return timedelta(seconds=int(match[1]) * _SECONDS[match[2]])


def format_duration(duration: timedelta) -> str:
    """Write a length of time in the largest unit that divides it."""
    seconds = int(duration.total_seconds())
    name = next(name for name in ("d", "h", "min", "s") if seconds % _SECONDS[name] == 0)
    return f"{seconds // _SECONDS[name]}{name}"


def _refuse_boolean(given: Any) -> Any:
    # Python counts True as 1, so `epsilon: true` would otherwise pass for a number.
    if isinstance(given, bool):
        raise ValueError(f"should be a number, not {str(given).lower()}")
    return given


def _check_name(name: str) -> str:
    # Names become folders and words of a stage's command.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(
            "a name has at most 64 letters, digits, '_', '.' and '-', "
            "and starts with a letter or a digit"
        )
    return name


def _none_is_nothing(given: Any) -> Any:
    return None if isinstance(given, str) and given.lower() == "none" else given


OrNone = BeforeValidator(_none_is_nothing)
OneOrSeveral = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
_Numeric = BeforeValidator(_refuse_boolean)

Number = Annotated[float, _Numeric]
Positive = Annotated[float, Field(gt=0), _Numeric]
NonNegative = Annotated[float, Field(ge=0), _Numeric]
Probability = Annotated[float, Field(gt=0, lt=1), _Numeric]
Decay = Annotated[float, Field(ge=0, lt=1), _Numeric]
Count = Annotated[int, Field(gt=0), _Numeric]
Seed = Annotated[int, Field(ge=0, lt=2**32), _Numeric]
Name = Annotated[str, AfterValidator(_check_name)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration), PlainSerializer(format_duration)]


Words = Annotated[str, Field(pattern=r"\S")]


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], given: Any, source: str) -> Model:
    """Build `model` from plain values, or say what is wrong with each of them."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        # A dict, because arms that extend one experiment repeat its mistakes word for word.
        lines = dict.fromkeys(_describe(problem) for problem in error.errors())
        raise InputError("\n".join(f"{source}: {line}" for line in lines)) from None


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "missing":
        return f"{key} is required; add it"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} should be a block of keys, each on an indented line or all in braces"
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        return f"{key}: YAML reads this as {problem['input']!r}, and not as text; put it in quotes"
    return f"{key} is {problem['input']!r}; {problem['msg'].replace('Input', 'it', 1)}"


def parse_value(text: str) -> Any:
    """A value as params.yaml would hold it. What is not YAML, like a bare glob, is a text."""
    with suppress(YAMLError, ValueError, TypeError, RecursionError):
        if (value := YAML(typ="safe").load(text)) is not None:
            return json.loads(json.dumps(value, default=str))  # which puts dates in quotes
    return text
