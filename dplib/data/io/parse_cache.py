"""Read each distinct text of a column once. Ids and times repeat, so they are few beside rows."""

from collections.abc import Callable

import numpy as np
import polars as pl

# An invisible character after an id would make two units of one household.
PADDING = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"
_REMEMBERED = 2_000_000
_GLANCE, _LONG_RUN = 256, 8


def trimmed(text: pl.Series) -> pl.Series:
    """Without padding, and null where nothing else is there."""
    return text.str.strip_chars(PADDING).replace("", None)


class ParseCache:
    """The texts seen so far, with what `read` made of each: a row of `meanings`."""

    meanings: pl.DataFrame
    _held: pl.Series

    def __init__(self, read: Callable[[pl.Series], pl.DataFrame]) -> None:
        self._read = read
        self._forget()

    def rows_of(self, text: pl.Series) -> pl.Series:
        """Where each text is in `meanings`, until the next call. Null stays null."""
        if self.meanings.height > _REMEMBERED:
            self._forget()
        if text.head(_GLANCE).rle().len() * _LONG_RUN < _GLANCE <= text.len():
            lengths, texts = text.rle().struct.unnest()
            return self._learn(texts).gather(np.repeat(np.arange(len(texts)), lengths.to_numpy()))
        return self._learn(text)

    def _learn(self, text: pl.Series) -> pl.Series:
        # polars numbers new categories in turn, and keeps them while some column holds them.
        self._held = text.cast(self._held.dtype)
        rows = self._held.to_physical()
        size = rows.to_frame("row").select(pl.col("row").max() + 1).item() or 0
        if size > self.meanings.height:
            new = pl.int_range(self.meanings.height, size, dtype=pl.UInt32, eager=True)
            texts = new.cat.to(self._held.dtype).cast(pl.String)
            self.meanings = pl.concat([self.meanings, self._read(texts)], rechunk=True)
        return rows

    def _forget(self) -> None:
        self._held = pl.Series(dtype=pl.Categorical(pl.Categories.random()))
        self.meanings = self._read(pl.Series(dtype=pl.String))
