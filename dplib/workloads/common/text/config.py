"""An experiment on text: its language model, its adapters and its evaluation."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from dplib.params.experiments import Experiment, NllPublication, TransformerSize
from dplib.params.fields import Count, Decay, OneOrSeveral, Positive, Settings, Words, unless_set
from dplib.params.training import Training


class Lora(Settings):
    """Low-rank adapters: a weight W acts as W + scale * B A, and W stays as it is."""

    rank: Annotated[Count, Field(le=1024)] = 2
    scale: Positive = 8.0
    modules: Annotated[tuple[Words, ...] | None, OneOrSeveral] = None
    last_layers: Count | None = None
    freeze_a: bool = False


class FreshModel(TransformerSize):
    """The size of a GPT-2 over bytes that starts from random weights."""

    width: Count = 64
    depth: Count = 2
    heads: Count = 2
    init_std: Positive = unless_set(0.02)


class TextTraining(Training):
    """Defaults for tuning a language model."""

    steps: Count = 100
    batch_size: Count = 64
    learning_rate: Positive = 0.003
    ema: Decay = 0.0


class TextExperiment(Experiment):
    """What generation and classification share."""

    model: Any  # with `pretrained`
    records_per_unit: Count = 8
    release: NllPublication = NllPublication()

    @property
    def starts(self) -> list[str]:
        return [*super().starts, *filter(None, [self.model.pretrained])]


MASK = "mask"
Pooling = Literal["first", "last", "mean", "mask"]
SENTENCE_ENCODER = {"pretrained": "intfloat/e5-small-v2", "lora": "none", "pooling": "mean"}


def split_prompt(prompt: str, columns: Sequence[str]) -> list[str]:
    """Its words, the name of an input column or of the mask, its next words, and so on."""
    return re.split(f"{{({'|'.join(map(re.escape, [*columns, MASK]))})}}", prompt)
