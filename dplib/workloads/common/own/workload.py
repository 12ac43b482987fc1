"""What a workload on records adds to train a model of the user's own."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl
import safetensors.torch
import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.table.config import TableFormat
from dplib.data.text.config import TextFormat
from dplib.errors import InputError
from dplib.privacy.clipping import stand_in_like
from dplib.privacy.clipping.bound.state import forgetting, unchanged
from dplib.privacy.clipping.validation.dry_run import Generators
from dplib.report.card import PREDICT, Usage
from dplib.training.objective import Objective
from dplib.workloads.common.applying import Given, read_texts, warn_of_cuts
from dplib.workloads.common.arrays.model import ArrayModel, Features
from dplib.workloads.common.arrays.workload import ArrayRecords, ArrayWorkload
from dplib.workloads.common.own.config import Factory, Tokenizer
from dplib.workloads.common.own.factory import call_factory, trusted_factory
from dplib.workloads.common.own.network import OwnNetwork, OwnTextNetwork
from dplib.workloads.common.own.shapes import TableShape, TextShape
from dplib.workloads.common.own.tokens import Tokens, open_tokens
from dplib.workloads.common.predictor import Predictor, Request
from dplib.workloads.common.text.arrays import TextModel, describe_texts, text_columns_of
from dplib.workloads.common.text.template import texts_of

_STARTED_FROM = "Whatever the factory's code or initial weights had taken from this same data."
_VOCABULARY = "Whatever the pretrained tokenizer's vocabulary had taken from these same texts."


class OwnModel(ArrayWorkload):
    """The first base of a workload whose network a factory builds. The second reads and scores."""

    workload: Factory
    model: None
    options: dict[str, Any]
    code: dict[str, str] | None = None  # the hash of each module of the user's, once it is trained

    @abstractmethod
    def shape(self) -> Any:
        """What the factory is given."""

    @abstractmethod
    def _example_inputs(self) -> Tensor:
        """Three made-up records, as `inputs` would give them."""

    def _wrap(self, module: nn.Module) -> ArrayModel:
        return ArrayModel(self._head(OwnNetwork(module, self.shape().outputs)))

    def around(self, module: nn.Module) -> ArrayModel:
        model = self._wrap(module)
        _network_of(model).try_on(self._example_inputs(), self.workload)
        return model.eval()

    def _new_model(self) -> ArrayModel:
        return self.around(call_factory(self.workload, self.shape(), self.options))

    def config(self) -> dict[str, Any]:
        # A paid model is found by its config before its code is known.
        return self.model_dump(mode="json", exclude=None if self.code else {"code"})

    def caveats(self) -> tuple[str, ...]:
        return (*super().caveats(), _STARTED_FROM)

    def records(self, model: ArrayModel, table: pl.DataFrame) -> ArrayRecords:
        if id(table) not in self._features:
            self._features[id(table)] = table, Features(self.inputs(table), self._example_inputs())
        return super().records(model, table)

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        _network_of(model).restore_modes()  # so that dropout works, and BatchNorm is refused
        return super().objective(model, table)  # type: ignore[safe-super]

    def outputs(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        return super().outputs(model.eval(), table)

    def outputs_unit_by_unit(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        """Neither the network's state nor its random draws may pass from one unit to the next."""
        units = self.inputs(table).split(table["unit"].rle().struct.field("len").to_list())
        device, found = model.device, []
        generators = Generators(device)
        with unchanged(model.eval()), torch.no_grad():
            for own in units:
                generators.seed(0)
                with forgetting(model):
                    found.append(model(own.to(device, copy=True)).cpu())
        generators.restore()
        return torch.cat(found)

    def predictor(
        self, folder: Path, code: str | None = None, module: nn.Module | None = None
    ) -> Predictor:
        if module is not None:
            return Predictor(folder, self, module)
        trusted = trusted_factory(self.workload, self.code, code)
        return Predictor(folder, self.model_copy(update={"workload": trusted}))

    def usage(self) -> Usage:
        return self._own_usage(super().usage())  # type: ignore[safe-super]

    def _own_usage(self, usage: Usage) -> Usage:
        """The same ways to use the release, each of which names the factory."""
        named = f'"FOLDER", workload="{self.workload}"'
        lines = [line.replace('"FOLDER"', named) for line in usage.lines]
        lines = [
            f"{line} --workload {self.workload}" if line == PREDICT else line for line in lines
        ]
        return usage._replace(lines=lines)


def _network_of(model: ArrayModel) -> OwnNetwork:
    return next(each for each in model.modules() if isinstance(each, OwnNetwork))


def made_up_floats(*shape: int) -> Tensor:
    """Three records of this shape, with values in (0, 1)."""
    return stand_in_like({"inputs": torch.empty(1, *shape)})["inputs"]


def table_shape(format: TableFormat, outputs: int) -> TableShape:
    """The shape of the rows of `inputs_of`."""
    numbers = [*format.without_label.numbers]
    names = [*numbers, *(f"{name} missing" for name in numbers)]
    for name, choices in format.categories.items():
        names += [*(f"{name}={choice}" for choice in choices), f"{name} missing"]
    return TableShape(len(names), tuple(names), outputs)


class OwnTextModel(OwnModel):
    """Its inputs are rows of token ids."""

    kind: Literal["text"] = "text"
    data: TextFormat
    tokenizer: Tokenizer

    _tokens: Tokens | None = PrivateAttr(default=None)
    _release: Path | None = None

    @property
    def tokens(self) -> Tokens:
        self._tokens = self._tokens or open_tokens(self.tokenizer, self._release)
        return self._tokens

    def opened_in(self, folder: Path) -> Self:
        copy = self.model_copy()
        copy._release = folder
        return copy

    def caveats(self) -> tuple[str, ...]:
        return (*super().caveats(), _VOCABULARY) if self.tokenizer.pretrained else super().caveats()

    def _text_shape(self, outputs: int) -> TextShape:
        return TextShape(self.tokens.vocab_size, self.tokens.length, outputs)

    def inputs(self, table: pl.DataFrame) -> Tensor:
        return self.tokens(texts_of(table))

    def _example_inputs(self) -> Tensor:
        return self.tokens.made_up()

    def _wrap(self, module: nn.Module) -> ArrayModel:
        network = OwnTextNetwork(module, self.shape().outputs, self.tokens.digest())
        return TextModel(self._head(network), self.data.input, self.tokens)

    def check(self, model: ArrayModel, splits: Splits) -> list[str]:
        records = texts_of(splits["train"])
        if not (cut := self.tokens.count_cut(records)):
            return []
        return [
            f"{cut:,} of {len(records):,} training inputs are over {self.tokens.length} tokens, "
            "and lose their end; to keep them whole, raise `tokenizer.max_length`"
        ]

    def from_weights(self, weights: bytes) -> ArrayModel:
        self._check_tokenizer(weights)
        return super().from_weights(weights)

    def export(self, weights: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
        self._check_tokenizer(weights)
        files, config = super().export(weights)
        return files | self.tokens.files(), config

    def _check_tokenizer(self, weights: bytes) -> None:
        stored = safetensors.torch.load(weights)
        digests = (stored[name] for name in stored if name.endswith(".tokenizer_digest"))
        if not all(torch.equal(each, self.tokens.digest()) for each in digests):
            raise InputError(
                "the tokenizer in `tokenizer.pretrained` has changed since this training; put the "
                "earlier one back under that name, or name the new one otherwise and so train again"
            )

    def input_columns(self) -> list[str]:
        return text_columns_of(self.data)

    def _read(self, request: Request) -> Given:
        records, own = read_texts(request.data, request.format, request.options.keep)
        warn_of_cuts(self.tokens.count_cut(texts_of(records)), len(records), self.tokens.length)
        return records, own

    def _describe_inputs(self) -> list[str]:
        return describe_texts(self.data)
