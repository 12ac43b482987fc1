"""What all classifiers share as workloads: the class counts that they pay for, and their labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self

import numpy as np
import polars as pl
import safetensors.torch
import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.evaluation.bootstrap import Floats
from dplib.params.fields import Number, Settings, unless_set
from dplib.results.run import RunFacts
from dplib.training.objective import Objective, Statistic
from dplib.training.weights import metadata_of
from dplib.workloads.base import Columns, Model, Workload
from dplib.workloads.classification import labelling
from dplib.workloads.classification.config import ClassifierExperiment, Strength
from dplib.workloads.classification.labelling import Adjustment, ClassCounts, LabelOptions
from dplib.workloads.classification.scores import labels_of
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.scoring import units_of

COUNTS = "the class counts"  # the statistic, as the statement names it

_SHARE = 0.01  # of the budget
_DECIMALS = 2  # of a count that is released
_MOST_BIAS = 3.0  # in a logit; with more, one class could take every record
_KEY = "class_counts"  # an attribute of a trained module, and a key of its weights' metadata
_NO_COUNTS = (
    "{} needs class counts, and this model was trained without them; leave it out, or pay for a "
    "new model with `dplib retrain`"
)


class ClassifierWorkload(Workload[Model], Generic[Model]):
    """A model from records to logits, which pays for its class counts.

    The counts lie in the metadata of the trained weights, where the ledger's hash covers them and
    no module needs a place for them. A release has them in config.json.
    """

    OPTIONS: ClassVar[type[Settings]] = LabelOptions

    class_counts: bool = unless_set(False)  # whether its training pays for them
    # No run.json has these four, since they follow from the training or may change after it.
    logit_adjustment: Strength = unless_set(0.0)
    clipping_bias: Number = unless_set(0.0)
    paid_counts: ClassCounts | None = unless_set(None)
    logit_offsets: tuple[Number, ...] = unless_set(())

    @classmethod
    def from_experiment(cls, dataset: Any, experiment: ClassifierExperiment) -> Self:
        workload = super().from_experiment(dataset, experiment)
        trained = {"class_counts": experiment.pays_for_counts(), "logit_adjustment": 0.0}
        return workload.model_copy(update=trained)

    def with_choices(self, experiment: ClassifierExperiment, run: RunFacts) -> Self:
        if not self.class_counts:
            if experiment.logit_adjustment not in ("auto", 0):
                raise InputError(_NO_COUNTS.format("`logit_adjustment`"))
            return self
        # A rare class's records are mostly predicted wrong, so clipping shrinks theirs alone.
        clip_norm = None if run.federated else run.clip_norm
        bias = (
            np.clip(np.log(self._wrong_gradient() / clip_norm), 0, _MOST_BIAS) if clip_norm else 0
        )
        chosen = {"logit_adjustment": experiment.logit_adjustment, "clipping_bias": float(bias)}
        return self.model_copy(update=chosen)

    def _wrong_gradient(self) -> float:
        """The clip norm below which a wrong prediction is clipped, for features of norm 1."""
        return 2.0

    def choices(self) -> str:
        return f"logit_adjustment {self.logit_adjustment}" if self.logit_adjustment else ""

    def statistics(self) -> dict[str, float]:
        return super().statistics() | ({COUNTS: _SHARE} if self.class_counts else {})

    def training_objective(self, model: Model, table: pl.DataFrame) -> Objective:
        objective, noise = super().training_objective(model, table), 0.0

        def take_noise(deviation: float) -> None:
            nonlocal noise
            noise = deviation

        def take(total: Tensor) -> None:
            # The last bits of a noised float64 can rule out all but the true count (Mironov 2012).
            rounded = tuple(round(count, _DECIMALS) for count in total.tolist())
            setattr(model.module, _KEY, ClassCounts(counts=rounded, noise=noise))

        counts = Statistic(lambda: class_shares(table, len(self.classes)), take, take_noise)
        return replace(objective, statistics={**objective.statistics, COUNTS: counts})

    @property
    def classes(self) -> Sequence[str]:
        """The classes, in the order of the logits."""
        return self.data.classes or ()

    def adjustment(self, model: Model) -> Adjustment | None:
        """How a model's labels are adjusted, unless it has no class counts."""
        if (counts := self.paid_counts or getattr(model.module, _KEY, None)) is None:
            return None
        return self._adjustment(counts)

    def offsets(self, model: Model) -> Floats:
        """What is added to a model's logits before the highest is taken for the label."""
        adjustment = self.adjustment(model)
        return adjustment.offsets if adjustment else np.zeros(len(self.classes))

    def predictions(self, logits: Tensor, model: Model, request: Request) -> pl.DataFrame:
        """Each record's label as the request's options ask, and the probability of each class."""
        own, strength = self.adjustment(model), request.options.logit_adjustment
        offsets = self.offsets(model)
        if own and strength is not None:
            offsets = own.at(strength).offsets
        elif strength not in (None, "auto", 0):
            raise InputError(_NO_COUNTS.format(request.option("logit_adjustment")))
        flagged = labelling.flagged_class(request, self.classes, own.counts if own else None)
        return labelling.predictions(logits, self.classes, offsets, flagged)

    def output_columns(self) -> Columns:
        return labelling.columns(self.classes)

    def with_counts(self, weights: bytes, model: Model) -> bytes:
        """A model's `weights`, with any class counts in their metadata."""
        if (counts := getattr(model.module, _KEY, None)) is None:
            return weights
        metadata = {_KEY: counts.model_dump_json()}
        return safetensors.torch.save(safetensors.torch.load(weights), metadata)

    def take_counts(self, model: Model, weights: bytes) -> Model:
        """Give a model the class counts in the metadata of its `weights`."""
        if counts := self._counts_in(weights):
            setattr(model.module, _KEY, counts)
        return model

    def released_config(self, weights: bytes) -> dict[str, Any]:
        """The config of a release, with the class counts and the offsets that follow from them."""
        if (counts := self._counts_in(weights)) is None:
            return self.config()
        offsets = self._adjustment(counts).offsets
        released = {"paid_counts": counts, "logit_offsets": tuple(offsets.tolist())}
        return self.model_copy(update=released).config()

    def describe_labels(self) -> list[str]:
        """Comments for the model card's Python, which gives logits."""
        if not any(self.logit_offsets):
            return []
        return [
            "# The softmax of the logits gives the probabilities. For the label, first add",
            "# `logit_offsets` from config.json, which favour the rare classes.",
        ]

    def weights(self, model: Model) -> bytes:
        return self.with_counts(super().weights(model), model)

    def from_weights(self, weights: bytes) -> Model:
        return self.take_counts(super().from_weights(weights), weights)

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        files, config = super().export(weights)
        return files, config | self.released_config(weights)

    def _counts_in(self, weights: bytes) -> ClassCounts | None:
        stored = self.class_counts and metadata_of(weights).get(_KEY)
        return ClassCounts.model_validate_json(stored) if stored else None

    def _adjustment(self, counts: ClassCounts) -> Adjustment:
        return Adjustment(counts, self.logit_adjustment, self.clipping_bias, self.logit_offsets)


def class_shares(table: pl.DataFrame, classes: int) -> Tensor:
    """(units, classes): the share of each unit's records in each class, so of norm at most 1."""
    units = units_of(table) - 1
    counts = np.zeros((units.max(initial=-1) + 1, classes))
    np.add.at(counts, (units, labels_of(table)), 1)
    return torch.from_numpy(counts / counts.sum(1, keepdims=True))
