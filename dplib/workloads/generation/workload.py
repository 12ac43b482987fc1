"""The generation workload as the pipeline sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
from pydantic import Field

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.data.records import RECORD_PREFIX
from dplib.data.text.config import TextDataset
from dplib.errors import InputError
from dplib.evaluation import fairness
from dplib.evaluation.bootstrap import Floats
from dplib.params.fields import Count
from dplib.report.card import ON_FRAME, Usage
from dplib.results.evaluation import Evaluation
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective
from dplib.workloads.base import Columns, UnitScores
from dplib.workloads.common.applying import beside, read_texts, warn_of_cuts
from dplib.workloads.common.predictor import RecordOptions, Request
from dplib.workloads.common.text import models
from dplib.workloads.common.text.models import (
    add_adapters,
    fresh_causal_model,
    open_pretrained,
    position_limit,
)
from dplib.workloads.common.text.tokens import inputs_of
from dplib.workloads.common.text.workload import TextRecords, TextWorkload, cut_warnings
from dplib.workloads.generation.cli import MOST_BEAMS
from dplib.workloads.generation.config import CausalModel, GenerationEvaluation
from dplib.workloads.generation.evaluation import Evaluator
from dplib.workloads.generation.generator import (
    MADE_UP,
    RAGGED,
    TextGenerator,
    collate,
    encode_prompts,
    is_causal,
    target_nll,
)
from dplib.workloads.generation.results import METRICS, NLL

_NATS = 3.0  # for each token: the scale on which losses are compared


class GenerationOptions(RecordOptions):
    """The options of `dplib generate`."""

    beams: Count = Field(default=1, le=MOST_BEAMS)


class GenerationWorkload(TextWorkload[TextGenerator]):
    """A causal language model that writes a record's target after its input."""

    COMMAND, OPTIONS = "generate", GenerationOptions
    REPEATED = "An input with several targets or copies, each of which is a record of its own."

    workload: Literal["generation"]
    model: CausalModel

    def _new_model(self) -> TextGenerator:
        if not self.model.pretrained:
            return self._generator(*fresh_causal_model(self.model.fresh, self._positions))
        generator = self._open(self.model.pretrained)
        network = generator.module
        if self.model.lora:
            return replace(generator, module=add_adapters(network, self.model.lora, "CAUSAL_LM"))
        for table in (network.get_input_embeddings(), network.get_output_embeddings()):
            table.requires_grad_(not self.model.freeze_embeddings)
        return generator

    def objective(self, model: TextGenerator, table: pl.DataFrame) -> Objective:
        made_up = collate(MADE_UP)
        records = TextRecords(table, self.records_per_unit, model.batch, made_up)
        return Objective(model.module, target_nll, records, ragged=RAGGED)

    def check(self, model: TextGenerator, splits: Splits) -> list[str]:
        return cut_warnings(model.truncation(splits["train"]), self.model)

    def evaluate(
        self,
        models: Iterable[TextGenerator],
        splits: Splits,
        settings: GenerationEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        by_author = self.data.unit is not None
        evaluator = Evaluator(_ready(self.build(), device), splits, settings, by_author)
        return (evaluator.score(_ready(model, device), public) for model in models)

    def score(
        self,
        model: TextGenerator,
        data: pl.DataFrame,
        settings: GenerationEvaluation,
        device: torch.device,
    ) -> Evaluation:
        warnings, untuned = [], None
        try:
            untuned = _ready(self.build(), device)
        except InputError:  # a release holds only the tuned weights
            warnings.append(f"{self.model.pretrained} cannot be opened, so there is no baseline")
        by_author = not data["unit"].str.starts_with(RECORD_PREFIX).any()
        evaluator = Evaluator(
            untuned, {"test": data.drop(group_columns(data))}, settings, by_author
        )
        del untuned  # or it would stay on the device beside the tuned one
        found = evaluator.compare(_ready(model, device))
        scores: Any = found.scores
        if scores.inputs < scores.held_out.inputs:
            warnings.append(
                f"BLEU and ROUGE-L are of {scores.inputs:,} of the {scores.held_out.inputs:,} "
                "distinct inputs; the evaluation's key `inputs` sets how many"
            )
        scores.warnings += warnings
        return found

    def metric_names(self, dataset: TextDataset, settings: GenerationEvaluation) -> set[str]:
        names = {f"{model}{each.key}" for model in ("", "untuned_") for each in METRICS.main}
        return names | fairness.metric_names(NLL, bool(dataset.groups))

    def unit_scores(
        self, model: TextGenerator, test: pl.DataFrame, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        generator = _ready(model, device)
        # One unit to a call, so that not even the rounding of its figure depends on another.
        nll = [generator.nll(generator.pairs(own)).mean() for own in test.partition_by("unit")]
        return {"nll": UnitScores(np.array(nll), cap)}

    def apply(self, model: TextGenerator, request: Request) -> pl.DataFrame:
        records, own = read_texts(request.data, request.format, request.options.keep)
        inputs = inputs_of(records)
        model.module.to(resolve_device("auto"))
        cut = encode_prompts(model.tokenizer, inputs, self.model).truncated
        warn_of_cuts(cut, len(inputs), self.model.max_input_tokens)
        return beside(pl.DataFrame({"text": model.write(inputs, request.options.beams)}), own)

    def output_columns(self) -> Columns:
        return {"text": pl.String}

    def service_losses(
        self, model: TextGenerator, test: pl.DataFrame, device: torch.device
    ) -> Floats:
        nll = self.unit_scores(model, test, device, 1.0)["nll"].values
        return np.nan_to_num(1 - np.exp(-nll / _NATS), nan=1.0)

    def task(self) -> object:
        return super().task(), self.model.pretrained  # whose tokenizer sets the scale

    def usage(self) -> Usage:
        lines = [
            "dplib generate FOLDER FILE -o OUT.csv",
            ON_FRAME,
            "",
            "# In Python, without dplib. A record's input columns go in the prompt, a line each.",
            'model = transformers.AutoModelForCausalLM.from_pretrained("FOLDER")',
            'tokenizer = transformers.AutoTokenizer.from_pretrained("FOLDER")',
            f'prompt = {self.model.prompt!r}.replace("{{input}}", text)',
        ]
        measured = "The texts of held-out units, in nats for each token"
        return Usage(lines, measured, self.model.pretrained)

    def weights(self, model: TextGenerator) -> bytes:
        return models.tuned_weights(model.module, model.tokenizer)

    def from_weights(self, weights: bytes) -> TextGenerator:
        model = self.build()
        models.load_tuned_weights(model.module, model.tokenizer, weights)
        return model

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        model = self.from_weights(weights)
        files, config = models.hub_files(model.module, model.tokenizer)
        return files, config | {"dplib": self.config()}

    def from_release(self, folder: Path) -> TextGenerator:
        return self._open(str(folder))

    @property
    def _positions(self) -> int:
        return self.model.max_input_tokens + self.model.max_target_tokens

    def _open(self, name: str) -> TextGenerator:
        network, tokenizer, missing = open_pretrained(name, "AutoModelForCausalLM")
        if missing or tokenizer.eos_token_id is None or not is_causal(network):
            raise InputError(
                f"{name!r} is not a whole causal language model with an end-of-text token; name "
                "one that is, like distilbert/distilgpt2"
            )
        if self._positions > (positions := position_limit(network) or self._positions):
            raise InputError(
                f"{name!r} reads at most {positions} tokens; lower `model.max_input_tokens` and "
                f"`model.max_target_tokens`, which add up to {self._positions}"
            )
        return self._generator(network, tokenizer)

    def _generator(self, network: Any, tokenizer: Any) -> TextGenerator:
        from transformers import GenerationConfig

        # The publisher's sampling and penalties would otherwise apply to every text we score.
        end = tokenizer.eos_token_id
        network.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)
        return TextGenerator(network, tokenizer, self.model)


def _ready(generator: TextGenerator, device: torch.device) -> TextGenerator:
    """The model as it is released, on `device`."""
    return replace(generator, module=models.merged(generator.module).to(device))
