"""Notice private data among the records that are declared public.

The ledger keeps a sample of a data set's marks. Here every mark is taken, so that a small part is
known again too.
"""

from hashlib import sha256

import polars as pl
from scipy.special import bdtr

from dplib.data.header import fold
from dplib.data.marks import file_marks, stretch_marks, week_marks
from dplib.data.splits import part_public
from dplib.data.text.marks import passage_marks
from dplib.data.text.reading import read_public
from dplib.data.text.table import folded_texts, text_columns
from dplib.params.datasets import SeriesDataset, TextDataset

_FEW_TEXTS = 10
_SLACK = 0.9  # people elsewhere may use stock phrases somewhat more
_CHANCE = 0.01  # of refusing strangers, at most; a miss would cost far more


def public_marks(dataset: SeriesDataset | TextDataset, path: str, table: pl.DataFrame) -> list[str]:
    """Every mark of the files in `path`, the data set's `public_path`, given its ingested table."""
    if isinstance(dataset, TextDataset):
        public = read_public(dataset, path)
        marks = {*passage_marks(public, has_authors=False)}  # as data without a `unit` has them
    else:
        public, marks = part_public(table)[1], set()
    return sorted(marks.union(file_marks(path), every_mark(dataset, public)))


def every_mark(dataset: SeriesDataset | TextDataset, records: pl.DataFrame) -> set[str]:
    """Marks of all the contents, and of each id under the name of its column."""
    if isinstance(dataset, TextDataset):
        marks = {*passage_marks(records, bool(dataset.unit))}
    else:
        marks = {*week_marks(records), *stretch_marks(records, dataset.frequency)}
    if dataset.unit:
        named = (f"{fold(dataset.unit)}|{unit}" for unit in records["unit"].unique())
        marks |= {f"id:{sha256(name.encode()).hexdigest()}" for name in named}
    return marks


def shares_too_many_texts(public: pl.DataFrame, private: pl.DataFrame) -> bool:
    """Whether more of the public texts are among the private ones than strangers would share.

    A stranger's text is new about as often as a private one has a single author (Good-Turing).
    """
    public, private = folded_texts(public), folded_texts(private)
    texts = set(_longest_texts(public))
    new = texts.difference(*(private[name] for name in text_columns(private)))
    authors = pl.col("unit").n_unique().over("text")
    written = pl.DataFrame({"unit": private["unit"], "text": _longest_texts(private)})
    novelty = written.select((authors == 1).mean()).item()
    is_unlikely = bdtr(len(new), len(texts), _SLACK * novelty) < _CHANCE
    return len(texts - new) > _FEW_TEXTS and bool(is_unlikely)


def _longest_texts(records: pl.DataFrame) -> list[str]:
    """One text stands for its record, since another data set may read other columns of it."""
    return [max(row, key=len) for row in records.select(text_columns(records)).iter_rows()]
