"""Score any classifier from one float tensor to logits: of images, or of a table's rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.data import Splits
from dplib.evaluation import robustness
from dplib.evaluation.bootstrap import Floats, Integers
from dplib.evaluation.fairness import Groups
from dplib.evaluation.pgd import Box
from dplib.params.datasets import BaseDataset
from dplib.results.evaluation import Evaluation
from dplib.workloads.classification import adversarial, logistic, parity
from dplib.workloads.classification import scores as classification
from dplib.workloads.classification.config import ArrayEvaluation
from dplib.workloads.classification.results import ACCURACY, Example
from dplib.workloads.classification.scores import labels_of, nll
from dplib.workloads.common.scoring import sample, units_of

if TYPE_CHECKING:
    import polars as pl

Inputs = Callable[["pl.DataFrame"], Tensor]

_ROWS_AT_ONCE = 256
_WIDE = 512  # values in an input, above which the logistic baseline is fitted on a sample
_FITTED_VALUES = 8_000_000  # in that sample
_TAIL = 0.1
_SHOWN = 5  # public records in the report


def grade(
    models: Iterable[nn.Module],
    inputs: Inputs,
    box: Box | None,
    splits: Splits,
    classes: Sequence[str],
    settings: ArrayEvaluation,
    device: torch.device,
    public: bool,
    cache: Path | None,
) -> Iterator[Evaluation]:
    """Score each repeat on the same records, beside the baselines, by group and under attack.

    `inputs` turns rows of a side into the (rows, ...) tensor that a model reads; a side also has
    the columns `unit` and `label`, a position in `classes`. `box` is the (low, high) that an attack
    stays within, each broadcastable to one input. An entry with low > high, such as a one-hot
    category, is never changed. With no box, every entry is free.
    """
    test, members = sample(splits, settings.records, settings.attack_records, settings.seed)
    labels, units, seed = labels_of(test), units_of(test), settings.seed
    majority = classification.majority_logits(labels_of(splits["train"]), len(classes), len(test))
    baselines = {"majority": majority} | {
        name: _logistic(splits[split], test, inputs, len(classes), cache)
        for name, split in (("logistic", "train"), ("public_only", "public"))
        if split in splits
    }
    groups = Groups(splits, test, units, settings.fairness, seed, classes)
    tail = lowest_tenth(baselines["logistic"], labels)

    for model in models:
        model.to(device).eval()
        answer = partial(_logits, model, inputs, device)
        logits = answer(test)
        predicted = logits.argmax(1)
        methods = {"model": logits} | baselines
        metrics, scores = classification.compare(methods, splits, test, classes, seed)

        membership = None
        if some := settings.attack_records:
            membership = classification.attack(
                (nll(answer(members), labels_of(members)), units_of(members)),
                (nll(logits, labels)[:some], units[:some]),
            )

        attacked, survived = None, None
        if some := settings.robustness.records:
            x, true = inputs(test[:some]).to(device), torch.tensor(labels[:some], device=device)
            correct = torch.tensor(predicted[:some], device=device) == true
            attacked, survived = adversarial.attack(
                model, x, true, correct, units[:some], box, settings.robustness, seed
            )

        figures = parity.figures_of(logits, labels, survived)
        by_group, fairness = parity.compare(groups, figures, predicted, labels)
        parts = {"lowest_tenth": tail, "rest": ~tail}
        fairness.long_tail = {name: groups.describe(parts[name], figures) for name in parts}

        metrics |= by_group | robustness.headline(attacked, ACCURACY)
        scores.examples = _shown(test[:_SHOWN], inputs, predicted, classes) if public else []
        yield Evaluation(metrics, scores, membership, fairness, attacked)


def metric_names(dataset: BaseDataset, settings: ArrayEvaluation) -> set[str]:
    """The metrics of `grade`, for `Workload.metric_names`."""
    names = classification.metric_names(dataset.has_public) | {"logistic_accuracy"}
    if settings.robustness.records:
        names |= robustness.metric_names(ACCURACY, ("linf", "l2"))
    return names | parity.metric_names(bool(dataset.groups))


def lowest_tenth(logits: Floats, labels: Integers) -> NDArray[np.bool_]:
    """Within each class, the records in whose true label these logits have least confidence."""
    losses, tail = nll(logits, labels), np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        tail[rows[np.argsort(-losses[rows], stable=True)[: round(_TAIL * len(rows))]]] = True
    return tail


@torch.no_grad()
def _logits(
    model: nn.Module, inputs: Inputs, device: torch.device, table: "pl.DataFrame"
) -> Floats:
    pieces = [model(inputs(rows).to(device)).cpu() for rows in table.iter_slices(_ROWS_AT_ONCE)]
    return torch.cat(pieces).double().numpy()


def _logistic(
    known: "pl.DataFrame", asked: "pl.DataFrame", inputs: Inputs, classes: int, cache: Path | None
) -> Floats:
    def flat(table: "pl.DataFrame") -> NDArray[np.float32]:
        return inputs(table).flatten(1).cpu().float().numpy()

    if (width := flat(known[:1]).size) > _WIDE:
        known = known[np.random.default_rng(0).permutation(len(known))[: _FITTED_VALUES // width]]
    weights = logistic.fit(flat(known), labels_of(known), classes, cache)
    pieces = asked.iter_slices(_ROWS_AT_ONCE)
    return np.vstack([logistic.logits(weights, flat(rows)) for rows in pieces])


def _shown(
    table: "pl.DataFrame", inputs: Inputs, predicted: Integers, classes: Sequence[str]
) -> list[Example]:
    written = [np.array2string(x.numpy(), precision=2, threshold=200) for x in inputs(table).cpu()]
    return [
        Example(input=given, label=classes[label], predicted=classes[said])
        for given, label, said in zip(written, table["label"], predicted, strict=False)
    ]
