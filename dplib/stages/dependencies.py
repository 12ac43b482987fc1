"""The two dependencies of the `train` stage: its settings and the digest of its data.

A change in the bytes of either pays for a new model, so they must not change between versions.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from dplib.params.loading import Params

SHAPING_THE_MODEL = {"classes", "shape", "numbers", "categories"}  # keys of a data set
_TILING = {
    "span": True,
    "timezone": True,
    "cumulative": True,
    "interpolate": True,
    "split": {"train_start", "train_end"},
}
_NOT_TRAINING = {"dataset", "extends", "study", "runtime", "evaluation", "release", "require"}
CHOICES = {"logit_adjustment"}  # keys that change what a trained model predicts
_NOT_TRAINING |= {"predict", *CHOICES}
_NOT_TRAINING |= {"retrain", "warm_start"}  # which shape the next training, and call for none


def training_settings(params: Params, name: str) -> dict[str, Any]:
    """Return the contents of out/plan/train/NAME.json."""
    experiment = params.experiments[name]
    dataset = params.datasets[experiment.dataset]
    # The rest of a data set's keys reach training through the digest of its values.
    size = given(dataset, include={"population": True, "split": {"test_fraction"}})
    size |= given(dataset, include=SHAPING_THE_MODEL)
    if dataset.span_hours:
        size |= given(dataset, include=_TILING)
    training = given(experiment, exclude=_NOT_TRAINING)
    return in_order(training | {key: value for key, value in size.items() if value})


def with_defaults(params: Params, name: str) -> dict[str, Any]:
    """The same settings with every default spelt out."""
    experiment = params.experiments[name]
    dataset = params.datasets[experiment.dataset]
    return experiment.model_dump(mode="json", exclude=_NOT_TRAINING) | {
        "population": dataset.population
    }


def are_twins(params: Params, first: str, second: str) -> bool:
    """Whether two experiments have the same data set and training settings."""
    own = _NOT_TRAINING - {"dataset"} | {"repeats"}
    one, other = (params.experiments[name].model_dump(exclude=own) for name in (first, second))
    return one == other


def training_digest(params: Params, name: str, digests: Mapping[str, str]) -> str:
    """Combine the digests of the splits that an experiment trains on."""
    experiment = params.experiments[name]
    if "public" in digests and experiment.reads_public(params.datasets[experiment.dataset]):
        return f"{digests['train']}+{digests['public']}"
    return digests["train"]


def with_replaced(digest: str, replaced: Sequence[str] | None) -> str:
    """Return the contents of out/fingerprint/NAME/train.json, with the ids of replaced models."""
    return " ".join([digest, *(replaced or ())])


def given(settings: BaseModel, **selection: Any) -> dict[str, Any]:
    """Dump only the keys that the user set, so that a new default changes nothing."""
    return settings.model_dump(mode="json", exclude_unset=True, **selection)


def in_order(value: Any) -> Any:
    """Sort the keys of nested dicts, so that their order in params.yaml does not matter."""
    if not isinstance(value, dict):
        return value
    return {key: in_order(value[key]) for key in sorted(value)}
