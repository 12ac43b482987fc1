"""Hashes by which the ledger recognizes a table in another order, or with a column more or less.

Unrelated tables share common rows, and ids that count from 1. So a row is hashed alone only if it
has long numbers, and otherwise together with other rows that an unrelated table would not have.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256

import numpy as np
import polars as pl

from dplib.data.hashes import WEAK
from dplib.data.identity import RECORDS_PER_RUN, lowest_hashes
from dplib.data.records import input_columns, joined, record_hashes
from dplib.data.table.config import TableFormat
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

_DISTINCTIVE_DIGITS, _DIGITS_PER_CELL = 12, 6
_ROWS_PER_CHAIN = 10
_CHAINS, _LEAST_CHAINS = 4096, 32  # for all choices of columns together, and for each
_TALLY_BITS = 24
_CHANCE = 0.001  # that unrelated tables share a hash of one kind


def table_hashes(
    format: TableFormat, rows: pl.DataFrame, has_units: bool, most: int | None
) -> Iterator[str]:
    """Hashes of all the declared columns, of each alone, and of all but any one."""
    columns = [*_hashed_columns(format, rows)]
    whole = np.sum(columns, axis=0)  # (N,); a sum has no order, and a column can be taken out
    choices = [whole, *(whole - column for column in columns if len(columns) > 2)]
    alone = _is_distinctive(rows).to_numpy()
    yield from lowest_hashes("row", map(str, (whole - columns[-1])[alone]), most)
    yield from lowest_hashes("tally", filter(None, map(_tally, [*choices, *columns])), None)
    ids = _hashed("", rows["unit"]) if has_units else None
    for choice in choices:
        chains = _chains(choice, ids, max(_CHAINS // len(choices), _LEAST_CHAINS))
        yield from lowest_hashes("chain", chains, None)
    weak = _kinds_shared_by_chance(rows)
    for each in record_hashes(rows, pl.repeat(False, rows.height, eager=True), has_units, most):
        yield WEAK + each if each.partition(":")[0] in weak else each


def _is_distinctive(rows: pl.DataFrame) -> pl.Series:
    """Which rows have many digits in numbers that no other row has."""
    total = pl.repeat(0, rows.height, eager=True)
    for column in rows.select("^number:.*$"):
        digits = column.cast(pl.String).str.replace_all(r"e.*|\D", "").str.strip_chars("0")
        total += digits.str.len_bytes().clip(0, _DIGITS_PER_CELL).fill_null(0) * column.is_unique()
    return total >= _DISTINCTIVE_DIGITS


def _hashed_columns(format: TableFormat, rows: pl.DataFrame) -> Iterator[np.ndarray]:
    """The inputs and then the label, by their names and not by their places in the lists."""
    for name in format.without_label.numbers:
        yield _hashed(name, rows[f"number:{name}"])
    lists = [(name, f"category:{name}", values) for name, values in format.categories.items()]
    for name, column, values in [*lists, (format.label, "label", format.classes)]:
        cells = rows[column]
        yield _hashed(name, pl.Series(map(fold_label, values)).gather(cells) if values else cells)


def _hashed(name: str, cells: pl.Series) -> np.ndarray:
    name, values = fold(name), cells.to_list()
    hashes = {cell: sha256(f"{name}|{cell}".encode()).digest()[:8] for cell in set(values)}
    return np.frombuffer(b"".join(map(hashes.__getitem__, values)), "<u8")


def _tally(rows: np.ndarray) -> str | None:
    """How often each row occurs, if the counts are too varied to come up again by chance."""
    distinct, counts = np.unique(rows, return_counts=True)
    # Two Poisson counts near n are equal about once in sqrt(4 pi n). Equal counts may be by design.
    if np.log2(4 * np.pi * np.unique(counts)).sum() / 2 < _TALLY_BITS:
        return None
    return f"{distinct.tolist()}{counts.tolist()}"


def _chains(rows: np.ndarray, ids: np.ndarray | None, most: int) -> Iterable[str]:
    """Neighbours in the order of their hashes, among the rows that occur once.

    Strangers have such a row once too with a chance of at most 1/e, so they rarely have a whole
    chain, while an export that keeps most of the rows has many.
    """
    pools = [rows]
    if ids is not None:  # a stranger with the same id is likely to have a row that is very common
        _, inverse, counts = np.unique(rows, return_inverse=True, return_counts=True)
        pools.append((rows + ids)[4 * counts[inverse] <= len(rows)])
    for pool in pools:
        distinct, counts = np.unique(pool, return_counts=True)
        once = distinct[counts == 1][: most + _ROWS_PER_CHAIN].tolist()
        for start in range(len(once) - _ROWS_PER_CHAIN + 1):
            yield str(once[start : start + _ROWS_PER_CHAIN])


def _kinds_shared_by_chance(rows: pl.DataFrame) -> set[str]:
    """The kinds of `record_hashes` that another sample of such people may have too."""
    size, copies = rows.height, joined(rows, input_columns(rows)).unique_counts().cast(pl.Float64)
    alike = (copies * (copies - 1)).sum() / max(size * (size - 1), 1)  # the chance for two rows
    numbers = rows["unit"].str.replace_all(r"\D", "").cast(pl.Float64, strict=False).drop_nulls()
    gaps = numbers.unique().sort().diff()
    ids_count_up = (gaps <= 10).sum() > len(gaps) / 2
    is_weak = {
        "unit": ids_count_up and size * alike > _CHANCE,
        "run": size**2 * alike**RECORDS_PER_RUN > _CHANCE,
        "all": size * alike > 1,
    }
    return {kind for kind in is_weak if is_weak[kind]}
