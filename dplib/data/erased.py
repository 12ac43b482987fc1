"""The units that `dplib erase` has removed, which every reader leaves out of later exports."""

import hmac
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256

import polars as pl

from dplib.data.ids import LEFT_OUT, folded_ids, with_plain_spaces
from dplib.data.io.parse_cache import PADDING


def keyed_hash(key: str, text: str) -> str:
    """A hash that nobody can compute, or test a guess against, without the key."""
    return hmac.digest(key.encode(), text.encode(), "sha256")[:16].hex()


def id_hashes(key: str, ids: Iterable[str]) -> set[str]:
    """The hashes under which ids are listed. They hold for every value of `similar_ids`."""
    given = pl.Series([*ids], dtype=pl.String)
    return {keyed_hash(key, each) for exact in (True, False) for each in _compared(given, exact)}


class ErasedUnits:
    """Recognises the ids of erased units. The answer for an id depends on that id alone."""

    def __init__(self, hashes: Mapping[str, Collection[str]], is_exact: bool = False) -> None:
        """`hashes` has the listed hashes by their key. `is_exact` is `similar_ids: different`."""
        self._hashes = {key: frozenset(each) for key, each in hashes.items() if each}
        self._is_exact = is_exact
        self.seen: set[str] = set()  # each erased id that was met, as it was written

    def __bool__(self) -> bool:
        return bool(self._hashes)

    @property
    def digest(self) -> str:
        """Changes with the list, and says nothing about who is on it."""
        listed = sorted(each for hashes in self._hashes.values() for each in hashes)
        return sha256(" ".join(listed).encode()).hexdigest()

    def among(self, ids: pl.Series) -> pl.Series:
        """Which of these ids, as text, are erased."""
        distinct = ids.unique().drop_nulls() if self else ids.clear()
        compared = _compared(distinct, self._is_exact)
        found = [id for id, text in zip(distinct, compared, strict=True) if self._lists(text)]
        self.seen.update(found)
        return ids.is_in(found).fill_null(False)

    def has(self, *ids: str) -> bool:
        """Whether any of these ids is erased."""
        return self.among(pl.Series(ids, dtype=pl.String)).any()

    def _lists(self, text: str) -> bool:
        return any(keyed_hash(key, text) in hashes for key, hashes in self._hashes.items())


@contextmanager
def leaving_out(erased: ErasedUnits | None) -> Iterator[None]:
    """Have the readers that are started within the block skip the rows of these units."""
    token = LEFT_OUT.set(erased.among if erased else None)
    try:
        yield
    finally:
        LEFT_OUT.reset(token)


def _compared(ids: pl.Series, is_exact: bool) -> pl.Series:
    ids = ids.str.strip_chars().str.strip_chars(PADDING).str.normalize("NFC")
    return "exact " + with_plain_spaces(ids) if is_exact else "folded " + folded_ids(ids)
