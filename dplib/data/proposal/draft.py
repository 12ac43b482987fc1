"""A data set's entry while it is proposed: each key with its reason, and the open questions."""

import math
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from functools import cached_property
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from dplib.data.io.files import find_files
from dplib.data.kinds import parse_dataset, proposers, reader_of
from dplib.data.proposal.preview import Column, Peek, peek
from dplib.errors import InputError
from dplib.params.datasets import BaseDataset, RowRules
from dplib.params.fields import fold, parse, parse_value

if TYPE_CHECKING:
    from dplib.data.proposal.votes import Answers, Count


Ask = Callable[[str, list[str]], str]  # from a question and its choices, to one of them
Result = TypeVar("Result")

OWN_FLAGS = ("unit", "label", "target", "workload")
_FEW_UNITS, _SEEDS = 60, 20
_KEYS_OF_THE_BUDGET = {"population", "budget", "paid_schema"}


class Line(NamedTuple):
    value: Any
    reason: str


class Claim(NamedTuple):
    """A kind's claim that a table is of that kind. The strongest claim wins."""

    strength: int  # from -1, for a kind that only the user may choose, to 3
    reason: str
    is_question: bool = False  # then `reason` is put to the user, who chooses the kind


class Proposer(ABC):
    """Recognizes the files of one kind of data set, and proposes their keys."""

    dataset_name: ClassVar[str]  # in params.yaml; a file's own name may hold an id
    path_keys: ClassVar[tuple[str, ...]] = ("path", "test_path", "public_path", "group_path")

    def claim_files(self, path: str) -> str | None:
        """The reason why these files are of this kind, if they are and hold no table."""
        return None

    def claim_columns(self, draft: "Draft", columns: list[Column]) -> Claim | None:
        """Whether a table with these columns is of this kind."""
        return None

    @abstractmethod
    def propose(self, draft: "Draft") -> None:
        """Fill in the data set's keys, and check that the reader accepts them."""

    def side_files(self, draft: "Draft") -> list[dict[str, Any]]:
        """The blocks of keys within the draft that each have a `path` of their own."""
        return []

    def files(self, key: str, path: str) -> tuple[list[Path], str]:
        """The files that one of `path_keys` names, and the rest of a path within an archive."""
        return find_files(path, f"`{key}`"), ""


class Payer(Protocol):
    """Charges votes to the data's budget, and keeps their answers."""

    def buy(
        self, draft: "Draft", units: int, questions: Collection[str], count: "Count"
    ) -> "tuple[Answers, str | None]":
        """Return the answers and the id of their charge, if there is one."""


class Draft:
    """A data set and its experiment while they are proposed. Given keys always win over guesses.

    Attributes:
        facts: The keys that were read exactly from the data, and that a release will show.
        paid: The keys that noised votes found.
        details: What the kind found beyond its keys, for the workload's proposal.
        payer: None where facts are read exactly.
    """

    def __init__(
        self, path: str, given: dict[str, Any], ask: Ask | None, payer: Payer | None = None
    ) -> None:
        self.path, self.given, self._ask = path, dict(given), ask
        self.dataset = {"path": Line(path, "a copy of your data")}
        self.dataset |= {key: Line(value, "as you said") for key, value in given.items()}
        self.dataset.pop("workload", None)  # which is a key of the experiment
        self.experiment: dict[str, Line] = {}
        self.facts: list[str] = []
        self.paid: list[str] = []
        self.details: Any = None
        self.warnings: list[str] = []
        self.payer = None if given.get("public") else payer
        self._ingested: tuple[dict[str, Any], list[str]] | None = None

    @property
    def proposer(self) -> Proposer:
        return proposers()[self.get("kind")]

    @cached_property
    def first_rows(self) -> Peek:
        """The start of the table. `first_row` answers a question, and is no key of a data set."""

        def look(has_header: bool | None) -> Peek:
            return self.reading(lambda: peek(self.path, self.get("encoding"), has_header))

        if "first_row" not in self.given and not (first := look(None)).is_doubtful:
            return first
        question = (
            "Does the table's first row hold the columns' names, or a record? It looks like "
            "either, and a release shows the names."
        )
        answer = self.choose("first_row", question, ["names", "record"])
        del self.dataset["first_row"]
        return look(answer == "names")

    def guess_kind(self, columns: list[Column]) -> None:
        """Set `kind` for a table with these columns, unless the user has given it."""
        if "kind" in self.given:
            return
        found = {kind: each.claim_columns(self, columns) for kind, each in proposers().items()}
        claims = {kind: claim for kind, claim in found.items() if claim}
        kind = max(claims, key=lambda kind: claims[kind].strength)
        if claims[kind].is_question:
            self.choose("kind", claims[kind].reason, [*dict.fromkeys([kind, *reversed(claims)])])
        else:
            self.guess("kind", kind, claims[kind].reason)

    @property
    def can_ask(self) -> bool:
        return self._ask is not None

    def get(self, key: str) -> Any:
        return self.dataset[key].value if key in self.dataset else None

    @property
    def where(self) -> dict[str, tuple[str, ...]]:
        """The rows that the user has chosen."""
        return parse(RowRules, {"where": self.get("where") or {}}, source="the options").where

    def guess(self, key: str, value: Any, reason: str) -> Any:
        if key not in self.given:
            self.dataset[key] = Line(value, reason)
        return self.get(key)

    def fact(self, key: str, value: Any, reason: str) -> Any:
        """Set a guess that describes the people in the data, and that a release will show."""
        if key not in self.given and key not in self.facts:
            self.facts.append(key)
        return self.guess(key, value, reason)

    def doubt(self, key: str) -> None:
        """Leave a guess unconfirmed, because one unit's cells may have decided it."""
        self.paid = [each for each in self.paid if each != key]
        self.fact(key, *self.dataset[key])

    def paid_fact(self, key: str, value: Any, reason: str) -> None:
        """Replace an exact value with a vote's. If the vote found none, remove the key."""
        if key in self.given:
            return
        self.facts = [each for each in self.facts if each != key]
        self.dataset.pop(key, None)
        if value:
            self.paid.append(key)
            self.dataset[key] = Line(value, reason)

    def choose(self, key: str, question: str, choices: Sequence[str]) -> str:
        """The user's choice: as given, or as answered now. With nobody to ask, stop."""
        for choice in choices:
            if key in self.given and fold(str(self.given[key])) == fold(choice):
                self.dataset[key] = Line(choice, "as you said")
                return choice
        if key in self.given or not (self._ask and choices):
            flag = f"--{key} " if key in OWN_FLAGS else f"--set {key}="
            flags = [flag + shlex.quote(choice) for choice in choices] or [f"{flag}NAME"]
            raise InputError("\n  ".join([f"{question}\nRun dplib init again, with:", *flags]))
        self.given[key] = self._ask(question, [*choices])
        return self.choose(key, question, choices)

    def reading(self, read: Callable[[], Result]) -> Result:
        """Call `read` until it succeeds, setting or asking for the remedy of each error."""
        while True:
            try:
                return read()
            except InputError as error:
                key = next((each for each in error.remedies if each not in self.dataset), None)
                if key is None:
                    raise
                problem, ways = str(error), error.remedies[key]
            if key == "encoding":
                self.fact(key, "cp1252", "it is not UTF-8, and Windows writes this in the West")
                self.warnings.append(
                    "The file is not UTF-8, and is read as Western European Windows text. If it "
                    "is in another encoding, name that in `encoding`."
                )
            elif key == "empty":
                self.fact(key, "skip", "some records have an empty cell; they are counted")
            else:
                answer = self.choose(key, problem, ways)
                self.dataset[key] = Line(parse_value(answer), "as you said")

    def settings(self, **changes: Any) -> BaseDataset:
        """The keys so far, for a trial that trains nothing."""
        keys = {key: line.value for key, line in self.dataset.items() if line.value is not None}
        keys |= {"budget": None, "public": True} | changes
        return parse_dataset(keys, source="the proposed data set")

    def trial(self) -> dict[str, Any]:
        """Read all the data as the pipeline will, and return its figures."""
        reader = reader_of(self.settings())
        return self.reading(lambda: reader.inspect(self.settings(), None))

    def identity(self) -> list[str]:
        """Ingest the data, and return its identity. It is read again only once a key changes."""
        if not self._ingested or self._ingested[0] != self._reading_keys():
            reader = reader_of(self.settings())
            with TemporaryDirectory(prefix="dplib-") as scratch:
                file = Path(scratch, "records.parquet")
                found = self.reading(lambda: reader.ingest(self.settings(), file))
            self._ingested = self._reading_keys(), found.identity
        return self._ingested[1]

    def check(self) -> None:
        """Read all the data with the final keys, unless `identity` has just done so."""
        if not self._ingested or self._ingested[0] != self._reading_keys():
            self.trial()

    def _reading_keys(self) -> dict[str, Any]:
        return {key: self.get(key) for key in self.dataset.keys() - _KEYS_OF_THE_BUDGET}

    def size(self, units: int, who: str, voted: int | None = None) -> None:
        """Set the population, and the budget and the privacy settings that follow from it."""
        rounded = max(round(units, -int(math.log10(max(units, 1)))), 10)
        self.fact("population", rounded, f"the number of {who}, to one digit")
        if voted:
            self.paid_fact("population", voted, f"about the number of {who}")
        self.settings()  # which refuses a population that is no number
        population = int(float(self.get("population")))
        budget = default_budget(population)
        if not self.get("public"):
            self.guess("budget", budget, "for all runs together; agree it with the data's owner")
        privacy = {"epsilon": 3, "delta": float(f"{budget['delta'] / 10:.1g}")}
        self.experiment["privacy"] = Line(privacy, "for each training; delta follows `population`")
        if units < _FEW_UNITS and not self.dataset.keys() & {"split", "test_path"}:
            self._hold_some_out()

    def _hold_some_out(self) -> None:
        """With few units, the default seed may leave the training or the test split empty."""
        reader = reader_of(self.settings())
        with TemporaryDirectory(prefix="dplib-") as scratch:
            reader.ingest(self.settings(), file := Path(scratch, "records.parquet"))
            for seed in range(_SEEDS):
                try:
                    with redirect_stderr(StringIO()):  # the pipeline will give any warning
                        reader.split(self.settings(split={"seed": seed}), file, file.parent)
                    break
                except InputError:
                    if seed == _SEEDS - 1:
                        raise
        if seed:
            self.fact("split", {"seed": seed}, "the first seed that leaves units in each split")


def default_budget(population: int) -> dict[str, float]:
    """What `init` proposes. A run gets a tenth of its delta."""
    return {"epsilon": 10, "delta": float(f"1e-{max(5, math.ceil(math.log10(population)) + 1)}")}
