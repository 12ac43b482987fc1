"""A data set's entry while it is proposed: each key with its reason, and the open questions."""

import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

from dplib.data.kinds import parse_dataset, reader_of
from dplib.errors import InputError
from dplib.params.datasets import BaseDataset
from dplib.params.fields import fold, parse_value
from dplib.workspace.paying import Payer, default_budget

Ask = Callable[[str, list[str]], str]  # from a question and its choices, to one of them
Result = TypeVar("Result")

OWN_FLAGS = ("unit", "label", "target")
_NAMES = {"series": "readings", "text": "texts", "table": "records", "images": "images"}
_FEW_UNITS, _SEEDS = 60, 20


class Line(NamedTuple):
    value: Any
    reason: str


class Draft:
    """Keys that the user gave always win over guesses."""

    def __init__(
        self, path: str, given: dict[str, Any], ask: Ask | None, payer: Payer | None = None
    ) -> None:
        self.path, self.given, self._ask = path, dict(given), ask
        self.dataset = {"path": Line(path, "a copy of your data")}
        self.dataset |= {key: Line(value, "as you said") for key, value in given.items()}
        self.experiment: dict[str, Line] = {}
        self.facts: list[str] = []  # the keys that were read from the data, and reach a release
        self.paid: list[str] = []  # those that noised votes found
        self.unused: set[str] = set()  # the columns of a table that are no input
        self.warnings: list[str] = []
        self.payer = None if given.get("public") else payer  # None where facts are read exactly

    @property
    def name(self) -> str:
        """One of the kind's, since that of a file may hold an id."""
        return _NAMES[self.get("kind")]

    def get(self, key: str) -> Any:
        return self.dataset[key].value if key in self.dataset else None

    def guess(self, key: str, value: Any, reason: str) -> Any:
        if key not in self.given:
            self.dataset[key] = Line(value, reason)
        return self.get(key)

    def fact(self, key: str, value: Any, reason: str) -> Any:
        """A guess that says something of the people in the data, and that a release will show."""
        if key not in self.given and key not in self.facts:
            self.facts.append(key)
        return self.guess(key, value, reason)

    def doubt(self, key: str) -> None:
        """Make a fact of a guess that one unit's cells may have decided."""
        self.paid = [each for each in self.paid if each != key]
        self.fact(key, *self.dataset[key])

    def paid_fact(self, key: str, value: Any, reason: str) -> None:
        """What a vote found, if anything, in place of what was read exactly."""
        if key in self.given:
            return
        self.facts = [each for each in self.facts if each != key]
        self.dataset.pop(key, None)
        if value:
            self.paid.append(key)
            self.dataset[key] = Line(value, reason)

    def experiment_fact(self, key: str, value: Any, reason: str) -> None:
        self.experiment[key] = Line(value, reason)
        self.facts.append(key)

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
        """Read, and settle each error that names the key which would mend it."""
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

    def size(self, units: int, who: str, voted: int | None = None) -> int:
        """Set the population and what follows from it, and return it."""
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
        return population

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
            self.fact("split", {"seed": seed}, "the first seed that leaves units on each side")
