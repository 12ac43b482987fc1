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
    """Pick one row of each unit, in secret and independently of the other units."""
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
    """The histograms of several questions, noised as one `GaussianSum`.

    With `delta`, a unit may also vote for an answer that nobody listed. An answer that only this
    unit gave would reveal the unit. So unlisted answers are shown only above a threshold, and the
    chance that any answer of one unit alone passes it is at most `delta`.
    """

    statistic: str
    noise_multiplier: float
    questions: int
    delta: float = 0.0

    @property
    def entry(self) -> Gaussian:
        """This count as the ledger charges it and the statement lists it."""
        return self.noise.entry(self.statistic, self.delta)

    @property
    def noise(self) -> GaussianSum:
        """The sum of all votes. A unit has one vote on each question, which gives the bound."""
        return GaussianSum(math.sqrt(self.questions), self.noise_multiplier)

    @property
    def deviation(self) -> float:
        """The deviation of the noise on each count, in units."""
        return self.noise.noise_std

    @property
    def threshold(self) -> float:
        """The least noised count at which an unlisted answer is shown."""
        if not self.delta:
            return math.inf
        return 1 - self.deviation * float(ndtri(self.delta / self.questions))

    def count(self, ballots: Ballots, listed: Collection[str] = ()) -> dict[str, dict[str, float]]:
        """Return, by question, the noised counts of `listed` answers and of common other ones."""
        if len(ballots) != self.questions:
            raise RuntimeError("the noise was sized for another number of questions")
        counts = {question: Counter(votes) for question, votes in ballots.items()}
        # Sorted, so that their order shows nothing of the counts or of the rows.
        answers = {q: sorted({*listed, *filter(None, given)}) for q, given in counts.items()}
        exact = {
            q: torch.tensor([counts[q][each] for each in answers[q]], dtype=torch.float64)
            for q in ballots
        }
        noised = self.noise.privatize(exact, SecretStream())
        least, known = self.threshold, set(listed)
        return {
            question: {
                answer: count
                for answer, count in zip(answers[question], noised[question].tolist(), strict=True)
                if answer in known or count >= least
            }
            for question in ballots
        }
