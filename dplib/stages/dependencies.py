"""The two things that the train stage depends on. A change in either runs it again."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from dplib.params.loading import Params

SHAPING_THE_MODEL = {"classes", "shape", "numbers", "categories"}  # keys of a data set
_TILING = {
    "span": True,
    "timezone": True,
    "cumulative": True,
    "split": {"train_start", "train_end"},
}
_NOT_TRAINING = {"dataset", "extends", "study", "runtime", "evaluation", "release", "require"}


def training_settings(params: Params, name: str) -> dict[str, Any]:
    """The contents of out/plan/train/NAME.json."""
    experiment = params.experiments[name]
    dataset = params.datasets[experiment.dataset]
    # The rest of a data set's keys reach training through the digest of its values.
    size = given(dataset, include={"population": True, "split": {"test_fraction"}})
    size |= given(dataset, include=SHAPING_THE_MODEL)
    if dataset.span_hours:
        size |= given(dataset, include=_TILING)
    training = given(experiment, exclude=_NOT_TRAINING)
    return in_order(training | {key: value for key, value in size.items() if value})


def are_twins(params: Params, first: str, second: str) -> bool:
    """Whether two experiments plainly ask for the same training."""
    own = _NOT_TRAINING - {"dataset"} | {"repeats"}
    one, other = (params.experiments[name].model_dump(exclude=own) for name in (first, second))
    return one == other


def training_digest(params: Params, name: str, digests: Mapping[str, str]) -> str:
    """The digest of all that an experiment trains on, from those of its data's splits."""
    experiment = params.experiments[name]
    if "public" in digests and experiment.reads_public(params.datasets[experiment.dataset]):
        return f"{digests['train']}+{digests['public']}"
    return digests["train"]


def with_replaced(digest: str, replaced: Sequence[str] | None) -> str:
    """The contents of out/fingerprint/NAME/train.json. `dplib retrain` adds the models' ids."""
    return " ".join([digest, *(replaced or ())])


def given(settings: BaseModel, **selection: Any) -> dict[str, Any]:
    """The keys that the user set, and no defaults, so that an upgrade changes nothing."""
    return settings.model_dump(mode="json", exclude_unset=True, **selection)


def in_order(value: Any) -> Any:
    """Keys in one order, whatever order the user, or a later dplib, has them in."""
    if not isinstance(value, dict):
        return value
    return {key: in_order(value[key]) for key in sorted(value)}
