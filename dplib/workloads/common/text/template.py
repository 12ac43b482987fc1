"""A record's inputs as a row of tokens, which depends on that record and public settings alone."""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import polars as pl

from dplib.errors import InputError
from dplib.workloads.common.text.config import MASK, Pooling, split_prompt

Texts = tuple[str, ...]  # a record's input columns

_REMEMBERED = 2**14  # records; tokenising them anew takes longer than a head's whole step


class Reading(Protocol):
    """The keys of `model` that say how a record is read."""

    @property
    def prompt(self) -> str | None: ...
    @property
    def has_mask(self) -> bool: ...
    @property
    def pooling(self) -> Pooling | None: ...
    @property
    def max_input_tokens(self) -> int: ...


class Row(NamedTuple):
    tokens: tuple[int, ...]
    types: tuple[int, ...]  # which text of a pair each token is in
    position: int  # of the state that the head reads
    is_cut: bool = False


class _Piece(NamedTuple):
    """Tokens that every record has or, given `columns`, the place of those inputs."""

    tokens: Sequence[int] = ()
    type: int = 0
    columns: slice | None = None
    space: str = ""  # of the prompt, before an input: many tokenizers join it to the next word
    is_mask: bool = False


def texts_of(table: pl.DataFrame) -> list[Texts]:
    """Each record's input columns."""
    return table.select(r"^input_\d+$").rows()


class Template:
    """A prompt or, without one, the tokenizer's own frame around a text or a pair.

    A long input loses its end, the longest first. One that spells out a special token stays plain.
    """

    def __init__(
        self, tokenizer: Any, model: Reading, columns: Sequence[str], causal: bool
    ) -> None:
        if model.has_mask and tokenizer.mask_token is None:
            raise InputError(
                "the model has no mask token; remove {mask} from `model.prompt`, and end the "
                "prompt where the answer would come"
            )
        self.pooling = _pooling(model, causal)
        self.columns, self._limit = [*columns], model.max_input_tokens
        self._mask, self._mask_id = tokenizer.mask_token, tokenizer.mask_token_id
        self._tokenizer = deepcopy(tokenizer.backend_tokenizer)  # whose settings nobody changes
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._specials = {number for number, token in added.items() if token.special}

        lines = "\n".join(f"{{{name}}}" for name in columns)
        self.prompt = model.prompt or (lines if causal else None)
        self._parts = split_prompt(self.prompt or "", columns)
        self._pieces = self._frame()
        self._own = [token for piece in self._pieces for token in piece.tokens]
        if len(self._own) + len(columns) > self._limit:
            raise InputError(
                f"the prompt alone has {len(self._own)} tokens; raise `model.max_input_tokens`"
            )
        if model.has_mask and self._own.count(self._mask_id) != 1:
            raise InputError("`model.prompt` should have the mask token once, written as {mask}")
        self._row = lru_cache(_REMEMBERED)(self._encode)

    def rows(self, records: Sequence[Texts]) -> list[Row]:
        """The tokens of each record."""
        return [*map(self._row, records)]

    def count_cut(self, records: Sequence[Texts]) -> int:
        """How many of the records are over the limit."""
        # ASCII has at most a token to a character, and two more to a text for its spaces.
        room = self._limit - len(self._own) - 2 * len(self.columns)
        long = (r for r in records if len(joined := "".join(r)) > room or not joined.isascii())
        return sum(self._encode(record).is_cut for record in long)

    def _frame(self) -> list[_Piece]:
        """The tokenizer's special tokens, with the prompt or the texts in their places."""
        is_pair = len(self.columns) > 1 and not self.prompt
        example = self._tokenizer.encode("a", "b" if is_pair else None)
        places = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        pieces = []
        for (text, kind), run in groupby(places, key=lambda place: place[:2]):
            if text is None:
                pieces.append(_Piece([token for *_, token in run], kind))
            elif self.prompt:
                pieces += self._prompt_pieces()
            else:  # a third column goes with the second
                pieces.append(_Piece(type=kind, columns=slice(1, None) if text else slice(1)))
        return pieces

    def _prompt_pieces(self) -> list[_Piece]:
        pieces = []
        for words, name in zip(self._parts[::2], self._parts[1::2], strict=False):
            if name == MASK:
                pieces.append(_Piece(self._ids(words + self._mask, special=True), is_mask=True))
                continue
            column, space = self.columns.index(name), " " * words.endswith(" ")
            pieces.append(_Piece(self._ids(words.removesuffix(space), special=True)))
            pieces.append(_Piece(columns=slice(column, column + 1), space=space))
        return [*pieces, _Piece(self._ids(self._parts[-1], special=True))]

    def _encode(self, record: Texts) -> Row:
        return (self._as_one_text(record) if self.prompt else None) or self._in_pieces(record)

    def _as_one_text(self, record: Texts) -> Row | None:
        """The filled prompt as anyone would tokenise it, if it fits and adds no special token."""
        values = dict(zip(self.columns, record, strict=True)) | {MASK: self._mask}
        parts = (values[part] if at % 2 else part for at, part in enumerate(self._parts))
        self._tokenizer.encode_special_tokens = False
        tokens = self._tokenizer.encode("".join(parts)).ids
        found, own = ([t for t in each if t in self._specials] for each in (tokens, self._own))
        if found != own or not 0 < len(tokens) <= self._limit:
            return None
        mask = tokens.index(self._mask_id) if self.pooling == "mask" else 0
        return Row(tuple(tokens), (0,) * len(tokens), self._position(len(tokens), mask))

    def _in_pieces(self, record: Texts) -> Row:
        inputs = {
            at: self._ids(piece.space + "\n".join(record[piece.columns]), special=False)
            for at, piece in enumerate(self._pieces)
            if piece.columns
        }
        room, is_cut = self._limit - len(self._own), False
        for done, at in enumerate(sorted(inputs, key=lambda at: len(inputs[at]))):
            share = room // (len(inputs) - done)  # what a shorter input leaves goes to the longer
            is_cut |= len(inputs[at]) > share
            inputs[at] = inputs[at][:share]
            room -= len(inputs[at])

        tokens: list[int] = []
        types: list[int] = []
        mask = 0
        for at, piece in enumerate(self._pieces):
            tokens += inputs.get(at, piece.tokens)
            types += [piece.type] * (len(tokens) - len(types))
            mask = len(tokens) - 1 if piece.is_mask else mask
        if not tokens:  # a tokenizer may drop every character of a text
            tokens, types = [0], [0]
        return Row(tuple(tokens), tuple(types), self._position(len(tokens), mask), is_cut)

    def _position(self, length: int, mask: int) -> int:
        return {"last": length - 1, "mask": mask}.get(self.pooling, 0)

    def _ids(self, text: str, special: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = not special  # true encodes them as plain text
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def _pooling(model: Reading, causal: bool) -> Pooling:
    if causal and model.pooling == "first":
        raise InputError(
            "the first state of a causal model has not seen the text; set `model.pooling` to "
            "last or mean"
        )
    return model.pooling or ("mask" if model.has_mask else "last" if causal else "first")


_SENTENCES = (
    "The train to the coast leaves at ten past six.",
    "what a waste of an evening",
    "Patient reports a dull pain in the lower back, worse on standing.",
    "Could you send me last month's invoice again?",
    "Absolutely wonderful!",
    "The committee postponed its vote after three hours of debate over the new harbour tax.",
    "pump 4 leaking, pressure low, needs a seal",
    "I have been on hold for forty minutes and nobody has answered.",
    "Copper conducts heat better than steel does.",
    "She laughed until the tea went cold.",
    "Who built the first bridge across the river?",
    "No change since the last visit.",
    "Shares fell by 3% on Tuesday, as the company warned of weaker demand in its largest market.",
    "thanks, that fixed it",
    "The plot is thin, but the two leads are so charming that it hardly matters.",
    "Do not open the valve while the boiler is running.",
    "A boy in a red coat is feeding ducks by a frozen pond.",
    "Error 502: the server did not respond in time.",
    "We are sorry to say that your application was not successful.",
    "slow, dull and far too long",
    "The tenant shall give the landlord two months' notice in writing.",
    "Heavy rain is expected in the north, with clear skies later in the week.",
    "Are you coming tonight or not",
    "Blood pressure 128/82, pulse regular, lungs clear.",
    "The home side scored twice in the last five minutes and won the cup.",
    "Stir in the flour, then bake until golden.",
    "It was the kindest thing that anyone had done for him in years, and he never forgot it.",
    "The meter was replaced in March 2019.",
    "Not bad, though I would not buy it again.",
    "In the twelfth century the town grew rich on wool and salt.",
    "URGENT: smoke in the basement, please call back at once",
    "The results suggest that sleep improves recall, although the sample was small.",
    "a warm and clever little film",
    "Why does my battery drain overnight?",
    "Nobody was hurt.",
    "Our office is closed on public holidays; messages are read on the next working day.",
)


def example_records(columns: int) -> list[Texts]:
    """Return made-up records with that many input columns."""
    count = len(_SENTENCES)
    return [
        tuple(_SENTENCES[(first + 7 * column) % count] for column in range(columns))
        for first in range(count)
    ]
