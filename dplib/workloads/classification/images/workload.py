"""The classification workload on images, and on two-patch data."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl
import safetensors.torch
import torch
from torch import Tensor, nn

from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.io.frames import FRAME
from dplib.data.two_patch.config import TwoPatchFormat
from dplib.errors import InputError
from dplib.evaluation.bootstrap import Floats
from dplib.evaluation.pgd import Box
from dplib.params.fields import unless_set
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.training.objective import Objective
from dplib.workloads.base import Columns
from dplib.workloads.classification.arrays import ArrayClassification
from dplib.workloads.classification.config import BACKBONE, ImageModel, TwoPatchModel, Views
from dplib.workloads.classification.images.networks import (
    FEATURE_AXES,
    Backbone,
    BackboneForm,
    ColourCnn,
    GreyCnn,
    ScatteringFeatures,
    TwoLayer,
    blank_backbone,
    open_backbone,
    shifted,
    with_new_noise,
)
from dplib.workloads.classification.scores import labels_of, probe_logits
from dplib.workloads.common.applying import Given
from dplib.workloads.common.arrays.config import ArrayExperiment
from dplib.workloads.common.arrays.model import ArrayModel, LinearHead, encode
from dplib.workloads.common.arrays.workload import Augmentation
from dplib.workloads.common.head import MOST_FITTED, SHARES, Centring, StandardizedHead
from dplib.workloads.common.predictor import Request

_ROWS_AT_ONCE = 256
_MOST_VALUES = 16_000_000  # of the features to which a baseline is fitted
_PRETRAINED = "Whatever the pretrained model had learnt, also from these same images."


class ImageClassification(ArrayClassification):
    """A model from (rows, channels, height, width) pixels in [0, 1] to logits."""

    kind: Literal["images"] = "images"
    data: ImageFormat
    augmentation: Views

    def inputs(self, table: pl.DataFrame) -> Tensor:
        pixels = torch.tensor(table["pixels"].to_numpy(), dtype=torch.float32)
        return pixels.view(len(table), *self.data.chw).div_(255)

    def box(self) -> Box:
        return torch.zeros(()), torch.ones(())

    def input_columns(self) -> list[str]:
        return ["image", "name"]

    def output_columns(self) -> Columns:
        return {"name": pl.String} | super().output_columns()

    def usage(self) -> Usage:
        inputs = f"# `inputs` has the shape (rows, *{self.data.chw}), with pixels from 0 to 1."
        return self._usage([PREDICT, ON_FRAME], [inputs], self.model and self.model.backbone)

    def _read(self, request: Request) -> Given:
        from dplib.data.images.reader import read_images

        if request.options.keep:
            raise InputError(
                f"images have no columns to {request.option('keep')}; each label gets its "
                "image's name"
            )
        return read_images(request.data, request.format), []

    def _wrong_gradient(self) -> float:
        is_head = self.model and self.model.width is None
        return super()._wrong_gradient() if is_head else 5.0  # a whole network's is longer

    def _augmentation(self) -> Augmentation | None:
        return Augmentation(self.augmentation, 2, shifted) if self.augmentation else None


class ImageWorkload(ImageClassification):
    """One of dplib's own models of images."""

    model: ImageModel
    backbone_form: BackboneForm | None = None  # in a release
    paid_centring: bool = unless_set(False)

    @classmethod
    def _derived(cls, dataset: ImageDataset, experiment: ArrayExperiment) -> dict[str, Any]:
        model = experiment.model
        if model.name == "pretrained":
            left_out = {"backbone": model.backbone or BACKBONE}
        elif model.name == "scattering":
            left_out = {}
        else:
            grey_cnn = model.name == "cnn" and dataset.chw[0] == 1
            left_out = {"width": model.width or (16 if grey_cnn else 32)}
        return super()._derived(dataset, experiment) | {"model": model.model_copy(update=left_out)}

    def caveats(self) -> tuple[str, ...]:
        return (*super().caveats(), _PRETRAINED) if self.model.backbone else super().caveats()

    def statistics(self) -> dict[str, float]:
        return super().statistics() | (SHARES if self.paid_centring else {})

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        objective = super().objective(model, table)
        if not isinstance(model.head, StandardizedHead):
            return objective
        records: Any = objective.records
        paid = Centring(model.head, table, records.features_of).statistics
        return replace(objective, statistics=paid)

    def from_weights(self, weights: bytes) -> ArrayModel:
        """The head has a centre if these weights do, since `init_from` may bring one unpaid."""
        if not self.paid_centring and "head.centre" in safetensors.torch.load(weights):
            return self.model_copy(update={"paid_centring": True}).from_weights(weights)
        return super().from_weights(weights)

    def outputs_unit_by_unit(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        if not isinstance(model.encoder, Backbone) or not self._cache:
            return super().outputs_unit_by_unit(model, table)
        # Each state in the cache is from a pass of its image alone, so no other unit has a part.
        return torch.cat([self.outputs(model, own) for own in table.partition_by("unit")])

    def _baseline(self, device: torch.device) -> Callable[[pl.DataFrame, pl.DataFrame], Floats]:
        if self.model.width:  # a network on the pixels has no fixed features
            return super()._baseline(device)
        untrained = self.build().to(device)

        def features(table: pl.DataFrame) -> Floats:
            pieces = map(self.inputs, table.iter_slices(_ROWS_AT_ONCE))
            return torch.cat([encode(untrained, each) for each in pieces]).double().numpy()

        def probe(known: pl.DataFrame, asked: pl.DataFrame) -> Floats:
            most = min(MOST_FITTED, _MOST_VALUES // features(known[:1]).size)
            known, classes = known.sample(min(len(known), most), seed=0), self.data.classes
            return probe_logits(features(known), labels_of(known), len(classes), features(asked))

        return probe

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        files, config = super().export(weights)
        if isinstance(encoder := self.build().encoder, Backbone):
            config["backbone_form"] = encoder.form.model_dump(mode="json")
        return files, config

    def _new_model(self) -> ArrayModel:
        shape, classes, width = self.data.chw, len(self.data.classes), self.model.width
        if width is None:
            encoder = self._backbone() if self.model.backbone else ScatteringFeatures()
            head = StandardizedHead if self.paid_centring else LinearHead
            return ArrayModel(head(self._count_features(encoder), classes), encoder)
        if self.model.name == "cnn":
            return ArrayModel((GreyCnn if shape[0] == 1 else ColourCnn)(shape, classes, width))
        # Patches of three quarters of a side, since the sum over them forgets where each was.
        down, across = (math.ceil(side / 8) for side in shape[1:])
        patch = (shape[0], max(1, shape[1] - 2 * down), max(1, shape[2] - 2 * across))
        return ArrayModel(TwoLayer(patch, (down, across), classes, width))

    def _backbone(self) -> Backbone:
        if form := self.backbone_form:
            return Backbone(blank_backbone(form), form, self._cache)
        assert self.model.backbone
        return Backbone(*open_backbone(self.model.backbone, self.model.resolution), self._cache)

    def _count_features(self, encoder: nn.Module) -> int:
        try:
            with torch.enable_grad():  # which bypasses the cache
                return encoder(torch.zeros(1, *self.data.chw)).shape[1]
        except Exception as error:  # no record is involved, so the library's own words may be shown
            raise InputError(
                f"{self.model.backbone!r} cannot read these images ({error}); name a model of "
                f"images alone, like {BACKBONE}, or change `model.resolution`"
            ) from None


class TwoPatchWorkload(ArrayClassification):
    """A model from (rows, 2 * width) values, the first patch and then the second, to logits."""

    kind: Literal["two_patch"] = "two_patch"
    data: TwoPatchFormat
    model: TwoPatchModel
    augmentation: Views

    def inputs(self, table: pl.DataFrame) -> Tensor:
        return torch.tensor(table["pixels"].to_numpy())

    def box(self) -> None:
        return None

    def usage(self) -> Usage:
        inputs = f"# A row of `inputs` is two patches of {self.data.width} values, end to end."
        return self._usage([], [inputs])

    def _read(self, request: Request) -> Given:
        frame, width = request.data, 2 * self.data.width
        if not isinstance(frame, pl.DataFrame):
            raise InputError("two-patch data has no files; open this release in Python: dplib.load")
        if request.options.keep:
            raise InputError("two-patch data has no columns to `keep`; leave it out")
        with suppress(TypeError, ValueError, pl.exceptions.ColumnNotFoundError):
            values = np.array(frame["patches"].to_list(), np.float32)
            if values.shape == (frame.height, width) and np.isfinite(values).all():
                return pl.DataFrame({"pixels": values}), []
        raise InputError(f"{FRAME}: needs a column 'patches', with {width} numbers in each row")

    def input_columns(self) -> list[str]:
        return ["patches"]

    def _augmentation(self) -> Augmentation | None:
        view, draws = partial(with_new_noise, noise=self.data.noise), self.data.width - FEATURE_AXES
        return Augmentation(self.augmentation, draws, view) if self.augmentation else None

    def _new_model(self) -> ArrayModel:
        width = self.data.width
        network = TwoLayer((1, 1, width), (1, 1), len(self.data.classes), self.model.width)
        return ArrayModel(nn.Sequential(nn.Unflatten(1, (1, 2, width)), network))
