"""Replace what a proposal has read from the data by what the units' noised votes say of it.

Nothing exact is kept where a vote was held. Exact figures only decide whether `init` stops, or
leaves a key `unconfirmed`, and in neither case is there a release.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dplib.data.io.files import find_files, open_sources
from dplib.data.io.formats.workbooks import WORKBOOK_SUFFIXES
from dplib.data.proposal.draft import Draft, default_budget
from dplib.data.proposal.preview import MOST_CATEGORIES
from dplib.errors import InputError
from dplib.params.datasets import fold_label, label_index
from dplib.privacy.statement import SCHEMA, Gaussian, Laplace

if TYPE_CHECKING:
    from dplib.privacy.votes import Histograms


Answers = dict[str, Any]  # by question
Count = Callable[["Vote"], Answers]  # holds the votes, and gives their answers
POPULATION = "population"
_MU = 0.24  # of all histograms together, which is a seventh of the squared mu of epsilon 3
FINE = 1 / 1200  # of the population: the least noise that is worth paying for
# Shares of the schema's squared mu, and the finest noise that is worth paying for.
_CLASSES, _CHOICES, _COARSE = 0.3, 0.7, 1 / 60
_DECISIVE = 3.5  # deviations
_LEAST_COVERED = 0.8  # of the units, by the classes that were found
_UTF8 = re.compile("[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


@dataclass
class Vote:
    """The histograms of one schema. Their noise follows from the population alone."""

    population: int
    delta: float
    entries: list[Gaussian | Laplace] = field(default_factory=list)

    def histograms(
        self, about: str, questions: int, share: float, resolution: float, is_open: bool = False
    ) -> "Histograms":
        """Charge for a count that takes at most a `share` of the schema's squared mu.

        It takes less where its noise would be under the `resolution`, a share of the population.
        If it `is_open`, units may vote for answers that are not listed.
        """
        from dplib.privacy.votes import Histograms

        enough = resolution * self.population / math.sqrt(questions)
        noise = float(f"{max(least_noise(share), enough):.3g}")
        delta = threshold_delta(self.delta) if is_open else 0.0
        counted = Histograms(f"{SCHEMA}{about}", noise, questions, delta)
        self.entries.append(counted.entry)
        return counted


def least_noise(share: float) -> float:
    """The noise multiplier of a count that takes all of its share."""
    return 1 / (_MU * math.sqrt(share))


def threshold_delta(budget_delta: float) -> float:
    """Of one open count. Two take a tenth of a run's delta."""
    return float(f"{budget_delta / 200:.3g}")


class SchemaVotes:
    """The questions to a data set's units. Those that the user has answered are not asked."""

    def __init__(self, draft: Draft, units: int) -> None:
        self.draft, self.units = draft, units
        self._label: tuple[str, list[str | None]] | None = None
        self._others: list[tuple[Collection[str], Count]] = []
        self._choices: dict[str, tuple[Sequence[str], list[str | None]]] = {}

    def ask_classes(self, label: str, votes: list[str | None]) -> None:
        """Ask for the classes. `votes` has one label of each unit."""
        if "classes" not in self.draft.given:
            self._label = f"classes of {label}", votes

    def ask(self, questions: Collection[str], count: Count) -> None:
        """Ask further questions, whose votes `count` holds."""
        self._others.append((questions, count))

    def ask_choice(self, key: str, choices: Sequence[str], votes: list[str | None]) -> None:
        """The first of the `choices` stands unless enough units vote for another."""
        if key not in self.draft.given:
            self._choices[key] = choices, votes

    def choice(self, key: str, share: float = 0.5) -> tuple[str, bool]:
        """The answer, and whether it comes from the vote.

        If the vote has missed an answer that over a `share` of the units gave, that one is taken.
        """
        choices, votes = self._choices[key]
        counts, voted = Counter(votes), self.answers[key]
        missed = max(choices[1:], key=counts.__getitem__)
        if voted != missed and counts[missed] > max(share * len(votes), 1):
            return missed, False
        return voted, True

    @cached_property
    def answers(self) -> Answers:
        """The answers, which are paid for now unless an earlier `init` paid for them."""
        draft = self.draft
        assert draft.payer
        self._stop_if_hopeless()
        questions = [*self._choices, *(self._label[:1] if self._label else ())]
        questions += [each for others, _ in self._others for each in others]
        answers, charge = draft.payer.buy(draft, self.units, questions, self._count)
        if charge:
            draft.guess("paid_schema", charge, "the charge for the votes; releases count it")
        return answers

    def settle_population(self, who: str) -> None:
        """Write the population, once all other answers are written."""
        # A release has `encoding` only if a name needs it. But one unit must not be able to garble
        # the others' UTF-8.
        if "encoding" in self.draft.facts and not _holds_utf8(self.draft.path):
            self.draft.facts.remove("encoding")
        self.draft.size(self.units, who, self.answers.get(POPULATION))

    def _count(self, vote: Vote) -> Answers:
        answers: Answers = {}
        if self._label:
            counter = vote.histograms("classes", 1, _CLASSES, FINE, is_open=True)
            [(question, counts)] = counter.count(dict([self._label])).items()
            answers[question] = common_values(counts)
        for _, count in self._others:
            answers |= count(vote)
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
        """Refuse before any noise is drawn, so that the refusal costs nothing."""
        if self._label:
            from dplib.privacy.votes import Histograms  # which loads torch

            delta = threshold_delta(default_budget(self.units)["delta"])
            least = Histograms("", least_noise(_CLASSES), 1, delta).threshold
            counts = Counter(fold_label(vote) for vote in self._label[1] if vote)
            if _lack_classes([n for n in counts.values() if n >= least], counts.total()):
                raise _too_few_for_classes(f"A class needs about {least:.0f} units. Nothing was")

    def settle_classes(self) -> None:
        """Write the classes that the vote found, if it was asked for them."""
        if not self._label:
            return
        question, votes = self._label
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


def common_values(counts: Mapping[str, float]) -> list[str]:
    """The values that were voted for, each in its commonest spelling, in alphabetical order."""
    spelt: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: -counts[value]):
        spelt.setdefault(fold_label(value), value)
    # "yes." is read as "yes".
    kept = [way for way in spelt if not (way.endswith(".") and way[:-1] in spelt)]
    return [spelt[way] for way in sorted(kept[:MOST_CATEGORIES])]


def _holds_utf8(path: str) -> bool:
    for source in (each for file in find_files(path) for each in open_sources(file, "latin-1")):
        if source.suffix in WORKBOOK_SUFFIXES:  # which have no encoding
            continue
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
