"""Replace what a proposal has read from the data by what the units' noised votes say of it.

Nothing exact is kept where a vote was held. Exact figures only decide whether `init` stops, or
leaves a key `unconfirmed`, and in neither case is there a release.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from dplib.data.io.column_profile import Column
from dplib.data.io.files import find_files, open_sources
from dplib.data.proposal.draft import Draft
from dplib.data.table import votes as tally
from dplib.data.table.votes import FINE, count_columns
from dplib.errors import InputError
from dplib.params.datasets import fold_label, label_index
from dplib.privacy.votes import Histograms
from dplib.workspace.paying import (
    POPULATION,
    Answers,
    Vote,
    default_budget,
    least_noise,
    threshold_delta,
)

# Shares of the schema's squared mu, and the finest noise that is worth paying for.
_CLASSES, _CHOICES, _COARSE = 0.3, 0.7, 1 / 60
_DECISIVE = 3.5  # deviations
_LEAST_COVERED = 0.8  # of the units, by the classes that were found
_UTF8 = re.compile("[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


class ColumnVotes:
    """The questions to a data set's units. Those that the user has answered are not asked."""

    def __init__(self, draft: Draft, units: int) -> None:
        self.draft, self.units = draft, units
        self._label: tuple[str, list[str | None]] | None = None
        self._columns: dict[str, Column] = {}
        self._rows: list[int] = []
        self._choices: dict[str, tuple[Sequence[str], list[str | None]]] = {}

    def ask_classes(self, label: str, votes: list[str | None]) -> None:
        """`votes` has one label of each unit."""
        if "classes" not in self.draft.given:
            self._label = f"classes of {label}", votes

    def ask_columns(self, columns: Sequence[Column], rows: list[int]) -> None:
        """`rows` has one of each unit."""
        self._columns, self._rows = {f"column {each.name}": each for each in columns}, rows

    def ask_choice(self, key: str, choices: Sequence[str], votes: list[str | None]) -> None:
        """The first of the `choices` stands unless enough units vote for another."""
        if key not in self.draft.given:
            self._choices[key] = choices, votes

    def choice(self, key: str, share: float = 0.5) -> tuple[str, bool]:
        """The answer, and whether it is the vote's.

        It is not if the vote has missed one that over a `share` of the units gave.
        """
        choices, votes = self._choices[key]
        counts, voted = Counter(votes), self.answers[key]
        missed = max(choices[1:], key=counts.__getitem__)
        if voted != missed and counts[missed] > max(share * len(votes), 1):
            return missed, False
        return voted, True

    @cached_property
    def answers(self) -> Answers:
        """Paid for now, or by an earlier `init` on the same file."""
        draft = self.draft
        assert draft.payer
        self._stop_if_hopeless()
        questions = [*self._columns, *self._choices, *(self._label[:1] if self._label else ())]
        answers, charge = draft.payer.buy(
            draft.name, draft.settings(), draft.given, self.units, questions, self._count
        )
        if charge:
            draft.guess("paid_schema", charge, "the charge for the votes; releases count it")
        return answers

    def settle(self, who: str) -> int:
        """Write the population, the classes and the columns, and return the first."""
        if self._label:
            self._settle_classes(*self._label)
        if self._columns:
            self._settle_columns()
        if self.draft.get("kind") in ("text", "table"):  # whether or not any is
            self.draft.paid_fact("empty", None, "")
            self.draft.guess(
                "empty", "skip", "records with an empty cell are left out, and counted"
            )
        # A release has it only if a name needs it. But one unit must not garble the others' UTF-8.
        if "encoding" in self.draft.facts and not _holds_utf8(self.draft.path):
            self.draft.facts.remove("encoding")
        return self.draft.size(self.units, who, self.answers.get(POPULATION))

    def _count(self, vote: Vote) -> Answers:
        answers: Answers = {}
        if self._label:
            counter = vote.histograms("classes", 1, _CLASSES, FINE, is_open=True)
            [(question, counts)] = counter.count(dict([self._label])).items()
            answers[question] = tally.common_values(counts)
        if self._columns:
            answers |= count_columns(vote, self._columns, self._rows, self.draft.get("decimal"))
        if self._choices:
            answers |= self._count_choices(vote)
        return answers

    def _count_choices(self, vote: Vote) -> Answers:
        answers = {key: choices[0] for key, (choices, _) in self._choices.items()}
        if vote.population < _DECISIVE * least_noise(_CHOICES) * len(answers) ** 0.5:
            return answers  # not even all of them could outvote the noise
        counter = vote.histograms(", ".join(answers), len(answers), _CHOICES, _COARSE)
        listed = {each for choices, _ in self._choices.values() for each in choices}
        ballots = {key: votes for key, (_, votes) in self._choices.items()}
        for key, counts in counter.count(ballots, listed).items():
            best = max(self._choices[key][0], key=counts.__getitem__)
            if counts[best] > _DECISIVE * counter.deviation:
                answers[key] = best
        return answers

    def _stop_if_hopeless(self) -> None:
        """Before any noise is drawn, and so for nothing."""
        if self._label:
            delta = threshold_delta(default_budget(self.units)["delta"])
            least = Histograms("", least_noise(_CLASSES), 1, delta).threshold
            counts = Counter(fold_label(vote) for vote in self._label[1] if vote)
            if _lack_classes([n for n in counts.values() if n >= least], counts.total()):
                raise _too_few_for_classes(f"A class needs about {least:.0f} units. Nothing was")

    def _settle_classes(self, question: str, votes: list[str | None]) -> None:
        classes, draft = self.answers[question], self.draft
        index = label_index(tuple(classes))
        counts = Counter(index.get(fold_label(vote)) for vote in votes if vote)
        total, others = counts.total(), counts.pop(None, 0)
        if _lack_classes([*counts.values()], total):
            raise _too_few_for_classes("The votes are kept, so running it again will not be")
        draft.paid_fact("classes", classes, "the labels that many units have")
        draft.guess("other_classes", "skip", "records with a rarer label are left out")
        if others:
            draft.warnings.append(
                "Some labels are too rare for the vote to show, and their records are left out. If "
                "the list of labels is public, give all of it in `classes`."
            )

    def _settle_columns(self) -> None:
        draft = self.draft
        found = {each.name: self.answers[q] or {} for q, each in self._columns.items()}
        ranges = {name: each["range"] for name, each in found.items() if "range" in each}
        values = {
            name: each["values"] for name, each in found.items() if each.get("values", [])[1:]
        }
        exact = {*(draft.get("numbers") or ()), *(draft.get("categories") or ())}
        if 2 * len(exact & {*ranges, *values}) < len(exact):
            draft.warnings.append(
                "There are too few units for a vote to find the ranges and categories of so many "
                "columns, so those were read from the data as they are."
            )
            return
        # The reader would refuse these, for what too few units have to show in a vote.
        numeric = (each for each in self._columns.values() if each.name in ranges)
        unfit = {each.name for each in numeric if _is_unfit(each, draft.get("decimal"))}
        ranges = {name: ends for name, ends in ranges.items() if name not in unfit}
        draft.paid_fact("numbers", ranges, "ranges that hold most values; others move to an end")
        draft.paid_fact("categories", values, "the values that many units have")
        if unfit:
            draft.guess("numbers", ranges, "by vote, less columns with codes or row numbers")
            draft.doubt("numbers")
        draft.guess("undeclared", "missing", "rarer values count as empty cells")
        draft.unused = (draft.unused | exact) - {*ranges, *values}


def values_of(column: Column) -> list[str | None]:
    """Each cell as a vote."""
    return [
        cell if filled else None
        for cell, filled in zip(column.cells, column.is_filled, strict=True)
    ]


def _is_unfit(column: Column, decimal: str | None) -> bool:
    return column.counts_rows or bool((column.is_filled & column.numbers(decimal).is_null()).any())


def _holds_utf8(path: str) -> bool:
    for source in (each for file in find_files(path) for each in open_sources(file, "latin-1")):
        with source.text() as lines:
            if any(_UTF8.search(line) for line in lines if not line.isascii()):
                return True
    return False


def _lack_classes(counts: Sequence[int], voters: int) -> bool:
    return len(counts) < 2 or sum(counts) < _LEAST_COVERED * voters


def _too_few_for_classes(charged: str) -> InputError:
    return InputError(
        "there are too few units to find the classes without revealing anyone's label. "
        f"{charged} charged.\nRun dplib init again with the list of labels, if that is public:\n"
        "  --set 'classes=[first, second]'"
    )
