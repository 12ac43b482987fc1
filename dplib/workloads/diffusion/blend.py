"""Average a model's forecasts with a pretrained forecaster's. Gaps are filled by the model alone.

The pretrained model takes no part in training, so the average costs no privacy.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.params.fields import Probability
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion import pretrained_files as files
from dplib.workloads.diffusion.config import Blend
from dplib.workloads.diffusion.features import masked_mean
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.marginals import Marginals
from dplib.workloads.diffusion.pretrained import Pretrained, are_forecasts
from dplib.workloads.diffusion.windows import WindowShape

CAVEAT = (
    "Whatever the pretrained forecaster of the blend had learnt, also from these same series. It "
    "took no part in the training."
)
# The best on London's training homes. Our model is better than Bolt, and worse than Chronos-2.
_WEIGHTS = {files.BOLT: 0.3, files.CHRONOS_2: 0.7}
_OR_REMOVE = "Or remove `blend` from params.yaml, which trains nothing again."


class PinnedBlend(Blend):
    """A blend in a release, with the hash of the pretrained model's files."""

    weight: Probability
    sha256: str


def pin(blend: Blend) -> PinnedBlend:
    """The blend with the weights that its name means now. The hub's model gets its commit."""
    files.require_extra(f". {_OR_REMOVE}")
    folder = files.find_folder(blend.model, blend.revision, f"{files.NAME_ONE} {_OR_REMOVE}")
    usual = _WEIGHTS[files.architecture(blend.model, folder)]
    return PinnedBlend(
        # The machine's default is found by its hash, so a release need not show where it lies.
        model=folder.name if files.is_default_folder(blend.model) else blend.model,
        weight=blend.weight or usual,
        revision=None if Path(blend.model).expanduser().is_dir() else folder.name,
        sha256=files.digest_of(folder),
    )


def blended(own: Forecaster, blend: PinnedBlend) -> Forecaster:
    """The forecaster whose forecasts are the weighted average of the two models'."""
    pretrained = open_pinned(blend.model, blend.revision, blend.sha256)
    average = Average(own, pretrained, blend.weight)
    marginals = average.marginals if own.marginals else None
    return replace(own, predict=average.predict, marginals=marginals, unblended=own)


def open_pinned(name: str, revision: str | None, sha256: str) -> Pretrained:
    """The model with this hash: the machine's default if that is a copy, or else the named one."""
    files.require_extra()
    remedy = (
        "The release's forecasts are blended with it. Get it from the Hugging Face hub, or set "
        f"{files.VARIABLE} to a folder with its config.json and model.safetensors."
    )
    with suppress(OSError):
        copy = Path(files.default_name() or name).expanduser()
        if files.digest_of(copy) == sha256:
            return Pretrained.open(name, copy)
    folder = files.find_folder(name, revision, remedy)
    if files.digest_of(folder) != sha256:
        raise InputError(
            f"the files of {name!r} are not those that the release was made with. Put those back, "
            f"or set {files.VARIABLE} to a folder with them. For a release with the new ones, give "
            "their folder a new name, and name that in `blend`"
        )
    return Pretrained.open(name, folder)


@dataclass(frozen=True)
class Average:
    """Means and quantiles are averaged, and each of the model's paths keeps its normal scores.

    A model that only samples has no quantiles to average, so its paths just move with the mean.
    """

    own: Forecaster
    pretrained: Pretrained
    weight: float  # of the pretrained model, at most

    def marginals(self, batch: Batch) -> Marginals:
        return self._averaged(batch, self._own_marginals(batch))

    def predict(self, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
        if self.own.marginals and not sampling_steps:  # as for a mean, which needs no paths
            found = self.marginals(batch)
            return Prediction(found.mean, found.values_of(noise))
        mean, samples = self.own.predict(batch, noise, sampling_steps)
        if not len(rows := self._forecasts(batch)):
            return Prediction(mean, samples)
        batch, noise, paths = _take(batch, rows), noise[rows], samples[rows]
        if self.own.marginals:
            own = self.own.marginals(batch)
            average = self._averaged(batch, own)
            # Where the model is certain, as of a constant, a value has no score of its own.
            scores = noise.where(own.values_of(noise) == paths, own.scores_of(paths))
            moved = Prediction(average.mean, average.values_of(scores))
        else:
            theirs = self._theirs(
                batch, mean[rows], lambda blind: self.own.predict(blind, noise, sampling_steps).mean
            )
            shift = self._weights(batch) * (theirs.mean - mean[rows])
            moved = Prediction(mean[rows] + shift, paths + shift[..., None])
        return Prediction(mean.index_put((rows,), moved[0]), samples.index_put((rows,), moved[1]))

    def _averaged(self, batch: Batch, own: Marginals) -> Marginals:
        if not len(rows := self._forecasts(batch)):
            return own
        batch = _take(batch, rows)
        theirs = self._theirs(batch, own.mean[rows], lambda blind: self._own_marginals(blind).mean)
        weights = self._weights(batch)
        parts = zip(own, theirs, (weights, weights[..., None]), strict=True)
        return Marginals(*(a.index_put((rows,), a[rows].lerp(b, w)) for a, b, w in parts))

    def _weights(self, batch: Batch) -> Tensor:
        """(rows, channels, 1). Bolt blurs a day that repeats closely, as a heated home's does."""
        if self.pretrained.takes_covariates:  # Chronos-2
            return torch.full_like(batch["values"][..., :1], self.weight)
        repeats = _autocorrelation(batch, self.own.shape)
        return self.weight * (2 * (1 - repeats).square()).clamp(max=1)

    def _theirs(
        self, batch: Batch, own_mean: Tensor, own_mean_of: Callable[[Batch], Tensor]
    ) -> Marginals:
        """The pretrained forecasts. One that reads no covariates gets their effect on our own."""
        mean, quantiles = self.pretrained.marginals(batch, self.own.shape.context)
        if "known" in batch and not self.pretrained.takes_covariates:
            blind = {key: torch.zeros_like(batch[key]) for key in ("covariates", "known")}
            effect = own_mean - own_mean_of(batch | blind)
            mean, quantiles = mean + effect, quantiles + effect[..., None]
        return Marginals(mean, quantiles)

    def _own_marginals(self, batch: Batch) -> Marginals:
        assert self.own.marginals
        return self.own.marginals(batch)

    def _forecasts(self, batch: Batch) -> Tensor:
        return are_forecasts(batch, self.own.shape.context).nonzero()[:, 0]


def _autocorrelation(batch: Batch, shape: WindowShape) -> Tensor:
    """Of each series' history, after one period. It is 0 where there is nothing to compare."""
    values, seen = (batch[key][..., : shape.context] for key in ("values", "observed"))
    centred, lag = values - masked_mean(values, seen, 2), shape.period
    both = seen[..., lag:] & seen[..., :-lag]
    later, earlier = centred[..., lag:] * both, centred[..., :-lag] * both
    squares = (later.square() + earlier.square()).sum(2, keepdim=True)
    return 2 * (later * earlier).sum(2, keepdim=True) / squares.where(squares > 0, 1.0)


def _take(batch: Batch, rows: Tensor) -> Batch:
    return {key: tensor[rows] for key, tensor in batch.items()}
