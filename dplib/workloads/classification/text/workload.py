"""The classification workload on text, as the pipeline sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import polars as pl
import torch

from dplib.data import Splits
from dplib.data.text.config import TextDataset, TextFormat
from dplib.evaluation.bootstrap import Floats, Integers
from dplib.params.fields import unless_set
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.results.evaluation import Evaluation
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective
from dplib.training.weights import load_weights, weights_bytes
from dplib.workloads.base import UnitScores
from dplib.workloads.classification import scores as classification
from dplib.workloads.classification.scores import labels_of
from dplib.workloads.classification.text.class_names import NamedHead, zero_shot_logits
from dplib.workloads.classification.text.classifier import Classifier
from dplib.workloads.classification.text.config import (
    ClassificationEvaluation,
    ClassifierModel,
    have_meaning,
    in_words,
)
from dplib.workloads.classification.text.tuning import FrozenRecords, Tuning, label_nll
from dplib.workloads.classification.workload import ClassifierWorkload
from dplib.workloads.common.applying import beside, read_texts, warn_of_cuts
from dplib.workloads.common.head import MOST_FITTED, SHARES, Centring, StandardizedHead
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.scoring import units_of
from dplib.workloads.common.text import models
from dplib.workloads.common.text.backbone import Backbone, check_padding, is_causal, open_encoder
from dplib.workloads.common.text.config import MASK, split_prompt
from dplib.workloads.common.text.models import add_adapters, fresh_causal_model
from dplib.workloads.common.text.template import Template, example_records, texts_of
from dplib.workloads.common.text.tokens import inputs_of
from dplib.workloads.common.text.workload import TextRecords, TextWorkload, cut_warnings

HEAD = "head.safetensors"

_FEWEST_PUBLIC, _MOST_PUBLIC = 16, 512  # distinct records behind the head's centre and scale


class ClassificationWorkload(ClassifierWorkload[Tuning], TextWorkload[Tuning]):
    """A linear head on the pooled state of an encoder or a causal model."""

    REPEATED = "A text with several copies, each of which is a record of its own."

    workload: Literal["classification"]
    model: ClassifierModel
    paid_centring: bool = unless_set(False)
    class_names: bool = unless_set(False)

    def statistics(self) -> dict[str, float]:
        return super().statistics() | (SHARES if self.paid_centring else {})

    def _new_model(self) -> Tuning:
        model = self.model
        if not model.pretrained:
            network, tokenizer = fresh_causal_model(model.fresh, model.max_input_tokens)
            return self._tuning(network.base_model, tokenizer)
        network, tokenizer = open_encoder(model.pretrained, model.max_input_tokens)
        network.requires_grad_(model.tune_all)
        if model.lora and not model.tune_all:
            network = add_adapters(network, model.lora, "FEATURE_EXTRACTION")
        return self._tuning(network, tokenizer)

    def pretrain(self, model: Tuning, public: pl.DataFrame | None) -> None:
        records = [] if public is None else [*dict.fromkeys(texts_of(public))]
        if len(records) < _FEWEST_PUBLIC:
            records += example_records(len(self.data.input))
        every = -(-len(records) // _MOST_PUBLIC)
        head = model.module.head
        head.standardize_on(model.pooled(records[::every]))
        if isinstance(head, NamedHead):
            head.start_from(self._states_of_names(model))

    def _states_of_names(self, model: Tuning) -> torch.Tensor:
        columns = len(self.data.input)
        return model.pooled([(in_words(name),) * columns for name in model.module.classes])

    def objective(self, model: Tuning, table: pl.DataFrame) -> Objective:
        records: FrozenRecords | TextRecords
        paid = {}
        if self.model.is_frozen:
            records = FrozenRecords(table, self.records_per_unit, model)
            paid = Centring(model.module.head, table, records.states_of).statistics
        else:
            records = TextRecords(table, self.records_per_unit, model.batch, model.example_batch())
        labels = None if self.data.unit else labels_of(table)[records.first_rows]
        return Objective(model.tuned, label_nll, records, _part_of, model.ragged, labels, paid)

    def check(self, model: Tuning, splits: Splits) -> list[str]:
        check_padding(model.module.backbone, self.model.pretrained, self.model.max_input_tokens)
        return cut_warnings(_truncation(model, splits["train"]), self.model)

    def evaluate(
        self,
        models: Iterable[Tuning],
        splits: Splits,
        settings: ClassificationEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        untuned = self.build()
        untuned.tuned.to(device)
        classes = untuned.module.classes
        evaluator = classification.Evaluator(splits, classes, settings)
        truncation = {name: _truncation(untuned, splits[name]) for name in ("train", "test")}
        evaluator.baselines |= self._baselines(untuned, splits, evaluator.test)
        if "logistic" not in evaluator.baselines:  # the states of all the records would be slow
            words = classification.word_logits(splits["train"], evaluator.test, len(classes))
            evaluator.baselines["logistic"] = words
        del untuned  # or it would stay on the device beside each repeat
        for model in models:
            model.tuned.to(device)
            logits_of, describe = partial(_logits, model), inputs_of if public else None
            logits, adjustment = logits_of(evaluator.test), self.adjustment(model)
            found = evaluator.score(logits, logits_of, describe, adjustment=adjustment)
            yield replace(found, scores=found.scores.model_copy(update={"truncation": truncation}))

    def _baseline_names(self) -> list[str]:
        """The baselines that only some models have. A paid centre has cached all the states."""
        has_zero_shot = self.model.pretrained and have_meaning(self.data.classes or ())
        return [*["zero_shot"] * bool(has_zero_shot), *["logistic"] * self.paid_centring]

    def _baselines(self, untuned: Tuning, splits: Splits, test: pl.DataFrame) -> dict[str, Floats]:
        """The logits of other methods on the states of the model as it was before training."""
        names = [*self._baseline_names(), *["public_only"] * ("public" in splits)]
        if not names:
            return {}
        asked, found = untuned.pooled(texts_of(test)), {}
        if "zero_shot" in names:
            self.pretrain(untuned, splits.get("public"))
            logits = zero_shot_logits(untuned.module.head, self._states_of_names(untuned), asked)
            found["zero_shot"] = _floats(logits)
        for name, split in (("public_only", "public"), ("logistic", "train")):
            if name in names:
                known = splits[split].sample(min(len(splits[split]), MOST_FITTED), seed=0)
                states, classes = _floats(untuned.pooled(texts_of(known))), untuned.module.classes
                found[name] = classification.probe_logits(
                    states, labels_of(known), len(classes), _floats(asked)
                )
        return found

    def score(
        self,
        model: Tuning,
        data: pl.DataFrame,
        settings: ClassificationEvaluation,
        device: torch.device,
    ) -> Evaluation:
        classifier = model.module.to(device)

        @torch.no_grad()
        def logits_of(rows: pl.DataFrame) -> Floats:
            return _floats(classifier(*zip(*texts_of(rows), strict=True)))

        adjustment = self.adjustment(model)
        return classification.score_alone(logits_of, data, self.classes, settings, adjustment)

    def metric_names(self, dataset: TextDataset, settings: ClassificationEvaluation) -> set[str]:
        return classification.metric_names(dataset, "logistic", *self._baseline_names())

    def unit_scores(
        self, model: Tuning, test: pl.DataFrame, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        records = self._unit_by_unit(model, test, device)
        return classification.unit_scores(*records, cap, self.offsets(model))

    def service_losses(self, model: Tuning, test: pl.DataFrame, device: torch.device) -> Floats:
        return classification.service_losses(*self._unit_by_unit(model, test, device))

    @torch.no_grad()
    def _unit_by_unit(
        self, model: Tuning, test: pl.DataFrame, device: torch.device
    ) -> tuple[Floats, Integers, Integers]:
        """Each record's logits, label and unit."""
        model.module.to(device)
        test = test.sort("unit", maintain_order=True)
        units = [texts_of(own) for own in test.partition_by("unit")]
        return _floats(model.logits_apart(units)), labels_of(test), units_of(test)

    @torch.no_grad()
    def apply(self, model: Tuning, request: Request) -> pl.DataFrame:
        records, own = read_texts(request.data, request.format, request.options.keep)
        classifier = model.module.to(resolve_device("auto"))
        cut = classifier.template.count_cut(texts_of(records))
        warn_of_cuts(cut, len(records), self.model.max_input_tokens)
        logits = classifier(*records.to_dict(as_series=False).values())
        return beside(self.predictions(logits, model, request), own)

    def usage(self) -> Usage:
        lines = [PREDICT, ON_FRAME, "", *_without_dplib(self.model, self.data)]
        lines += self.describe_labels()
        return Usage(lines, classification.MEASURED, self.model.pretrained)

    def weights(self, model: Tuning) -> bytes:
        tuned = models.tuned_weights(model.network, model.tokenizer, model.module.head)
        return self.with_counts(tuned, model)

    def from_weights(self, weights: bytes) -> Tuning:
        model = self.build()
        models.load_tuned_weights(model.network, model.tokenizer, weights, model.module.head)
        return self.take_counts(model, weights)

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        model, settings = self.from_weights(weights), self.released_config(weights)
        template = model.module.template  # with the defaults that follow from the kind of model
        settings["model"] |= {"pooling": template.pooling, "prompt": template.prompt}
        files, config = models.hub_files(model.network, model.tokenizer)
        head = model.module.head
        head = head.merged() if isinstance(head, NamedHead) else head
        return files | {HEAD: weights_bytes(head)}, config | {"dplib": settings}

    def from_release(self, folder: Path) -> Tuning:
        plain = self.model_copy(update={"class_names": False})  # a release has them in its weights
        model = plain._tuning(*open_encoder(str(folder), self.model.max_input_tokens))
        load_weights(model.module.head, (folder / HEAD).read_bytes())
        return model

    def _tuning(self, network: Any, tokenizer: Any) -> Tuning:
        inner = network.get_base_model() if hasattr(network, "peft_config") else network
        causal = is_causal(inner)
        template = Template(tokenizer, self.model, self.data.input, causal)
        backbone = Backbone(inner, causal, mean=template.pooling == "mean")
        classes = self.data.classes or ()
        kind = NamedHead if self.class_names else StandardizedHead
        head = kind(inner.config.hidden_size, len(classes))
        classifier = Classifier(backbone, template, classes, head).eval()
        return Tuning(classifier, network, tokenizer, self._cache, self._alone)


def _without_dplib(model: ClassifierModel, data: TextFormat) -> list[str]:
    """Python for the model card, which gives the same logits as the release does in dplib."""
    columns = [*data.input]
    names = [f"texts[{number}]" for number in range(len(columns))]
    if model.prompt:
        known = {MASK: "tokenizer.mask_token"} | dict(zip(columns, names, strict=True))
        parts = enumerate(split_prompt(model.prompt, columns))
        given = " + ".join(known[part] if at % 2 else repr(part) for at, part in parts if part)
    elif len(columns) == 1:
        given = names[0]
    else:
        given = 'texts[0], "\\n".join(texts[1:])'
    pooled = {
        "first": "states[0]",
        "last": "states[-1]",
        "mean": "states.mean(0)",
        "mask": 'states[tokens["input_ids"][0] == tokenizer.mask_token_id][0]',
    }
    return [
        f"# In Python, without dplib. `texts` lists one record's {columns!r}, and the logits",
        f"# are those of {[*(data.classes or ())]!r}. dplib also cuts a record to "
        f"{model.max_input_tokens} tokens.",
        'model = transformers.AutoModel.from_pretrained("FOLDER")',
        'tokenizer = transformers.AutoTokenizer.from_pretrained("FOLDER")',
        'head = safetensors.torch.load_file("FOLDER/head.safetensors")',
        f'tokens = tokenizer({given}, return_tensors="pt")',
        "states = model(**tokens).last_hidden_state[0]",
        f'features = ({pooled[model.pooling or "first"]} - head["centre"]) * head["scale"]',
        'logits = head["weight"] @ features + 0.1 * head["bias"]',
    ]


def _part_of(name: str) -> str:
    return "head" if name.startswith("head.") else "backbone"


def _truncation(model: Tuning, table: pl.DataFrame) -> dict[str, int]:
    return {"records": len(table), "inputs": model.module.template.count_cut(texts_of(table))}


@torch.no_grad()
def _logits(model: Tuning, table: pl.DataFrame) -> Floats:
    return _floats(model.module.head(model.pooled(texts_of(table))))


def _floats(values: torch.Tensor) -> Floats:
    return values.cpu().double().numpy()
