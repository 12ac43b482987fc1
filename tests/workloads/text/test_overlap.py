import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from dplib.workloads.generation.evaluation import bleu_counts, corpus_bleu, rouge_l


@pytest.fixture
def corpus():
    random = np.random.default_rng(0)

    def sentence():
        return " ".join(random.choice(["The", "pub", "is", "cheap,"], random.integers(1, 12)))

    references = [[sentence() for _ in range(random.integers(1, 5))] for _ in range(40)]
    return ["", *(sentence() for _ in range(39))], references


def test_bleu_is_sacrebleus_with_uneven_numbers_of_references(corpus):
    texts, references = corpus
    streams = [[own[k] if k < len(own) else None for own in references] for k in range(4)]
    expected = sacrebleu.corpus_bleu(texts, streams).score
    assert corpus_bleu(bleu_counts(texts, references).sum(0)) == pytest.approx(expected)
    assert expected > sacrebleu.corpus_bleu(texts, streams[:1]).score > 0


def test_rouge_is_the_packages_on_ascii_and_reads_other_letters(corpus):
    scorer = RougeScorer(["rougeL"])
    expected = [
        100 * max(scorer.score(each, text)["rougeL"].fmeasure for each in references)
        for text, references in zip(*corpus, strict=True)
    ]
    assert rouge_l(*corpus) == pytest.approx(expected)
    assert rouge_l(["\u03bb \u03c9"], [["\u03bb \u03c8 \u03c9"]]) == pytest.approx([80])
