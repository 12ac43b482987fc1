"""The synthesis workload as the pipeline sees it."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl
import safetensors.torch
import torch

from dplib.data import Splits
from dplib.data.series.config import SeriesDataset, SeriesFormat, steps_per_period
from dplib.data.series.panel import Panel, SeriesSplit
from dplib.errors import InputError
from dplib.evaluation import fairness, membership
from dplib.evaluation.bootstrap import Floats
from dplib.params.fields import Count, Positive, Seed, unless_set
from dplib.params.training import Training
from dplib.privacy.stream import SecretStream
from dplib.report.card import Usage
from dplib.results.evaluation import Evaluation, Scores
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective
from dplib.training.pretraining import pretrain_rows
from dplib.training.weights import to_bytes
from dplib.workloads.base import Columns, UnitScores, WeekScorer, Workload
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.series.layers import part_of
from dplib.workloads.common.series.simulated import learn_once
from dplib.workloads.synthesis import evaluation, measures
from dplib.workloads.synthesis.config import (
    SynthesisEvaluation,
    SynthesisExperiment,
    SynthesisModel,
)
from dplib.workloads.synthesis.drawing import SynthesisOptions, draw
from dplib.workloads.synthesis.evaluation import gaussian_homes
from dplib.workloads.synthesis.network import CROWD, Generator, households, loss
from dplib.workloads.synthesis.population import SHARES, TEXTURE, TEXTURED_SHARES
from dplib.workloads.synthesis.records import WeekRecords
from dplib.workloads.synthesis.results import DENOISING_LOSS, HouseholdCounts, SynthesisScores
from dplib.workloads.synthesis.simulated import Simulator, simulated_records
from dplib.workloads.synthesis.weeks import LEAST_OBSERVED, PanelWeeks, Weeks

_FEWEST_HOMES = 2  # in each split, for the evaluation


class SynthesisWorkload(Workload[Generator]):
    """Synthetic households, with the levels, hours and habits of the real ones."""

    COMMAND, OPTIONS, NEEDS_DATA = "synthesize", SynthesisOptions, False

    workload: Literal["synthesis"]
    data: SeriesFormat
    cap: Positive
    model: SynthesisModel
    weeks_per_unit: Count
    seed: Seed
    pretraining: Training | None
    simulator: Simulator = unless_set("homes")
    paid_texture: bool = unless_set(False)

    @classmethod
    def _derived(cls, dataset: SeriesDataset, experiment: SynthesisExperiment) -> dict[str, Any]:
        cap = experiment.cap_for(dataset.format)
        return {"cap": cap, "pretraining": experiment.simulated_training} | experiment.design

    @property
    def period(self) -> int:
        """The steps of a day."""
        return steps_per_period(self.data.frequency)

    def apply(self, model: Generator, request: Request) -> pl.DataFrame:
        return draw(model.to(resolve_device("auto")), request)

    def input_columns(self) -> list[str]:
        return [*SynthesisOptions.model_fields]

    def output_columns(self) -> Columns:
        return {"unit": pl.String, "time": pl.Datetime, "channel": pl.String, "value": pl.Float32}

    def usage(self) -> Usage:
        measured = "The weeks of held-out units, as the squared error of the denoiser"
        lines = [
            "dplib synthesize FOLDER --units 1000 --weeks 4 -o OUT.csv",
            'dplib.load("FOLDER").predict(units=1000, weeks=4)    # the same as a polars frame',
        ]
        return Usage(lines, measured)

    def statistics(self) -> dict[str, float]:
        return TEXTURED_SHARES if self.paid_texture else SHARES

    def _new_model(self) -> Generator:
        return Generator(self.model, self.period, self.cap, self.paid_texture)

    def from_weights(self, weights: bytes) -> Generator:
        """A training may start from a model with other statistics, as it takes its own anew."""
        stored, keys = safetensors.torch.load(weights), [f"population.{name}" for name in TEXTURE]
        texture = {key: stored.pop(key, torch.zeros(())) for key in keys}
        return super().from_weights(to_bytes(stored | texture if self.paid_texture else stored))

    def pretrain(self, model: Generator, public: SeriesSplit | None) -> None:
        if not (training := self.pretraining):
            return

        def learn() -> None:
            rows = training.steps * training.batch_size
            towns = simulated_records(self.period, rows, self.seed, self.simulator)
            pretrain_rows(Objective(model, loss, towns), training, self.seed)

        keys = {"model", "seed", "pretraining", "simulator"}
        settings = self.model_dump(mode="json", include=keys)
        learn_once(model, learn, [self.period, settings], self._cache)

    def objective(self, model: Generator, table: SeriesSplit) -> Objective:
        records = self._records(model, self._weeks(table))
        paid = model.population.statistics(records.weeks)
        return Objective(model, loss, records, part_of, statistics=paid)

    def check(self, model: Generator, splits: Splits) -> list[str]:
        weeks = {split: self._weeks(splits[split]) for split in ("train", "test")}
        for split, name in (("train", "training"), ("test", "held-out")):
            if len(weeks[split].counts) < _FEWEST_HOMES:
                raise InputError(
                    f"fewer than {_FEWEST_HOMES} {name} units have a whole week, Monday to Sunday, "
                    f"with {LEAST_OBSERVED:.0%} of its readings; give longer series, or more units"
                )
        return measures.cap_warnings(measures.cut_by(self.cap, weeks["train"]))

    def evaluate(
        self,
        models: Iterable[Generator],
        splits: Splits,
        settings: SynthesisEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        # Real homes are judged as they were, so that what the cap cuts off shows as an error.
        train, test = self._weeks(splits["train"]), self._weeks(splits["test"])
        evaluator = evaluation.Evaluator(train, test, settings.seed)
        cut = measures.cut_by(self.cap, train)
        size = (settings.households, settings.weeks, settings.seed)
        gaussian = Weeks.made(gaussian_homes(train.capped(self.cap), self.cap, self._spent, *size))
        baselines = {"gaussian": evaluator.scores(gaussian), "real": evaluator.floor}
        curves = evaluator.real_curves | {"gaussian": measures.curves(gaussian)}
        counts = HouseholdCounts(**evaluator.real_units, made=size[0], weeks=size[1])
        untuned = self.initial_model(None).to(device)
        for model in models:
            tuned = model.to(device)
            untuned.population = tuned.population  # paid for, and the same for both
            homes, before = (torch.cat([*households(each, *size)]) for each in (tuned, untuned))
            made = {"model": Weeks.made(homes), "untuned": Weeks.made(before)}
            methods = {name: evaluator.scores(each) for name, each in made.items()} | baselines
            scores = SynthesisScores(
                methods=methods,
                curves=curves | {name: measures.curves(each) for name, each in made.items()},
                units=counts,
                cut=cut,
                warnings=measures.cap_warnings(cut),
                examples=evaluation.examples(homes),
            )
            records = [self._records(model, each) for each in (train, test)]
            members, others = (
                membership.unit_scores(Objective(tuned, loss, each), untuned, device)
                for each in records
            )
            groups = evaluation.by_group(tuned, untuned, records[1], splits, settings)
            metrics = evaluation.headline(methods) | fairness.headline(groups, DENOISING_LOSS)
            attack = membership.attack(members, others)
            yield Evaluation(metrics, scores, attack, groups)

    def score(
        self,
        model: Generator,
        data: SeriesSplit,
        settings: SynthesisEvaluation,
        device: torch.device,
    ) -> Evaluation:
        """Every second home stands for the training homes, and the rest for the held-out ones."""
        whole = data.filter(pl.lit(pl.Series(self._weeks(data).has(data.units["unit"]))))
        if whole.units.height < 2 * _FEWEST_HOMES:
            raise InputError(
                f"fewer than {2 * _FEWEST_HOMES} units have a whole week, Monday to Sunday, with "
                f"{LEAST_OBSERVED:.0%} of its readings; give longer series, or more units"
            )
        halves = (self._weeks(whole.filter(pl.int_range(pl.len()) % 2 == n)) for n in (0, 1))
        evaluator = evaluation.Evaluator(next(halves), next(halves), settings.seed)
        size = (settings.households, settings.weeks, settings.seed)
        made = Weeks.made(torch.cat([*households(model.to(device), *size)]))
        methods = {"model": evaluator.scores(made), "real": evaluator.floor}
        return Evaluation(evaluation.headline(methods), Scores(methods=methods))

    def week_scorer(
        self,
        model: Generator,
        data: SeriesSplit,
        settings: SynthesisEvaluation,
        device: torch.device,
    ) -> WeekScorer:
        homes = households(model.to(device), min(settings.households, CROWD), 1, settings.seed)
        made, frequency = Weeks.made(torch.cat([*homes])), self.data.frequency
        return partial(evaluation.score_week, made, Panel.of(data, frequency), frequency=frequency)

    def metric_names(self, dataset: SeriesDataset, settings: SynthesisEvaluation) -> set[str]:
        return {*evaluation.HEADLINE} | fairness.metric_names(DENOISING_LOSS, bool(dataset.groups))

    def unit_scores(
        self, model: Generator, test: SeriesSplit, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        records = self._records(model, self._weeks(test))
        values = evaluation.unit_losses(model.to(device), records, SecretStream())
        return {DENOISING_LOSS.key: UnitScores(values, cap)}

    def service_losses(self, model: Generator, test: SeriesSplit, device: torch.device) -> Floats:
        # A unit's draws follow from its id, so two models meet the same ones.
        records, stream = self._records(model, self._weeks(test)), SecretStream(b"service")
        losses = evaluation.unit_losses(model.to(device), records, stream)
        return np.nan_to_num(1 - np.exp(-losses), nan=1.0)

    def _weeks(self, table: SeriesSplit) -> PanelWeeks:
        return PanelWeeks.of(Panel.of(table, self.data.frequency), self.period)

    def _records(self, model: Generator, weeks: PanelWeeks) -> WeekRecords:
        population = model.population
        return WeekRecords(
            weeks.capped(self.cap),
            self.weeks_per_unit,
            lambda units: (float(population.typical), population.usual().expand(len(units), -1)),
        )
