"""Facts about a data set, from noised votes of its units: one for each unit and question."""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from scipy.special import ndtri

from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.statement import Gaussian, Laplace
from dplib.privacy.statistics import discrete_laplace
from dplib.privacy.stream import SecretStream

Ballots = Mapping[str, Sequence[str | None]]  # for each question, each unit's vote if it has one


def one_row_each(units: Sequence[Hashable]) -> list[int]:
    """For each unit, one of its rows, picked in secret and whatever the other units have."""
    rows: dict[Hashable, list[int]] = {}
    for row, unit in enumerate(units):
        rows.setdefault(unit, []).append(row)
    return [secrets.choice(own) for own in rows.values()]


def noisy_count(units: int, entry: Laplace) -> int:
    """The number of units, under pure differential privacy.

    The noise of everything after it is chosen from this count. That is sound because a Laplace
    entry's epsilon is added, where Gaussian entries that are accounted together are fixed at once.
    """
    return units + discrete_laplace(1 / Fraction(str(entry.epsilon)))


@dataclass(frozen=True)
class Histograms:
    """One noised count of the votes on several questions. A unit moves it by their number's root.

    With `delta`, a unit may also vote for an answer that nobody listed. One that others voted for
    too is noised like any. One that it alone voted for would give it away, so unlisted answers are
    shown only above a threshold, which any of its own passes with a chance of `delta` in all.
    """

    statistic: str
    noise_multiplier: float
    questions: int
    delta: float = 0.0

    @property
    def entry(self) -> Gaussian:
        """This count as the ledger charges it and the statement lists it."""
        return Gaussian(
            sample_rate=1,
            steps=1,
            clip_norm=1,
            noise_multiplier=self.noise_multiplier,
            statistic=self.statistic,
            threshold_delta=self.delta,
        )

    @property
    def deviation(self) -> float:
        """Of the noise on each count, in units."""
        return self.noise_multiplier * math.sqrt(self.questions)

    @property
    def threshold(self) -> float:
        """The least noised count at which an unlisted answer is shown."""
        if not self.delta:
            return math.inf
        return 1 - self.deviation * float(ndtri(self.delta / self.questions))

    def count(self, ballots: Ballots, listed: Collection[str] = ()) -> dict[str, dict[str, float]]:
        """For each question, the noised counts of every `listed` answer and of common others."""
        if len(ballots) != self.questions:
            raise RuntimeError("the noise was sized for another number of questions")
        tallies = {question: Counter(votes) for question, votes in ballots.items()}
        # In an order that shows nothing of the counts, or of the rows.
        answers = {q: sorted({*listed, *filter(None, tally)}) for q, tally in tallies.items()}
        exact = {
            q: torch.tensor([tallies[q][each] for each in answers[q]], dtype=torch.float64)
            for q in ballots
        }
        noise = GaussianSum(math.sqrt(self.questions), self.noise_multiplier, 1)
        noised, least, known = noise.privatize(exact, SecretStream()), self.threshold, set(listed)
        return {
            question: {
                answer: count
                for answer, count in zip(answers[question], noised[question].tolist(), strict=True)
                if answer in known or count >= least
            }
            for question in ballots
        }
