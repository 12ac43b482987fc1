"""The series workload as the pipeline sees it: from settings to a model, its data and its facts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl
import torch
from pydantic import Field
from torch import nn

from dplib.data import Splits
from dplib.data.series.config import SeriesDataset, SeriesFormat, Split
from dplib.data.series.covariates import Covariates
from dplib.data.series.panel import Panel, SeriesSplit
from dplib.errors import InputError
from dplib.evaluation import fairness, membership, pgd
from dplib.evaluation.bootstrap import Floats
from dplib.params.fields import Count, Seed, format_duration
from dplib.params.training import Training
from dplib.privacy.clipping import Batch, LossFn
from dplib.privacy.mechanism import Spacing
from dplib.privacy.statement import RECURRING, SHARED_COVARIATES, span_unit
from dplib.privacy.stream import SecretStream
from dplib.report.card import ON_FRAME, Usage
from dplib.results.evaluation import Evaluation, Membership
from dplib.results.run import RunFacts
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective
from dplib.training.pretraining import pretrain
from dplib.workloads.base import Columns, UnitScores, WeekScorer, Workload
from dplib.workloads.common.own.factory import call_factory, trusted_factory
from dplib.workloads.common.predictor import Predictor, Request
from dplib.workloads.common.series.config import Bounds
from dplib.workloads.common.series.layers import part_of
from dplib.workloads.common.series.simulated import learn_once, simulated_panel
from dplib.workloads.diffusion import (
    adversarial,
    completion,
    evaluation,
    metrics,
    own_model,
    pretrained_files,
)
from dplib.workloads.diffusion.backtests import check_scorable
from dplib.workloads.diffusion.blend import CAVEAT, PinnedBlend, blended, open_pinned, pin
from dplib.workloads.diffusion.card import describe_quality
from dplib.workloads.diffusion.config import (
    NO_METRICS,
    SAMPLING_STEPS,
    AnyModel,
    SeriesEvaluation,
    SeriesExperiment,
    WorkloadName,
)
from dplib.workloads.diffusion.fans import fans
from dplib.workloads.diffusion.forecaster import Forecaster, Predict
from dplib.workloads.diffusion.holdout import Holdout
from dplib.workloads.diffusion.marginals import Marginals
from dplib.workloads.diffusion.mixture import MixtureDiffusion
from dplib.workloads.diffusion.model import Diffusion, activity, blocks, calibrate, magnitudes
from dplib.workloads.diffusion.paper import STATISTIC, Scaler, StepDiffusion
from dplib.workloads.diffusion.pretrained import open_default
from dplib.workloads.diffusion.records import Tiles, WindowRecords
from dplib.workloads.diffusion.results import RMSE
from dplib.workloads.diffusion.start import load_start
from dplib.workloads.diffusion.unit_scores import ERRORS, latest_losses, unit_scores
from dplib.workloads.diffusion.weekly import score_week
from dplib.workloads.diffusion.windows import Later, WindowShape

_HOMES, _SPARE_DAYS = 4000, 21  # simulated, and how much longer than a window each one's series is


@dataclass(frozen=True)
class SeriesModel:
    """A module, and the functions by which it is trained and used."""

    module: nn.Module
    loss_fn: LossFn
    predict: Predict
    part_of: Callable[[str], str] = Objective.part_of
    marginals: Callable[[Batch], Marginals] | None = None


def _of_own(module: nn.Module) -> SeriesModel:
    return SeriesModel(module, own_model.loss, partial(own_model.predict, module))


def _with_scaler_of(trained: SeriesModel, model: SeriesModel) -> SeriesModel:
    if isinstance(trained.module, StepDiffusion):  # whose scaling may have been paid for
        model.module.scaler = trained.module.scaler
    return model


class SeriesWorkload(Workload[SeriesModel]):
    """Forecasts and filled gaps, by diffusion or by a model of the user's own."""

    COMMAND, OPTIONS = "forecast", completion.SeriesOptions

    workload: WorkloadName
    data: SeriesFormat
    shape: WindowShape
    windows_per_unit: Count
    seed: Seed
    model: AnyModel | None
    options: dict[str, Any]
    base: Literal["quantiles"] | None = None  # None, in earlier releases, is the mean profile
    start: str | None = None  # the name of shipped weights
    pretraining: Training | None = None
    calibration: Training | None = None
    tiles: Tiles | None = None
    code: dict[str, str] | None = None  # the hash of each module of a user's own, once trained
    # Only a release has it, and no run.json, since it may change after the training.
    blend: PinnedBlend | None = Field(default=None, exclude_if=lambda blend: not blend)
    held_out: Later = 0  # the steps at the end of each unit's series that training leaves out

    _dates: Split | None = None  # those that a data set of several units declares

    @classmethod
    def _derived(cls, dataset: SeriesDataset, experiment: SeriesExperiment) -> dict[str, Any]:
        shape = WindowShape.of(dataset.format, experiment.windows, experiment.model.preset)
        if experiment.mixes_quantiles:
            context, overhang = experiment.windows.overhang(dataset.frequency)
            shape = replace(shape, context=context, overhang=overhang)
        return {
            "shape": shape,
            "base": "quantiles" if experiment.mixes_quantiles else None,
            "start": experiment.start,
            "windows_per_unit": experiment.windows.per_unit,
            "model": experiment.model if experiment.workload == "diffusion" else None,
            "pretraining": experiment.public_training,
            "calibration": experiment.calibration,
            "tiles": Tiles.of(dataset),
            "blend": None,
            "held_out": experiment.windows.held_out_steps(dataset.frequency),
        }

    def with_choices(self, experiment: SeriesExperiment, run: RunFacts) -> Self:
        return self.model_copy(update={"blend": experiment.blend and pin(experiment.blend)})

    def check_choices(self, experiment: SeriesExperiment) -> None:
        if experiment.blend:
            blend = pin(experiment.blend)
            open_pinned(blend.model, blend.revision, blend.sha256)

    def choices(self) -> str:
        if not (blend := self.blend):
            return ""
        return f"a blend of weight {blend.weight} with the model of hash {blend.sha256[:16]}"

    def is_changed_by_choices(self, metric: str) -> bool:
        return True

    def with_dataset(self, dataset: SeriesDataset) -> Self:
        copy = self.model_copy()
        copy._dates = dataset.split if dataset.unit and dataset.split.train_end else None
        return copy

    @property
    def holdout(self) -> Holdout:
        """Which time is trained on, and which is scored."""
        return Holdout(self.shape, self.data.frequency, self.held_out, self._dates)

    def trained_part(self, table: SeriesSplit) -> SeriesSplit:
        return self.holdout.trained_part(table)

    def config(self) -> dict[str, Any]:
        # Paid models are found by their config, so a key that they lack must stay out of it.
        absent = {key for key in ("tiles", "code", "base", "start") if not getattr(self, key)}
        return self.model_dump(mode="json", exclude=absent)

    def form(self) -> dict[str, Any]:
        return super().form() | {"base": self.base, "covariates": self.shape.covariates}

    @property
    def training_shape(self) -> WindowShape:
        """A single series trains on short windows, since it has room for more of them."""
        return self.shape if self.data.unit else self.shape.shortest

    def spacing(self) -> Spacing | None:
        length = self.training_shape.length
        return self.tiles.spacing(length, self.data.frequency) if self.tiles else None

    def input_columns(self) -> list[str]:
        data = self.data
        ids = filter(None, (data.unit, data.meter))
        return [*ids, *data.time_columns, *data.values, *data.covariate_names, *data.where]

    def output_columns(self) -> Columns:
        return {"unit": pl.String, "time": pl.Datetime, "channel": pl.String} | dict.fromkeys(
            completion.Output().figures, pl.Float32
        )

    def usage(self) -> Usage:
        own = "" if self.model else f" --workload {self.workload}"
        lines = [f"dplib {verb} FOLDER FILE -o OUT.csv{own}" for verb in ("forecast", "impute")]
        trusted = "" if self.model else f', workload="{self.workload}"'
        lines.insert(1, ON_FRAME.replace('"FOLDER"', f'"FOLDER"{trusted}'))
        if names := ", ".join(" ".join(name.split()) for name in self.data.covariate_names):
            lines.append(f"# It needs {names}, for the past and the time ahead:")
            lines.append("# as columns of FILE, or in a table by time with --covariates TABLE.")
        blend = (self.blend.model, self.blend.weight) if self.blend else None
        measured = "Forecasts of held-out units, in the data's own units"
        return Usage(
            lines, measured, blend=blend, quality=partial(describe_quality, bool(self.data.unit))
        )

    def caveats(self) -> tuple[str, ...]:
        shared = self.data.side_files or (self.data.is_wide and self.data.covariates)
        applies = {RECURRING: self.tiles, SHARED_COVARIATES: shared, CAVEAT: self.blend}
        return tuple(each for each in applies if applies[each])

    def statistics(self) -> dict[str, float]:
        if self.model and self.model.preset == "paper" and self.model.scaling.low:
            return {STATISTIC: self.model.scaling.share}
        return {}

    def _new_model(self) -> SeriesModel:
        if not self.model:
            return _of_own(call_factory(self.workload, self.shape, self.options))
        if self.base and self.model.preset == "small":
            mixture = MixtureDiffusion(self.shape, self.model)
            if self.start:
                load_start(mixture, self.start)
            loss: Any = MixtureDiffusion.loss
            return SeriesModel(mixture, loss, mixture.predict, part_of, mixture.marginals)
        kind: Any = StepDiffusion if self.model.preset == "paper" else Diffusion
        diffusion = kind(self.shape, self.model)
        return SeriesModel(diffusion, kind.loss, diffusion.predict, part_of)

    def pretrain(self, model: SeriesModel, public: SeriesSplit | None) -> None:
        if self.model and self.calibration:
            vanilla = self.model.model_copy(update={"adaln": "vanilla", "bounds": Bounds()})
            twin = self.model_copy(update={"model": vanilla}).build()
            self._learn(twin, self.calibration, public)
            rows = self._free_records(public, _HOMES // 10).some_rows()
            run = partial(twin.loss_fn, twin.module, rows)
            calibrate(model.module, magnitudes(twin.module, run))
        if self.pretraining:
            self._learn(model, self.pretraining, public)
            if isinstance(model.module, StepDiffusion):  # which took the public series' scaling
                model.module.scaler = Scaler(self.shape.channels, model.module.scaler.settings)

    def _learn(self, model: SeriesModel, training: Training, public: SeriesSplit | None) -> None:
        def learn() -> None:
            records = self._free_records(public, _HOMES)
            if isinstance(model.module, StepDiffusion):
                model.module.scaler.fit_public(records.panel)
            pretrain(Objective(model.module, model.loss_fn, records), training, self.seed, True)

        if public is not None or not self.model:  # which the cache could not tell from another
            return learn()
        bounds = [str(each.bounds) for each in blocks(model.module)]
        settings = self.model_dump(mode="json", include={"shape", "windows_per_unit", "seed"})
        settings |= {"heads": self.model.heads, "bounds": bounds, "training": training.model_dump()}
        learn_once(model.module, learn, [str(self.data.frequency), settings], self._cache)

    def _free_records(self, public: SeriesSplit | None, homes: int) -> WindowRecords:
        """What may be read without noise: the public series or, without any, simulated homes."""
        if public is not None:
            return self.records(self.panel(public))
        shape, frequency = self.shape, self.data.frequency
        days = (shape.length * frequency).days + _SPARE_DAYS
        series = -(-homes // shape.channels)
        panel = simulated_panel(series, days, shape.channels, frequency, 0, bool(self.base))
        return WindowRecords.by_series(panel, shape, self.windows_per_unit if self.data.unit else 1)

    def records(self, panel: Panel) -> WindowRecords:
        """The units of a panel, each with its windows."""
        if not self.shape.window_starts(panel, self.shape.stride)[1].any():
            length = self.shape.shortest.length
            window = format_duration(length * self.data.frequency)
            raise InputError(
                f"the series are shorter than one window of {window} ({length} steps); "
                "give longer series, or shorten `windows.context` and `windows.horizon`"
            )
        if self.data.unit:
            return WindowRecords.by_series(panel, self.shape, self.windows_per_unit)
        return WindowRecords.by_window(panel, self.training_shape)

    def panel(self, table: SeriesSplit) -> Panel:
        """The series of a split, on the calendar of these settings."""
        panel = Panel.of(table, self.data.frequency)
        return panel if self.shape.covariates else replace(panel, covariates=Covariates())

    def objective(self, model: SeriesModel, table: SeriesSplit) -> Objective:
        records = self.records(self.panel(table))
        module = model.module
        paid = module.scaler.statistics(records) if isinstance(module, StepDiffusion) else {}
        return Objective(module, model.loss_fn, records, model.part_of, statistics=paid)

    def training_objective(self, model: SeriesModel, table: SeriesSplit) -> Objective:
        if not (spacing := self.spacing()):
            return self.objective(model, self.trained_part(table))
        panel = self.panel(table)
        tiles = WindowRecords.at(panel, self.training_shape, spacing.starts, self.windows_per_unit)
        return Objective(model.module, model.loss_fn, tiles, model.part_of)

    def check(self, model: SeriesModel, splits: Splits) -> list[str]:
        train, test = self.panel(self.trained_part(splits["train"])), self.panel(splits["test"])
        self.records(train)  # which refuses series shorter than a window
        since = self.holdout.first_origin(self.panel(splits["train"]), test)
        check_scorable(self.shape, train, test, since)
        return []

    def evaluate(
        self,
        models: Iterable[SeriesModel],
        splits: Splits,
        settings: SeriesEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        whole, test = self.panel(splits["train"]), self.panel(splits["test"])
        train = self.panel(self.trained_part(splits["train"]))
        since, evaluator = self.holdout.first_origin(whole, test), None
        for model in models:
            if evaluator is None:
                start = self._start(model, splits)
                evaluator = self._evaluator(model, start, train, test, settings, device, since)
            forecaster = self.forecaster(model, settings.sampling_steps, device)
            scores = evaluator.scores(forecaster)
            if self.data.unit:
                origins = evaluator.forecasts.batch["start"].numpy() + self.shape.context
                scores.time = self.holdout.describe(origins, whole, since is not None)
            if self.model:
                rows = {k: v.to(device) for k, v in self.records(train).some_rows().items()}
                run = partial(model.loss_fn, model.module, rows)
                scores.bounds = activity(model.module, run)
            attack = self._membership(model, start, splits, device)
            scores.examples = fans(forecaster, test if public else None, since)
            groups = evaluator.by_group(forecaster, splits)
            attacked = adversarial.attack(forecaster, test, evaluator.scale, settings, since)
            metrics = evaluation.headline(scores)
            metrics |= fairness.headline(groups, RMSE) | pgd.headline(attacked, RMSE)
            yield Evaluation(metrics, scores, attack, groups, attacked)

    def _start(self, trained: SeriesModel, splits: Splits) -> SeriesModel:
        """The model as it was when the private training began."""
        # Calibrated bounds, which are slow to find, do not act on blocks that are still blank.
        has_learnt = self.pretraining or self._initial
        start = self.initial_model(splits.get("public")) if has_learnt else self.build()
        return _with_scaler_of(trained, start)

    def _zero_shot(self, device: torch.device) -> tuple[str | None, Forecaster | None]:
        """The pretrained baseline and its name, wherever one is installed."""
        if self.shape.masks == "paper" or not (found := open_default()):
            return None, None
        return found.name, found.forecaster(self.shape, self.data, device)

    def _evaluator(
        self,
        trained: SeriesModel,
        start: SeriesModel | None,
        train: Panel | None,
        test: Panel,
        settings: SeriesEvaluation,
        device: torch.device,
        since: int | None = None,
    ) -> evaluation.Evaluator:
        ready = partial(self.forecaster, sampling_steps=settings.sampling_steps, device=device)
        blank = self.model_copy(update={"start": None}).build()
        untrained = ready(_with_scaler_of(trained, blank))
        is_blank = not (self.start or self.pretraining or self._initial)
        begun = (untrained if is_blank else ready(start)) if start else None
        name, zero_shot = self._zero_shot(device)
        evaluator = evaluation.Evaluator(untrained, train, test, settings, since, begun, zero_shot)
        evaluator.facts |= {"pretrained": name, "is_blended": bool(self.blend)}
        return evaluator

    def _membership(
        self, model: SeriesModel, start: SeriesModel, splits: Splits, device: torch.device
    ) -> Membership | None:
        """Held-out units are cut like the training units, or the season would tell them apart."""
        parts = [self.trained_part(splits[split]) for split in ("train", "test")]
        has_others = self.shape.window_starts(self.panel(parts[1]), self.shape.stride)[1].any()
        # The epsilon of tiles says nothing of whether a whole window was seen.
        if self.tiles or not has_others:
            return None
        members, others = (
            membership.unit_scores(self.objective(model, part), start.module, device)
            for part in parts
        )
        return membership.attack(members, others)

    def score(
        self,
        model: SeriesModel,
        data: SeriesSplit,
        settings: SeriesEvaluation,
        device: torch.device,
    ) -> Evaluation:
        panel = self.panel(data)
        if not self.shape.window_starts(panel)[1].any():
            context, horizon = (
                format_duration(steps * self.data.frequency)
                for steps in (self.shape.least_context, self.shape.horizon)
            )
            raise InputError(
                f"no series is long enough to score: the model needs {context} and forecasts "
                f"{horizon}; give a file with the earlier readings too"
            )
        forecaster = self.forecaster(model, settings.sampling_steps, device)
        # Any further pre-training may have read public series, which a release does not have.
        start = None if self.pretraining else self.build()
        scores = self._evaluator(model, start, None, panel, settings, device).scores(forecaster)
        return Evaluation(evaluation.headline(scores), scores)

    def scoring_defaults(self, settings: SeriesEvaluation, most_records: int) -> SeriesEvaluation:
        return settings.of_paper() if self.shape.masks == "paper" else settings

    def week_scorer(
        self,
        model: SeriesModel,
        data: SeriesSplit,
        settings: SeriesEvaluation,
        device: torch.device,
    ) -> WeekScorer:
        forecaster = self.forecaster(model, settings.sampling_steps, device)
        return partial(score_week, forecaster, self.panel(data), settings=settings)

    def metric_names(self, dataset: SeriesDataset, settings: SeriesEvaluation) -> set[str]:
        names = {*evaluation.HEADLINE, *metrics.NAMES}
        is_paper = self.shape.masks == "paper"
        if dataset.unit and not is_paper:
            names |= {*evaluation.OF_SUMS}
        if is_paper or not (pretrained_files.default_name() and pretrained_files.is_installed()):
            names.remove("pinball_vs_pretrained")
        if is_paper:
            names.remove("pinball_vs_trees")
        if settings.robustness.records:
            names |= pgd.metric_names(RMSE, ["linf"])
        return names | fairness.metric_names(RMSE, bool(dataset.groups and dataset.unit))

    def unit_scores(
        self, model: SeriesModel, test: SeriesSplit, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        return self._unit_scores(model, test, device, cap, {})

    def published_scores(
        self, model: SeriesModel, splits: Splits, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        rivals = {"start": self.forecaster(self._start(model, splits), SAMPLING_STEPS, device)}
        if zero_shot := self._zero_shot(device)[1]:
            rivals["pretrained"] = zero_shot
        return self._unit_scores(model, splits["test"], device, cap, rivals)

    def _unit_scores(
        self,
        model: SeriesModel,
        test: SeriesSplit,
        device: torch.device,
        cap: float,
        rivals: dict[str, Forecaster],
    ) -> dict[str, UnitScores]:
        if self.tiles:
            raise InputError(NO_METRICS)
        forecaster = self.forecaster(model, SAMPLING_STEPS, device)
        records = self.holdout.later_windows(self.records(self.panel(test)))
        exact = unit_scores(forecaster, records, SecretStream(), rivals)
        return {
            metric: UnitScores(values, cap if metric in ERRORS else 1.0)
            for metric, values in exact.items()
        }

    def service_losses(self, model: SeriesModel, test: SeriesSplit, device: torch.device) -> Floats:
        return latest_losses(self.forecaster(model, SAMPLING_STEPS, device), self.panel(test))

    def task(self) -> object:
        return super().task(), self.shape.least_context, self.shape.horizon

    def noised_gates(self, settings: SeriesEvaluation) -> set[str]:
        # A standardized error is divided by an exact figure of the training units.
        is_scaled = settings.standardizes(self.shape.channels)
        return {"coverage"} if is_scaled else {"coverage", *ERRORS}

    def forecaster(
        self, model: SeriesModel, sampling_steps: int, device: torch.device
    ) -> Forecaster:
        """The model, moved to `device` and ready to predict, with any blend."""
        own = self._own_forecaster(model, sampling_steps, device)
        return blended(own, self.blend) if self.blend else own

    def _own_forecaster(
        self, model: SeriesModel, sampling_steps: int, device: torch.device
    ) -> Forecaster:
        model.module.to(device).eval()
        return Forecaster(
            model.predict, self.shape, self.data, sampling_steps, device, model.marginals
        )

    def predictor(
        self, folder: Path, code: str | None = None, module: nn.Module | None = None
    ) -> Predictor:
        if self.model:
            return Predictor(folder, self)
        if module is not None:
            return Predictor(folder, self, _of_own(module))
        code = trusted_factory(self.workload, self.code, code)
        return Predictor(folder, self.model_copy(update={"workload": code}))

    def apply(self, model: SeriesModel, request: Request) -> pl.DataFrame:
        make = self._own_forecaster if request.options.task == "impute" else self.forecaster
        forecaster = make(model, SAMPLING_STEPS, resolve_device("auto"))
        return completion.complete(forecaster, request)

    def unit_facts(self) -> dict[str, Any]:
        if self.data.unit:
            return super().unit_facts()
        if self.tiles:
            hours = self.tiles.span_hours
            return {"unit": span_unit(hours), "adjacency": "replace_span", "span_hours": hours}
        return {"unit": "window", "windows_per_reading": self.training_shape.windows_per_reading}
