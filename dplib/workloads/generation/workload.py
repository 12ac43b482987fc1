"""The generation workload as the pipeline sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from dplib.data.text.config import TextDataset
from dplib.errors import InputError
from dplib.training.objective import Objective
from dplib.workloads.base import Evaluated, Splits, UnitScores
from dplib.workloads.common.text import saving
from dplib.workloads.common.text.fresh import fresh_causal_model
from dplib.workloads.common.text.lora import add_adapters
from dplib.workloads.common.text.pretrained import open_pretrained, position_limit
from dplib.workloads.common.text.records import TextRecords
from dplib.workloads.common.text.workload import TextWorkload, cut_warning
from dplib.workloads.generation import loss
from dplib.workloads.generation.config import CausalModel, GenerationEvaluation
from dplib.workloads.generation.evaluation import Examination, metric_names
from dplib.workloads.generation.generator import TextGenerator

if TYPE_CHECKING:
    import polars as pl


class GenerationWorkload(TextWorkload[TextGenerator]):
    """A causal language model that writes a record's target after its input."""

    REPEATED = "An input with several targets or copies, each of which is a record of its own."

    workload: Literal["generation"]
    model: CausalModel

    def build(self) -> TextGenerator:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            if not self.model.pretrained:
                return self._writer(*fresh_causal_model(self.model.fresh, self._positions))
            writer = self._open(self.model.pretrained)
            network = writer.module
            if self.model.lora:
                return replace(writer, module=add_adapters(network, self.model.lora, "CAUSAL_LM"))
        for table in (network.get_input_embeddings(), network.get_output_embeddings()):
            table.requires_grad_(not self.model.freeze_embeddings)
        return writer

    def objective(self, model: TextGenerator, table: "pl.DataFrame") -> Objective:
        made_up = loss.collate(loss.MADE_UP)
        records = TextRecords(table, self.records_per_unit, model.batch, made_up)
        return Objective(model.module, loss.target_nll, records, ragged=loss.RAGGED)

    def check(self, model: TextGenerator, splits: Splits) -> list[str]:
        counts = model.truncation(splits["train"])
        limits = {"input": self.model.max_input_tokens, "target": self.model.max_target_tokens}
        return [
            cut_warning(cut, counts["records"], part, limit)
            for part, limit in limits.items()
            if (cut := counts[f"{part}s"])
        ]

    def evaluate(
        self,
        models: Iterable[TextGenerator],
        splits: Splits,
        settings: GenerationEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluated]:
        by_author = self.data.unit is not None
        examination = Examination(_ready(self.build(), device), splits, settings, by_author)
        return (examination.score(_ready(model, device), public) for model in models)

    def metric_names(self, dataset: TextDataset, settings: GenerationEvaluation) -> set[str]:
        return metric_names(bool(dataset.groups))

    def unit_scores(
        self, model: TextGenerator, test: "pl.DataFrame", device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        writer = _ready(model, device)
        # One unit to a call, so that not even the rounding of its figure depends on another.
        nll = [writer.nll(writer.pairs(own)).mean() for own in test.partition_by("unit")]
        return {"nll": UnitScores(np.array(nll), cap)}

    def weights(self, model: TextGenerator) -> bytes:
        return saving.tuned_weights(model.module, model.tokenizer)

    def from_weights(self, weights: bytes) -> TextGenerator:
        model = self.build()
        saving.load_tuned_weights(model.module, model.tokenizer, weights)
        return model

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        model = self.from_weights(weights)
        files, config = saving.hub_files(model.module, model.tokenizer)
        return files, config | {"dplib": self.config()}

    def from_release(self, folder: Path) -> TextGenerator:
        return self._open(str(folder))

    @property
    def _positions(self) -> int:
        return self.model.max_input_tokens + self.model.max_target_tokens

    def _open(self, name: str) -> TextGenerator:
        network, tokenizer, missing = open_pretrained(name, "AutoModelForCausalLM")
        if missing or tokenizer.eos_token_id is None or not loss.is_causal(network):
            raise InputError(
                f"{name!r} is not a whole causal language model with an end-of-text token; name "
                "one that is, like distilbert/distilgpt2"
            )
        if self._positions > (positions := position_limit(network) or self._positions):
            raise InputError(
                f"{name!r} reads at most {positions} tokens; lower `model.max_input_tokens` and "
                f"`model.max_target_tokens`, which add up to {self._positions}"
            )
        return self._writer(network, tokenizer)

    def _writer(self, network: Any, tokenizer: Any) -> TextGenerator:
        from transformers import GenerationConfig

        # The publisher's sampling and penalties would otherwise apply to every text we score.
        end = tokenizer.eos_token_id
        network.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)
        return TextGenerator(network, tokenizer, self.model)


def _ready(writer: TextGenerator, device: torch.device) -> TextGenerator:
    """The model as it is released, on `device`."""
    return replace(writer, module=saving.merged(writer.module).to(device))
