"""What the models share that read each text as one array: of its ids, or of its features."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from torch import Tensor, nn

from dplib.data.text.config import TextFormat
from dplib.errors import InputError
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.text.template import Texts, texts_of

_MOST_TERMS = 20_000


def describe_texts(format: TextFormat) -> list[str]:
    """What a `TextModel` reads in Python, as comments for a model card."""
    return [f"# In place of `inputs`, pass a list of texts for each of {[*format.input]!r}."]


def text_columns_of(format: TextFormat) -> list[str]:
    """The columns that a release reads in a file of texts."""
    return [*dict.fromkeys(filter(None, (*format.input, *format.where, format.unit)))]


def word_weights(known: pl.DataFrame, asked: pl.DataFrame) -> tuple[Any, Any]:
    """Sparse TF-IDF features of both tables, for a yardstick. They are fitted without privacy."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    fitted, new = (["\n".join(each) for each in texts_of(rows)] for rows in (known, asked))
    words = TfidfVectorizer(
        token_pattern=r"\w+|\S", ngram_range=(1, 2), max_features=_MOST_TERMS, sublinear_tf=True
    )
    return words.fit_transform(fitted), words.transform(new)


class TextModel(ArrayModel):
    """Takes a list of texts for each input column, or else the array that they are read as."""

    def __init__(
        self, head: nn.Module, columns: Sequence[str], read: Callable[[list[Texts]], Tensor]
    ) -> None:
        super().__init__(head)
        self.columns, self.read = tuple(columns), read

    def forward(self, *texts: Any) -> Tensor:
        if len(texts) == 1 and isinstance(texts[0], Tensor):
            return super().forward(texts[0])
        lists = [column for column in texts if not isinstance(column, str)]
        if not len(lists) == len(texts) == len(self.columns) or len({*map(len, lists)}) > 1:
            raise InputError(f"pass a list of texts, all equally long, for each of {self.columns}")
        return super().forward(self.read([*zip(*texts, strict=True)]).to(self.device))
