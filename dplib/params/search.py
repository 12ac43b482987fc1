"""An experiment's `search`: candidates for a few `training` settings."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any

from pydantic import BeforeValidator

from dplib.params.fields import parse, suggest
from dplib.params.training import Training

PREFIX = "training."
# None of these changes who is sampled, how many steps are taken, or the model's shape.
SEARCHABLE = ("learning_rate", "clip_norm", "momentum", "weight_decay", "schedule", "ema")
MOST_CANDIDATES = 16  # the trials share one part of the budget, so more would be mostly noise

Candidate = dict[str, float | str]  # one value for each searched key, like training.learning_rate

_EXAMPLE = "{training.learning_rate: [0.001, 0.01, 0.1]}"


def _read_search(given: Any) -> dict[str, list[float | str]]:
    if given is None or (isinstance(given, str) and given.lower() == "none"):
        return {}
    if not isinstance(given, dict):
        raise ValueError(f"should be like {_EXAMPLE}, or the word none")
    if isinstance(nested := given.get("training"), dict):
        raise ValueError(f"write each key with a dot, like `{PREFIX}{next(iter(nested), 'ema')}`")
    search = {key: _read_values(str(key), given[key]) for key in sorted(given, key=str)}
    if (size := math.prod(map(len, search.values()))) > MOST_CANDIDATES:
        raise ValueError(
            f"there is a trial for each combination, which makes {size}; list at most "
            f"{MOST_CANDIDATES}, since the trials share one part of the budget"
        )
    return search


def _read_values(key: str, given: Any) -> list[float | str]:
    name, keys = key.removeprefix(PREFIX), [PREFIX + each for each in SEARCHABLE]
    if key not in keys:
        if name in Training.model_fields and name not in SEARCHABLE:
            raise ValueError(
                f"{key} cannot be searched, since the trials have the steps, the sampling and the "
                f"method of the final run; set it in `training`, and search among {', '.join(keys)}"
            )
        if "." in key and name == key:
            raise ValueError(f"{key} cannot be searched; search among {', '.join(keys)}")
        raise ValueError(f"unknown key {key!r}; {suggest(PREFIX + name, keys)}")
    if not isinstance(given, list | tuple) or len(given) < 2:
        raise ValueError(f"{key} should list two or more values; set a single one in `training`")
    values = [getattr(parse(Training, {name: each}, "a candidate"), name) for each in given]
    if "auto" in values:
        raise ValueError(f"{key} should list numbers; to use auto, set it in `training`")
    if len(set(values)) < len(values):
        raise ValueError(f"{key} lists a value twice; list each once")
    return values


Search = Annotated[dict[str, tuple[float | str, ...]], BeforeValidator(_read_search)]


def candidates_of(search: Mapping[str, Sequence[float | str]]) -> list[Candidate]:
    """Every combination of the listed values. Without a search there is one, which sets nothing."""
    return [dict(zip(search, values, strict=True)) for values in product(*search.values())]


def with_candidate(training: Training, candidate: Candidate) -> Training:
    """Return `training` with a candidate's values, which count as set by the user."""
    return training.model_copy(
        update={key.removeprefix(PREFIX): candidate[key] for key in candidate}
    )
