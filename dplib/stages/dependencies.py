"""The two dependencies of the `train` stage: its settings and the digest of its data.

A change in the bytes of either pays for a new model, so they must not change between versions.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from dplib.params.loading import Params
from dplib.params.recipes import USUAL_MU
from dplib.params.search import candidates_of, with_candidate
from dplib.params.training import Training
from dplib.privacy.accounting import LEAST_EPSILON, gaussian_mu

SHAPING_THE_MODEL = {"classes", "shape", "numbers", "categories"}  # keys of a data set
_TILING = {
    "span": True,
    "timezone": True,
    "cumulative": True,
    "interpolate": True,
    "split": {"train_start", "train_end"},
}
_NOT_TRAINING = {"dataset", "extends", "study", "runtime", "evaluation", "release", "require"}
CHOICES = {"logit_adjustment", "blend"}  # keys that change what a trained model predicts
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


def with_defaults(params: Params, name: str, is_earlier: bool = False) -> dict[str, Any]:
    """The same settings with every default spelt out, or else every one of an earlier dplib."""
    experiment = params.experiments[name]
    dataset, training = params.datasets[experiment.dataset], experiment.training
    if is_earlier:
        experiment = experiment.with_earlier_defaults()
        training = experiment.training
    elif dataset.population and not dataset.is_one_series:
        # A searched key counts as set, and so has a say in the recipe.
        training = with_candidate(training, candidates_of(experiment.search)[0])
        training = with_recipe(params, name, training, dataset.population * dataset.training_share)
    filled = {"training": training.model_dump(mode="json"), "population": dataset.population}
    return experiment.model_dump(mode="json", exclude=_NOT_TRAINING) | filled


def with_recipe(params: Params, name: str, training: Training, units: float) -> Training:
    """An experiment's `training` with the defaults that follow from public figures."""
    experiment = params.experiments[name]
    privacy = params.experiments[params.private_arm(name)].privacy
    if experiment.federated or (privacy and privacy.noise_multiplier):
        return training
    mu = USUAL_MU
    if privacy and privacy.epsilon:
        mu = gaussian_mu(max(privacy.epsilon, LEAST_EPSILON), privacy.delta)
    clips = bool(experiment.privacy or experiment.training.keep_clipping)
    recipe = experiment.model_copy(update={"training": training}).recipe(units, mu)
    return recipe.fill(training, units, mu, clips)


def are_twins(params: Params, first: str, second: str) -> bool:
    """Whether two experiments have the same data set and training settings."""
    own = _NOT_TRAINING - {"dataset"} | {"repeats"}
    one, other = (params.experiments[name].model_dump(exclude=own) for name in (first, second))
    return one == other


def training_digest(params: Params, name: str, digests: Mapping[str, str]) -> str:
    """Combine the digests of the splits that an experiment trains on."""
    experiment = params.experiments[name]

    def of(split: str) -> str:
        known = digests.get(f"{split}_covariates") if experiment.reads_covariates else None
        return f"{digests[split]}&{known}" if known else digests[split]

    if "public" in digests and experiment.reads_public(params.datasets[experiment.dataset]):
        return f"{of('train')}+{of('public')}"
    return of("train")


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
