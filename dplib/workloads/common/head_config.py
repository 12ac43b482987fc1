"""The settings and the training defaults of a linear head on a frozen, pretrained encoder."""

import math
from abc import abstractmethod
from typing import Self

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.params.recipes import Recipe

_MOMENTUM, _CLIP_NORM = 0.8, 0.3  # a lower clip norm is as accurate, but overconfident
_LEAST_TAU, _NATS_PER_TAU = 0.5, 3.5
_MOST_STEP = 12.0  # the rate times the clip norm, beyond which the loss's curvature is the limit
_PLAIN_RATE = 20.0
_FEWEST_STEPS, _MOST_STEPS = 40, 200
_LARGEST_BATCH = 32_768  # a sample of this size has almost no more noise than all the units


class HeadExperiment(Experiment):
    """An experiment that may train a head alone, on features that are computed once."""

    paid_centring: bool = False

    _tau: float = 1.0

    @property
    @abstractmethod
    def trains_head_alone(self) -> bool:
        """Whether all that is trained is a head, on fixed features from a pretrained model."""

    @property
    def starts_afresh(self) -> bool:
        """Whether its head has no earlier weights, which were fitted to another centre."""
        return not self.init_from

    def take_head_defaults(self) -> None:
        """Pay for the centre where it helps, unless that would raise a given noise's epsilon."""
        can_pay = self.trains_head_alone and self.starts_afresh and not self.federated
        if "paid_centring" not in self.model_fields_set:
            vars(self)["paid_centring"] = can_pay and not self.has_given_noise
        elif self.paid_centring and not can_pay:
            raise ValueError(
                "`paid_centring` is for a new head on a frozen, pretrained model, without "
                "`federated`, `init_from`, `pretraining` or `augmentation`; remove it"
            )

    def take_defaults(self, dataset: BaseDataset) -> None:
        super().take_defaults(dataset)
        if classes := getattr(dataset, "classes", None):
            # The more classes, the larger the logits that one needs to stand out, noise and all.
            self._tau = max(math.log(len(classes)) / _NATS_PER_TAU, _LEAST_TAU)

    def with_earlier_defaults(self) -> Self:
        return super().with_earlier_defaults().with_defaults(paid_centring=False)

    def recipe(self, units: float, mu: float) -> Recipe:
        """Steps on all the units, which cost little once their features are known."""
        chosen = self.training.model_fields_set
        # The rate from tau holds only where sampling adds next to no noise.
        if not self.trains_head_alone or "batch_size" in chosen:
            return super().recipe(units, mu)
        batch = {"batch_size": min(math.ceil(units), _LARGEST_BATCH)}
        if chosen & {"optimizer", "learning_rate"} or self.training.rule(False) != "fixed":
            return Recipe(batch)
        steps = math.ceil(self._tau * (1 - _MOMENTUM) * mu * units / _MOST_STEP)
        values = batch | {
            "steps": min(max(steps, _FEWEST_STEPS), _MOST_STEPS),
            "optimizer": "sgd",
            "momentum": _MOMENTUM,
            "schedule": "constant",
            "ema": 0.0,
            "clip_norm": _CLIP_NORM,
        }
        return Recipe(values, self._tau, _MOST_STEP, _PLAIN_RATE)
