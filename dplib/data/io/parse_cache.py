"""Read each distinct text of a column once. Ids and times repeat, so they are few beside rows."""

from collections.abc import Callable

import numpy as np
import polars as pl

# An invisible character after an id would make two units of one household.
PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"
_MAX_ENTRIES = 2_000_000
_SAMPLED, _LONG_RUN = 256, 8


def trimmed(text: pl.Series) -> pl.Series:
    """Without padding, and null where nothing else is there."""
    return text.str.strip_chars(PADDING).replace("", None)


class ParseCache:
    """The texts seen so far, each with the result of `read` as a row of `parsed`."""

    parsed: pl.DataFrame
    _held: pl.Series

    def __init__(self, read: Callable[[pl.Series], pl.DataFrame]) -> None:
        self._read = read
        self._clear()

    def rows_of(self, text: pl.Series) -> pl.Series:
        """Where each text is in `parsed`, until the next call. Null stays null."""
        if self.parsed.height > _MAX_ENTRIES:
            self._clear()
        if text.head(_SAMPLED).rle().len() * _LONG_RUN < _SAMPLED <= text.len():
            lengths, texts = text.rle().struct.unnest()
            return self._insert(texts).gather(np.repeat(np.arange(len(texts)), lengths.to_numpy()))
        return self._insert(text)

    def _insert(self, text: pl.Series) -> pl.Series:
        # polars numbers new categories in turn, and keeps them while some column holds them.
        self._held = text.cast(self._held.dtype)
        rows = self._held.to_physical()
        size = rows.to_frame("row").select(pl.col("row").max() + 1).item() or 0
        if size > self.parsed.height:
            new = pl.int_range(self.parsed.height, size, dtype=pl.UInt32, eager=True)
            texts = new.cat.to(self._held.dtype).cast(pl.String)
            self.parsed = pl.concat([self.parsed, self._read(texts)], rechunk=True)
        return rows

    def _clear(self) -> None:
        self._held = pl.Series(dtype=pl.Categorical(pl.Categories.random()))
        self.parsed = self._read(pl.Series(dtype=pl.String))
