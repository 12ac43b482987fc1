"""Score a tuned language model on held-out records, beside the same model untuned."""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.evaluation import fairness, membership
from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.results.evaluation import Estimate, Evaluation, Fairness, MetricValues
from dplib.workloads.common.text.tokens import inputs_of
from dplib.workloads.generation.config import GenerationEvaluation
from dplib.workloads.generation.generator import TextGenerator
from dplib.workloads.generation.results import NLL, Example, GenerationScores, HeldOut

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


_SHOWN = 5  # public records in the report


class _Answers(NamedTuple):
    nll: dict[str, NDArray[np.float64]]  # of the sampled records of each split
    texts: list[str]
    made_up: list[str]  # for `evaluation.examples`


class Evaluator:
    """One sample of the data, and the untuned model's answers, for every repeat to be held to.

    Without the split "train", or without the untuned model, there is only `compare`.
    """

    def __init__(
        self,
        untuned: TextGenerator | None,
        splits: Splits,
        settings: GenerationEvaluation,
        by_author: bool,
    ) -> None:
        self._settings, self._splits, test = settings, splits, splits["test"]
        random = np.random.default_rng(settings.seed)
        self._sampled = {
            split: splits[split][random.permutation(len(splits[split]))[: settings.records]]
            for split in ("test", "train")
            if split in splits
        }

        references: dict[str, list[str]] = {}
        authors: dict[str, str] = {}
        for given, target, unit in zip(inputs_of(test), test["target"], test["unit"], strict=True):
            references.setdefault(given, []).append(target)
            authors.setdefault(given, unit)
        distinct = sorted(references)
        self._inputs = [distinct[i] for i in random.permutation(len(distinct))[: settings.inputs]]
        self._references = [references[given] for given in self._inputs]
        self._held_out = HeldOut(records=len(test), inputs=len(distinct))

        # Records are not independent where they share an author or, without authors, an input.
        scored = self._sampled["test"]
        of_records = scored["unit"].to_list() if by_author else inputs_of(scored)
        of_inputs = [authors[given] for given in self._inputs] if by_author else self._inputs
        clusters, seed = _numbered(of_records), settings.seed
        self._records_resampled = ClusterBootstrap(clusters, seed)
        self._inputs_resampled = ClusterBootstrap(_numbered(of_inputs), seed)
        self._groups = None
        if group_columns(test):
            self._groups = fairness.Groups(splits, scored, clusters, settings.fairness, seed)
        self._baselines = {"untuned": self._answers(untuned)} if untuned else {}

    @property
    def _untuned(self) -> _Answers:
        return self._baselines["untuned"]

    def compare(self, tuned: TextGenerator) -> Evaluation:
        """NLL, BLEU and ROUGE-L with 95% intervals."""
        return Evaluation(*self._compared(tuned, self._answers(tuned)))

    def score(self, tuned: TextGenerator, public: bool) -> Evaluation:
        """Those of `compare`, the NLL by group, and a membership attack."""
        answers = self._answers(tuned)
        metrics, scores = self._compared(tuned, answers)
        scores.examples = self._shown(answers, public)
        attack = membership.attack(self._gains(answers, "train"), self._gains(answers, "test"))
        by_group = self._by_group(answers)
        metrics |= fairness.headline(by_group, NLL)
        return Evaluation(metrics, scores, attack, by_group)

    def _compared(
        self, tuned: TextGenerator, answers: _Answers
    ) -> tuple[MetricValues, GenerationScores]:
        methods = {k: self._figures(x) for k, x in ({"model": answers} | self._baselines).items()}
        metrics = {name: figure.value for name, figure in methods["model"].items()}
        metrics |= {f"untuned_{k}": each.value for k, each in methods.get("untuned", {}).items()}
        splits = [split for split in ("train", "test") if split in self._splits]
        return metrics, GenerationScores(
            methods=methods,
            records=len(self._sampled["test"]),
            inputs=len(self._inputs),
            held_out=self._held_out,
            beams=self._settings.beams,
            truncation={split: tuned.truncation(self._splits[split]) for split in splits},
            examples=[],
        )

    def _by_group(self, answers: _Answers) -> Fairness | None:
        if self._groups is None:
            return None
        nll = {"nll": answers.nll["test"], "untuned_nll": self._untuned.nll["test"]}
        ones = np.ones_like(nll["nll"])
        return self._groups.compare(NLL, lambda mean: {name: mean(nll[name], ones) for name in nll})

    def _answers(self, generator: TextGenerator) -> _Answers:
        nll = {
            split: generator.nll(generator.pairs(table)) for split, table in self._sampled.items()
        }
        texts = generator.write([*self._inputs, *self._settings.examples], self._settings.beams)
        return _Answers(nll, texts[: len(self._inputs)], texts[len(self._inputs) :])

    def _figures(self, answers: _Answers) -> dict[str, Estimate]:
        records, inputs = self._records_resampled, self._inputs_resampled
        nll, rouge = answers.nll["test"], rouge_l(answers.texts, self._references)
        counts = bleu_counts(answers.texts, self._references)
        resampled = np.column_stack([inputs.sums(column) for column in counts.T])
        return {
            "nll": records.estimate(records.means(nll, np.ones_like(nll))),
            "bleu": inputs.estimate(np.array([corpus_bleu(each) for each in resampled])),
            "rouge_l": inputs.estimate(inputs.means(rouge, np.ones_like(rouge))),
        }

    def _gains(self, answers: _Answers, split: str) -> NDArray[np.float64]:
        """log(loss before training / loss after), for each unit among the sampled records."""
        units = _numbered(self._sampled[split]["unit"].to_list())
        before, after = (np.bincount(units, each.nll[split]) for each in (self._untuned, answers))
        with np.errstate(divide="ignore", invalid="ignore"):
            gains = np.log(before / after)
        return gains[np.isfinite(gains)]

    def _shown(self, answers: _Answers, public: bool) -> list[Example]:
        untuned, examples = self._untuned, self._settings.examples
        shown = [
            Example(input=given, model=text, untuned=before, reference=None)
            for given, text, before in zip(examples, answers.made_up, untuned.made_up, strict=True)
        ]
        held_out = zip(self._inputs, answers.texts, untuned.texts, self._references, strict=True)
        return shown + [
            Example(input=given, model=text, untuned=before, reference=references[0])
            for given, text, before, references in [*held_out][: _SHOWN if public else 0]
        ]


def _numbered(names: list[str]) -> NDArray[np.int64]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] for name in names], dtype=np.int64)
