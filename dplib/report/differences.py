"""What differs between arms in params.yaml, whatever their workload."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.report.results import Arms, Result

Key = TypeVar("Key", bound=Hashable)

_NOT_OF_THE_MODEL = {"dataset", "extends", "study", "repeats", "runtime", "evaluation"}
_NOT_OF_THE_MODEL |= {"release", "require"}


def flat_settings(dataset: BaseDataset, experiment: Experiment) -> dict[str, Any]:
    """All that shapes a model, defaults included, by dotted key; a data set's are under `data.`."""
    own = experiment.model_dump(mode="json", exclude=_NOT_OF_THE_MODEL)
    data = dataset.model_dump(mode="json", exclude={"extends", "budget", "paid_schema"})
    # One setting, so that arms with and without noise differ in one thing.
    privacy = (str(own.pop("privacy")), own["training"].pop("keep_clipping"))
    settings = {"privacy": privacy} | dict(_flat(own, "")) | dict(_flat(data, "data."))
    return settings | {"feature_norm": min(getattr(dataset, "feature_norms", {}).values() or [0])}


def differing(arms: Arms) -> list[str]:
    """The keys in which some of the arms differ."""
    keys = dict.fromkeys(key for arm in arms for key in arm.settings)
    return [key for key in keys if len({arm.settings.get(key) for arm in arms}) > 1]


def nearest(arm: Result, candidates: Arms) -> Result | None:
    """Of the candidates on the arm's data set, the first that differs from it least."""
    on_its_data = (other for other in candidates if other.dataset == arm.dataset)
    return min(on_its_data, key=lambda other: len(differing([arm, other])), default=None)


def twin_of(result: Result, experiments: Arms) -> Result | None:
    """The same model on the same data without privacy: if possible plain, and with its clients."""
    twins = (
        other
        for other in experiments
        if result.is_private and not other.is_private
        if (other.dataset, other.run.config) == (result.dataset, result.run.config)
    )

    def distance(twin: Result) -> tuple[bool, bool, int]:
        other_clients = twin.run.federated != result.run.federated
        return twin.only_clips, other_clients, len(differing([result, twin]))

    return min(twins, key=distance, default=None)


def label_of(arm: Result, keys: Iterable[str]) -> str:
    """The arm's values of these keys, in words."""
    return ", ".join(_worded(arm, key) for key in keys)


def grouped(arms: Arms, key: Callable[[Result], Key]) -> dict[Key, Arms]:
    """The arms that have each value of `key`, in their order."""
    groups: dict[Key, Arms] = {}
    for arm in arms:
        groups.setdefault(key(arm), []).append(arm)
    return groups


def nominal_epsilon(arm: Result) -> float:
    """A training's epsilon to two digits, since calibration lands just short of what was asked."""
    return float(f"{arm.run.epsilon:.2g}")


def describe_privacy(arm: Result) -> str:
    """Which of the three kinds of arm it is, in a word or two."""
    if arm.is_private:
        return f"epsilon {nominal_epsilon(arm):g}"
    return "no privacy" if arm.is_plain else "clipping only"


def name_with_privacy(arm: Result) -> str:
    """Its name, and which kind of arm it is unless the name says so."""
    kind = describe_privacy(arm)
    return arm.name if arm.name.replace("-", " ") == kind else f"{arm.name}, {kind}"


def _worded(arm: Result, key: str) -> str:
    value = arm.settings.get(key)
    if key == "privacy":
        return describe_privacy(arm)
    if key == "pretraining":
        return "pre-trained" if value else "fresh start"
    if isinstance(value, bool) or value is None:
        value = "on" if value else "none"
    name = key.removeprefix("data.").removeprefix("training.").replace("_", " ")
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def _flat(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Hashable]]:
    """A block is also a key of its own, since another arm may have `none` in its place."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield prefix + key, True
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, list) else value
