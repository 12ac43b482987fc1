"""BLEU and ROUGE-L of written texts against several references each, from 0 to 100."""

import re
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

_ORDERS = 4  # of BLEU's n-grams


def bleu_counts(texts: Sequence[str], references: Sequence[Sequence[str]]) -> NDArray[np.float64]:
    """For each text: matched n-grams, all n-grams, its length and the nearest reference's.

    These add up over texts, so a resample of the corpus needs no second pass.
    """
    from sacrebleu.metrics import BLEU

    scorer = BLEU(effective_order=True)  # it leaves the counts alone, and stops a warning
    scores = map(scorer.sentence_score, texts, references)
    return np.array([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in scores], dtype=float)


def corpus_bleu(counts: NDArray[np.float64]) -> float:
    """sacrebleu's default score, from a sum of `bleu_counts`."""
    from sacrebleu.metrics import BLEU

    *grams, length, reference_length = counts.round().astype(int).tolist()
    matched, total = grams[:_ORDERS], grams[_ORDERS:]
    return BLEU.compute_bleu(matched, total, length, reference_length, "exp").score


def rouge_l(texts: Sequence[str], references: Sequence[Sequence[str]]) -> NDArray[np.float64]:
    """Each text's F-measure against the reference that suits it best."""
    from rouge_score.rouge_scorer import RougeScorer

    # The package's own words on ASCII. It drops every other letter, and would give Greek a 0.
    words = SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
    scores = map(RougeScorer(["rougeL"], tokenizer=words).score_multi, references, texts)
    return np.array([100 * score["rougeL"].fmeasure for score in scores], dtype=float)
