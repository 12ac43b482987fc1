"""The regression of texts: a linear head on the pooled states of a frozen encoder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import polars as pl
import torch
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.text.config import TextFormat
from dplib.evaluation.bootstrap import Floats
from dplib.report.card import Usage
from dplib.training.objective import Objective
from dplib.training.weights import load_weights, weights_bytes
from dplib.workloads.common import head as centring
from dplib.workloads.common.applying import Given, read_texts, warn_of_cuts
from dplib.workloads.common.arrays.model import ArrayModel, Features
from dplib.workloads.common.arrays.workload import ArrayRecords
from dplib.workloads.common.head import Centring, StandardizedHead
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.text import models
from dplib.workloads.common.text.arrays import TextModel, describe_texts, text_columns_of
from dplib.workloads.common.text.backbone import (
    Backbone,
    check_padding,
    collate,
    in_batches,
    is_causal,
    open_encoder,
)
from dplib.workloads.common.text.states import FrozenStates
from dplib.workloads.common.text.template import Template, Texts, example_records, texts_of
from dplib.workloads.common.text.tokens import on_device
from dplib.workloads.common.text.workload import PRETRAINING, cut_warnings
from dplib.workloads.regression.evaluation import Yardstick, ridge
from dplib.workloads.regression.model import OUTPUTS, RegressionHead, SkewedHead
from dplib.workloads.regression.text_config import Encoder
from dplib.workloads.regression.workload import CalibratedRegression

_HEAD_FILE = "head.safetensors"

_ROWS_AT_ONCE = 2048


class PooledStates(nn.Module):
    """From records to their pooled states. Without a `cache`, nothing of them is kept."""

    def __init__(
        self, name: str, settings: Encoder, columns: Sequence[str], cache: Path | None, alone: bool
    ) -> None:
        super().__init__()
        network, self.tokenizer = open_encoder(name, settings.max_input_tokens)
        causal, self._cache = is_causal(network.requires_grad_(False)), cache
        self.template = Template(self.tokenizer, settings, columns, causal)
        self.backbone = Backbone(network, causal, mean=settings.pooling == "mean")
        self.width: int = network.config.hidden_size
        self._alone = alone

    @cached_property
    def _frozen(self) -> FrozenStates:
        return FrozenStates(self.backbone, None, self._cache, self._alone)

    def cached(self, records: Sequence[Texts], device: torch.device) -> Tensor:
        """The states on the CPU. Those that the cache lacks are computed on `device`."""
        if not self._cache:
            return self.to(device)(records).cpu()
        return self._frozen.batch(self.template.rows(records), device)["states"][:, 0]

    @torch.no_grad()
    def forward(self, records: Sequence[Texts]) -> Tensor:
        rows, device = self.template.rows(records), self.backbone.network.device
        states = torch.empty(len(rows), self.width, device=device)
        for numbers in in_batches(rows, device):
            states[numbers] = self.backbone(on_device(collate([rows[n] for n in numbers]), device))
        return states


class TextFeatures(Features):
    """Each record's state, computed when it is first drawn, and then kept in memory."""

    def __init__(self, table: pl.DataFrame, width: int) -> None:
        made_up = torch.randn(3, width, generator=torch.Generator().manual_seed(0)) / width**0.5
        super().__init__(torch.empty(len(table), 0), made_up)
        self._table = table

    def of(self, model: Any, rows: Tensor) -> Tensor:
        if len(new := rows[~self._known[rows]]):
            self._values[new] = model.read.cached(texts_of(self._table[new.numpy()]), model.device)
            self._known[new] = True
        return self._values.index_select(0, rows)


class TextRegression(CalibratedRegression):
    """Its model takes a list of texts for each input column, or else their pooled states."""

    HEAD: ClassVar[type[RegressionHead]] = SkewedHead

    kind: Literal["text"] = "text"
    data: TextFormat
    model: Encoder
    paid_centring: bool

    def statistics(self) -> dict[str, float]:
        return (centring.SHARES if self.paid_centring else {}) | super().statistics()

    def caveats(self) -> tuple[str, ...]:
        return (*super().caveats(), PRETRAINING)

    def _new_model(self) -> ArrayModel:
        return self._model_on(self.model.pretrained)

    def _model_on(self, encoder: str) -> ArrayModel:
        states = PooledStates(encoder, self.model, self.data.input, self._cache, self._alone)
        head = self._head(StandardizedHead(states.width, OUTPUTS))
        return TextModel(head, self.data.input, states).eval()

    def pretrain(self, model: Any, public: pl.DataFrame | None) -> None:
        model.head.network.standardize_on(model.read(example_records(len(self.data.input))))
        super().pretrain(model, public)

    def check(self, model: Any, splits: Splits) -> list[str]:
        check_padding(model.read.backbone, self.model.pretrained, self.model.max_input_tokens)
        train = texts_of(splits["train"])
        counts = {"records": len(train), "inputs": model.read.template.count_cut(train)}
        return cut_warnings(counts, self.model)

    def inputs(self, table: pl.DataFrame) -> Tensor:
        return _states(self.build(), table)

    def records(self, model: Any, table: pl.DataFrame) -> ArrayRecords:
        if id(table) not in self._features:
            self._features[id(table)] = table, TextFeatures(table, model.read.width)
        return super().records(model, table)

    def objective(self, model: Any, table: pl.DataFrame) -> Objective:
        objective = super().objective(model, table)
        if not self.paid_centring:
            return objective
        paid = Centring(model.head.network, table, self.records(model, table).features_of)
        return replace(objective, statistics={**paid.statistics, **objective.statistics})

    @torch.no_grad()
    def outputs(self, model: Any, table: pl.DataFrame) -> Tensor:
        return model(_states(model, table).to(model.device)).cpu()

    @torch.no_grad()
    def outputs_unit_by_unit(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        units = (texts_of(own) for own in table.partition_by("unit"))
        return torch.cat([model(*zip(*records, strict=True)).cpu() for records in units])

    @torch.no_grad()
    def _network_outputs(self, model: Any, table: pl.DataFrame) -> Tensor:
        """On the states that the steps have read, which spares running the encoder again."""
        units = _states(model, table).split(table["unit"].rle().struct.field("len").to_list())
        return torch.cat([model.head.network(own.to(model.device)).cpu() for own in units])

    def _yardsticks(self, device: torch.device) -> dict[str, Yardstick]:
        model = self.build().to(device)

        def features(known: pl.DataFrame, asked: pl.DataFrame) -> tuple[Floats, Floats]:
            fitted, new = (_states(model, rows).double() for rows in (known, asked))
            scale = float((fitted - fitted.mean(0)).norm(dim=1).mean()) or 1.0
            return (fitted / scale).numpy(), (new / scale).numpy()

        return {"ridge": partial(ridge, features)}

    def _answer(self, model: Any, records: pl.DataFrame) -> Tensor:
        cut = model.read.template.count_cut(texts_of(records))
        warn_of_cuts(cut, len(records), self.model.max_input_tokens)
        return super()._answer(model, records)

    def _read(self, request: Request) -> Given:
        return read_texts(request.data, request.format, request.options.keep)

    def input_columns(self) -> list[str]:
        return text_columns_of(self.data)

    def _describe_inputs(self) -> list[str]:
        return describe_texts(self.data)

    def usage(self) -> Usage:
        return super().usage()._replace(pretrained=self.model.pretrained)

    def weights(self, model: Any) -> bytes:
        return models.tuned_weights(model.read.backbone.network, model.read.tokenizer, model.head)

    def from_weights(self, weights: bytes) -> ArrayModel:
        model: Any = self.build()
        network, tokenizer = model.read.backbone.network, model.read.tokenizer
        models.load_tuned_weights(network, tokenizer, weights, model.head)
        return model

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        model: Any = self.from_weights(weights)
        files, config = models.hub_files(model.read.backbone.network, model.read.tokenizer)
        return files | {_HEAD_FILE: weights_bytes(model.head)}, config | {"dplib": self.config()}

    def from_release(self, folder: Path) -> ArrayModel:
        model = self._model_on(str(folder))
        load_weights(model.head, (folder / _HEAD_FILE).read_bytes())
        return model


def _states(model: Any, table: pl.DataFrame) -> Tensor:
    pieces = (texts_of(rows) for rows in table.iter_slices(_ROWS_AT_ONCE))
    return torch.cat([model.read.cached(records, model.device) for records in pieces])
