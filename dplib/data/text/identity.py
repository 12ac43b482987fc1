"""Hashes by which the ledger recognizes texts that were exported again or added to."""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from dplib.data.identity import is_beyond_chance
from dplib.data.records.identity import lowest_hashes, runs, whole, without_boilerplate
from dplib.data.records.table import content_columns

_DISTINCTIVE_CHARACTERS = 60  # unrelated people write shorter texts alike


def passage_hashes(own: pl.DataFrame, has_authors: bool, most: int | None) -> Iterator[str]:
    """Hashes of the distinctive passages: all, or at `most` so many of each kind.

    A long text is hashed alone. A short one is hashed together with the rest of its record, with
    its unit's other texts, with its neighbours, or with all the texts.
    """
    names, own = text_columns(own), folded_texts(own)
    columns = [own[name].to_list() for name in names]
    record = pl.concat_str(names, separator="\n")
    # A stock question with its stock answer is common, but not from one and the same author.
    signed = pl.concat_str("unit", record, separator="\n") if has_authors else record
    usual = record.is_in(without_boilerplate(own.select(record).to_series().to_list()))
    short = ([text for text in texts if not _is_distinctive(text)] for texts in columns)
    passages = {
        "text": chain(*map(without_boilerplate, columns)),
        "record": own.filter(usual).select(signed).to_series(),
        "unit": _by_author(own, record) if has_authors else [],
        "run": chain(*map(runs, short)),
        "all": chain(*map(whole, columns)),
    }
    for kind, found in passages.items():
        yield from lowest_hashes(kind, filter(_is_distinctive, found), most)


def shares_too_many_texts(public: pl.DataFrame, private: pl.DataFrame) -> bool:
    """Whether more of the public texts are among the private ones than strangers would share."""
    public, private = folded_texts(public), folded_texts(private)
    known = chain(*(private[name] for name in text_columns(private)))
    offered = set(_longest_texts(public))
    return is_beyond_chance(offered, known, _longest_texts(private), private["unit"])


def _longest_texts(records: pl.DataFrame) -> pl.Series:
    """One text stands for its record, since another data set may read other columns of it."""
    rows = records.select(text_columns(records)).iter_rows()
    return pl.Series([max(row, key=len) for row in rows])


def _is_distinctive(text: str) -> bool:
    return len(text) >= _DISTINCTIVE_CHARACTERS


def _by_author(table: pl.DataFrame, record: pl.Expr) -> list[str]:
    authors = table.group_by("unit").agg(texts=record.unique().sort().str.join("\n"))
    return [f"{unit}\n{texts}" for unit, texts in authors.iter_rows() if _is_distinctive(texts)]


def text_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name != "label"]


def folded_texts(table: pl.DataFrame) -> pl.DataFrame:
    """The table without what another export may change in its texts: case and spacing."""
    return table.with_columns(
        pl.col(text_columns(table)).str.to_lowercase().str.replace_all(r"\s+", " ")
    )
