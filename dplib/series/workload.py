"""The series workload as the pipeline sees it: from settings to a model, its data and its facts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from dplib.errors import InputError
from dplib.evaluation import fairness, membership, robustness
from dplib.params.datasets import SeriesDataset, SeriesFormat
from dplib.params.fields import Count, Seed, format_duration
from dplib.params.series import (
    SAMPLING_STEPS,
    DiffusionModel,
    Evaluation,
    SeriesExperiment,
    WorkloadName,
)
from dplib.privacy.clipping import LossFn
from dplib.privacy.stream import SecretStream
from dplib.series import evaluation, own_model, tampering
from dplib.series.denoiser import part_of
from dplib.series.diffusion import Diffusion
from dplib.series.fans import fans
from dplib.series.forecaster import Forecaster, Predict
from dplib.series.groups import by_group
from dplib.series.panel import Panel
from dplib.series.records import WindowRecords
from dplib.series.unit_scores import unit_scores
from dplib.series.windows import WindowShape
from dplib.training.objective import Objective
from dplib.training.workload import Evaluated, Sides, UnitScores, Workload

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class SeriesModel:
    """A module, and the functions by which it is trained and used."""

    module: nn.Module
    loss_fn: LossFn
    predict: Predict
    part_of: Callable[[str], str]


class SeriesWorkload(Workload[SeriesModel]):
    """Forecasts and filled gaps, by diffusion or by a model of the user's own."""

    workload: WorkloadName
    data: SeriesFormat
    shape: WindowShape
    windows_per_unit: Count
    seed: Seed
    model: DiffusionModel | None
    options: dict[str, Any]

    @classmethod
    def of(cls, dataset: SeriesDataset, experiment: SeriesExperiment) -> Self:
        return cls(
            workload=experiment.workload,
            data=dataset.format,
            shape=WindowShape.of(dataset.format, experiment.windows),
            windows_per_unit=experiment.windows.per_unit,
            seed=experiment.seed,
            model=experiment.model if experiment.workload == "diffusion" else None,
            options=experiment.options,
        )

    def build(self) -> SeriesModel:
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

    def panel(self, table: "pl.DataFrame") -> Panel:
        """A validated table as arrays."""
        return Panel.from_table(table, self.data.frequency)

    def objective(self, model: SeriesModel, table: "pl.DataFrame") -> Objective:
        records = self.records(self.panel(table))
        return Objective(model.module, model.loss_fn, records, model.part_of)

    def check(self, model: SeriesModel, sides: Sides) -> list[str]:
        train, test = self.panel(sides["train"]), self.panel(sides["test"])
        self.records(train)  # which refuses series shorter than a window
        evaluation.check_scorable(self.shape, train, test)
        return []

    def evaluate(
        self,
        models: Iterable[SeriesModel],
        sides: Sides,
        settings: Evaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluated]:
        train, test, untrained = self.panel(sides["train"]), self.panel(sides["test"]), self.build()
        baseline = self.forecaster(untrained, settings.sampling_steps, device)
        scale = evaluation.channel_scale(train, settings)
        for model in models:
            forecaster = self.forecaster(model, settings.sampling_steps, device)
            scores = evaluation.evaluate(forecaster, baseline, train, test, settings)
            members, others = (
                membership.unit_scores(self.objective(model, sides[side]), untrained.module, device)
                for side in ("train", "test")
            )
            attack = membership.attack(members, others)
            examples = fans(forecaster, test if public else None)
            groups = by_group(forecaster, sides, test, scale, settings)
            tampered = tampering.attack(forecaster, test, scale, settings)
            metrics = evaluation.headline(scores)
            metrics |= fairness.headline(groups) | robustness.headline(tampered)
            yield Evaluated(metrics, scores, attack, examples, groups, tampered)

    def metric_names(self, dataset: SeriesDataset, settings: Evaluation) -> set[str]:
        names = {*evaluation.HEADLINE}
        if settings.robustness.records:
            names |= robustness.metric_names("rmse", ["linf"])
        return names | fairness.metric_names("rmse", bool(dataset.groups and dataset.unit))

    def unit_scores(
        self, model: SeriesModel, test: "pl.DataFrame", device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        forecaster = self.forecaster(model, SAMPLING_STEPS, device)
        exact = unit_scores(forecaster, self.records(self.panel(test)), SecretStream())
        return {
            metric: UnitScores(values, 1.0 if metric == "coverage" else cap)
            for metric, values in exact.items()
        }

    def forecaster(
        self, model: SeriesModel, sampling_steps: int, device: torch.device
    ) -> Forecaster:
        """The model, moved to `device` and ready to predict."""
        model.module.to(device).eval()
        return Forecaster(model.predict, self.shape, self.data, sampling_steps, device)

    def unit_facts(self) -> dict[str, Any]:
        if self.data.unit:
            return {"unit": self.data.unit}
        return {"unit": "window", "windows_per_reading": self.shape.windows_per_reading}


def _diffusion_loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model.loss(batch)


def _one_part(parameter: str) -> str:
    return "model"
