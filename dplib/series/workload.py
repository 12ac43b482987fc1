"""The series workload as the pipeline sees it: from settings to a model, its data and its facts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from dplib.errors import InputError
from dplib.params.datasets import SeriesDataset, SeriesFormat
from dplib.params.experiments import DiffusionModel, Experiment, WorkloadName
from dplib.params.fields import Count, Seed, Settings, format_duration
from dplib.params.loading import parse
from dplib.privacy.clipping import LossFn
from dplib.series import own_model
from dplib.series.denoiser import part_of
from dplib.series.diffusion import Diffusion
from dplib.series.forecaster import Forecaster, Predict
from dplib.series.panel import Panel
from dplib.series.records import WindowRecords
from dplib.series.windows import WindowShape
from dplib.training.objective import Objective


@dataclass(frozen=True)
class SeriesModel:
    """A module, and the functions by which it is trained and used."""

    module: nn.Module
    loss_fn: LossFn
    predict: Predict
    part_of: Callable[[str], str]


class SeriesWorkload(Settings):
    """A release's config.json. Each default is spelt out, so a later dplib builds the same model.

    All of it comes from params.yaml, and none from the data.
    """

    workload: WorkloadName
    data: SeriesFormat
    shape: WindowShape
    windows_per_unit: Count
    seed: Seed
    model: DiffusionModel | None
    options: dict[str, Any]

    @classmethod
    def of(cls, dataset: SeriesDataset, experiment: Experiment) -> Self:
        """The workload of an experiment."""
        return cls(
            workload=experiment.workload,
            data=dataset.format,
            shape=WindowShape.of(dataset.format, experiment.windows),
            windows_per_unit=experiment.windows.per_unit,
            seed=experiment.seed,
            model=experiment.model if experiment.workload == "diffusion" else None,
            options=experiment.options,
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The inverse of `config`."""
        if "shape" not in config:
            raise InputError("this release is not a model of series; open it with dplib.load")
        return parse(cls, {k: v for k, v in config.items() if k != "format_version"}, "config.json")

    def config(self) -> dict[str, Any]:
        """These settings as plain values."""
        return self.model_dump(mode="json")

    def build(self) -> SeriesModel:
        """The model with its initial weights, which depend on `seed` alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            if self.model:
                diffusion = Diffusion(self.shape, self.model)
                return SeriesModel(diffusion, _diffusion_loss, diffusion.predict, part_of)
            module = own_model.build(self.workload, self.shape, self.options)
        return SeriesModel(module, own_model.loss, partial(own_model.predict, module), _one_part)

    def records(self, panel: Panel) -> WindowRecords:
        """The units of a panel, each with its windows."""
        if not panel.window_starts(self.shape.length, self.shape.stride)[1].any():
            window = format_duration(self.shape.length * self.data.frequency)
            raise InputError(
                f"the series are shorter than one window of {window} ({self.shape.length} steps); "
                "give longer series, or shorten `windows.context` and `windows.horizon`"
            )
        if self.data.unit:
            return WindowRecords.by_series(panel, self.shape, self.windows_per_unit)
        return WindowRecords.by_window(panel, self.shape)

    def objective(self, model: SeriesModel, panel: Panel) -> Objective:
        """What the training loop needs."""
        return Objective(model.module, model.loss_fn, self.records(panel), model.part_of)

    def forecaster(
        self, model: SeriesModel, sampling_steps: int, device: torch.device
    ) -> Forecaster:
        """The model, moved to `device` and ready to predict."""
        model.module.to(device).eval()
        return Forecaster(model.predict, self.shape, self.data, sampling_steps, device)

    def unit_facts(self) -> dict[str, Any]:
        """What the statement says of who is protected."""
        if self.data.unit:
            return {"unit": self.data.unit}
        return {"unit": "window", "windows_per_reading": self.shape.windows_per_reading}


def _diffusion_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model.loss(batch)


def _one_part(parameter: str) -> str:
    return "model"
