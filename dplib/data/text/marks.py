"""Marks by which the ledger knows texts again, after they are exported anew or added to."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256

import polars as pl

from dplib.data.marks import file_marks
from dplib.data.text.table import folded_texts, text_columns
from dplib.params.datasets import TextDataset

_MARKS_PER_KIND = 1024
_DISTINCTIVE_CHARACTERS = 60  # unrelated people write shorter texts alike
_TEXTS_PER_RUN = 8


def text_marks(dataset: TextDataset, table: pl.DataFrame) -> list[str]:
    """The path and hash of each file, and hashes of some of the distinctive passages.

    One shared mark ties two data sets to one budget. So a long text is marked alone, and a short
    one only in company: of the rest of its record, of its unit's other texts, of its neighbours,
    or of all the texts. The test file counts too, since figures about it may be published.
    """
    own = table.filter(pl.col("side").is_null() | (pl.col("side") == "train"))
    marks = {*file_marks(dataset.path), *passage_marks(own, bool(dataset.unit), _MARKS_PER_KIND)}
    if dataset.test_path:
        test = table.filter(pl.col("side") == "test")
        # Not by its path, or a shared benchmark would put others' runs into our statements.
        marks |= {mark for mark in file_marks(dataset.test_path) if mark.startswith("content:")}
        marks |= {*passage_marks(test, bool(dataset.unit), _MARKS_PER_KIND)}
    return sorted(marks)


def passage_marks(own: pl.DataFrame, has_authors: bool, most: int | None = None) -> Iterator[str]:
    """Hashes of the distinctive passages: all, or at `most` so many of each kind."""
    names, own = text_columns(own), folded_texts(own)
    columns = [own[name].to_list() for name in names]
    record = pl.concat_str(names, separator="\n")
    # A stock question with its stock answer is common, but not from one and the same author.
    signed = pl.concat_str("unit", record, separator="\n") if has_authors else record
    usual = record.is_in(_without_boilerplate(own.select(record).to_series().to_list()))
    passages = {
        "text": (text for texts in columns for text in _without_boilerplate(texts)),
        "record": own.filter(usual).select(signed).to_series(),
        "unit": _by_author(own, record) if has_authors else [],
        "run": (run for texts in columns for run in _runs_of_short_texts(texts)),
        "all": ("\n".join(sorted(set(texts))) for texts in columns if len(set(texts)) > 20),
    }
    return (f"{kind}:{mark}" for kind, found in passages.items() for mark in _pick(found, most))


def _by_author(table: pl.DataFrame, record: pl.Expr) -> list[str]:
    authors = table.group_by("unit").agg(texts=record.unique().sort().str.join("\n"))
    distinctive = authors.filter(pl.col("texts").str.len_chars() >= _DISTINCTIVE_CHARACTERS)
    return [f"{unit}\n{texts}" for unit, texts in distinctive.iter_rows()]


def _without_boilerplate(texts: list[str]) -> list[str]:
    """A text that is repeated more than is usual here, such as a notice, is common elsewhere."""
    copies = Counter(texts)
    usual = statistics.median_low(copies.values()) if copies else 0
    return [text for text, count in copies.items() if count <= usual]


def _runs_of_short_texts(texts: list[str]) -> Iterator[str]:
    short = [text for text in texts if len(text) < _DISTINCTIVE_CHARACTERS]
    for start in range(len(short) - _TEXTS_PER_RUN + 1):
        run = short[start : start + _TEXTS_PER_RUN]
        # Among few stock phrases, the same run comes up by chance, above all in sorted files.
        if len(set(run)) == _TEXTS_PER_RUN and run != sorted(run):
            yield "\n".join(run)


def _pick(passages: Iterable[str], most: int | None) -> list[str]:
    # The lowest hashes, so that two data sets that share many passages pick some of the same.
    distinctive = (each for each in passages if len(each) >= _DISTINCTIVE_CHARACTERS)
    hashes = {sha256(passage.encode()).hexdigest() for passage in distinctive}
    return heapq.nsmallest(most or len(hashes), hashes)
