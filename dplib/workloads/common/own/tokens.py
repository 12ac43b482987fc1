"""Texts as ids for a model of the user's own. A record's ids depend on that record alone."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.hub import import_transformers, opening
from dplib.workloads.common.own.config import Tokenizer
from dplib.workloads.common.text.template import Texts

TOKENIZER = "tokenizer.json"
PADDING = -1  # which the model sees as 0, with its mask

_START, _FIRST_WORD = 1, 2
_IDEOGRAPHS = "\u3040-\u9fff"  # which are written without spaces, so that each counts as a word
_WORD = re.compile(rf"[^\W{_IDEOGRAPHS}]+|\S")
_REMEDY = "In `tokenizer.pretrained`, name a model on the Hugging Face hub, or a folder."


class Tokens(ABC):
    """Turns records into rows of `length` ids."""

    vocab_size: int

    def __init__(self, length: int) -> None:
        self.length = length

    @abstractmethod
    def _encode(self, record: Texts) -> tuple[list[int], bool]:
        """At most `length` ids, and whether any were cut off."""

    def __call__(self, records: Sequence[Texts]) -> Tensor:
        """Every row has the full length, so that no record decides how another is padded."""
        rows = np.full((len(records), self.length), PADDING, np.int32)
        for row, record in zip(rows, records, strict=True):
            ids = self._encode(record)[0] or [0]
            row[: len(ids)] = ids
        return torch.from_numpy(rows)

    def count_cut(self, records: Sequence[Texts]) -> int:
        """How many records lose their end."""
        return sum(self._encode(record)[1] for record in records)

    def made_up(self) -> Tensor:
        """Three unlike rows: one of the full length with the largest id, and two short ones."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.randint(self.vocab_size, (3, self.length), generator=generator)
        rows[0, -1], rows[1, 1:], rows[2, 5:] = self.vocab_size - 1, PADDING, PADDING
        return rows.int()

    def files(self) -> dict[str, bytes]:
        """What a release needs to read texts in the same way."""
        return {}

    def digest(self) -> Tensor:
        """The SHA-256 of those files."""
        return torch.tensor([*sha256(b"".join(self.files().values())).digest()], dtype=torch.uint8)


class HashedWords(Tokens):
    """Each lower-cased word or sign gets an id from its hash, so there is no vocabulary to learn.

    Each input column begins with the id 1, and has an equal share of the length.
    """

    def __init__(self, length: int, vocab_size: int) -> None:
        super().__init__(length)
        self.vocab_size = vocab_size

    def _encode(self, record: Texts) -> tuple[list[int], bool]:
        share, buckets = max(self.length // len(record), 1), self.vocab_size - _FIRST_WORD
        columns = [
            [_START, *(_FIRST_WORD + crc32(w.encode()) % buckets for w in _WORD.findall(t.lower()))]
            for t in record
        ]
        ids = [each for column in columns for each in column[:share]][: self.length]
        return ids, len(ids) < sum(map(len, columns))


class PretrainedTokens(Tokens):
    """A published tokenizer. Of several input columns, the first and the rest are its pair."""

    def __init__(self, length: int, description: str) -> None:
        from tokenizers import Tokenizer as Backend

        super().__init__(length)
        self._description, self._backend = description, Backend.from_str(description)
        self._backend.no_padding()
        self._backend.enable_truncation(length)
        self.vocab_size = max(self._backend.get_vocab().values()) + 1

    def _encode(self, record: Texts) -> tuple[list[int], bool]:
        first, *rest = record
        found = self._backend.encode(first, "\n".join(rest) if rest else None)
        return found.ids, bool(found.overflowing)

    def files(self) -> dict[str, bytes]:
        return {TOKENIZER: self._description.encode()}


def open_tokens(settings: Tokenizer, release: Path | None) -> Tokens:
    """The tokens of these settings. A `release` has its own copy of a pretrained tokenizer."""
    if not settings.pretrained:
        return HashedWords(settings.max_length, settings.vocab_size)
    transformers = import_transformers()
    if release:
        return PretrainedTokens(settings.max_length, (release / TOKENIZER).read_bytes().decode())
    with opening(settings.pretrained, _REMEDY) as source:
        found = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(found) <= len(found.all_special_ids) or not found.is_fast:
        raise InputError(f"{settings.pretrained!r} has no {TOKENIZER}. {_REMEDY}")
    return PretrainedTokens(settings.max_length, found.backend_tokenizer.to_str())
