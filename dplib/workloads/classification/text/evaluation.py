"""Score a text classifier on held-out records, beside what needs no private training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from dplib.data import Splits
from dplib.evaluation.bootstrap import Floats
from dplib.evaluation.fairness import Groups
from dplib.results.evaluation import Evaluation
from dplib.workloads.classification import scores as classification
from dplib.workloads.classification.results import Example
from dplib.workloads.classification.scores import labels_of
from dplib.workloads.classification.text.config import ClassificationEvaluation
from dplib.workloads.classification.text.template import texts_of
from dplib.workloads.classification.text.tuning import Tuning
from dplib.workloads.common.scoring import sample, units_of
from dplib.workloads.common.text.tokens import inputs_of

if TYPE_CHECKING:
    import polars as pl

_SHOWN = 5  # public records in the report


def truncation(model: Tuning, table: "pl.DataFrame") -> dict[str, int]:
    """How many records there are, and how many of them are cut short."""
    return {"records": len(table), "inputs": model.module.template.count_cut(texts_of(table))}


class Evaluator:
    """One sample of the data, and the baselines' answers, for every repeat to be held to."""

    def __init__(self, untuned: Tuning, splits: Splits, settings: ClassificationEvaluation) -> None:
        self._settings, self._classes = settings, untuned.module.classes
        self._test, self._members = sample(
            splits, settings.records, settings.attack_records, settings.seed
        )
        public, classes = splits.get("public"), len(self._classes)
        self._splits = splits
        self._truncation = {name: truncation(untuned, splits[name]) for name in ("train", "test")}
        self._groups = Groups(
            splits,
            self._test,
            units_of(self._test),
            settings.fairness,
            settings.seed,
            self._classes,
        )
        trained_on = labels_of(splits["train"])
        self._baselines = {
            "majority": classification.majority_logits(trained_on, classes, len(self._test))
        }
        if public is not None:
            known, asked = (_answers(untuned.pooled, table) for table in (public, self._test))
            logits = classification.probe_logits(known, labels_of(public), classes, asked)
            self._baselines["public_only"] = logits

    def score(self, model: Tuning, public: bool) -> Evaluation:
        """Accuracy, NLL and macro F1 with 95% intervals, fairness, and a membership attack."""
        test, members = self._test, self._members
        logits, of_members = (
            _answers(lambda records: model.module.head(model.pooled(records)), table)
            for table in (test, members)
        )
        labels, units = labels_of(test), units_of(test)
        metrics, scores = classification.compare(
            {"model": logits} | self._baselines,
            self._splits,
            test,
            self._classes,
            self._settings.seed,
        )
        some = slice(self._settings.attack_records)
        attack = classification.attack(
            (classification.nll(of_members, labels_of(members)), units_of(members)),
            (classification.nll(logits, labels)[some], units[some]),
        )
        scores.truncation, scores.examples = self._truncation, self._shown(logits, public)
        figures = classification.figures_of(logits, labels)
        by_group, fairness = classification.compare_groups(
            self._groups, figures, logits.argmax(1), labels
        )
        return Evaluation(metrics | by_group, scores, attack, fairness)

    def _shown(self, logits: Floats, public: bool) -> list[Example]:
        shown = self._test[: _SHOWN if public else 0]
        answers = zip(inputs_of(shown), shown["label"], logits.argmax(1), strict=False)
        return [
            Example(input=given, label=self._classes[label], predicted=self._classes[predicted])
            for given, label, predicted in answers
        ]


@torch.no_grad()
def _answers(of: Callable[[Any], torch.Tensor], table: "pl.DataFrame") -> Floats:
    return of(texts_of(table)).cpu().double().numpy()
