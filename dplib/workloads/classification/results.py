"""The metrics of a classifier, and the types of its scores."""

from pydantic import BaseModel

from dplib.results.evaluation import Scores
from dplib.results.metrics import Metric, Metrics, attack_metrics, group_metrics

ACCURACY = Metric("accuracy", "Accuracy", higher_is_better=True, is_share=True)
NLL = Metric("nll", "NLL", unit="nats")
_, ATTACKED, _ = attack_metrics(ACCURACY)
PARITIES = (
    Metric("demographic_parity", "Gap in demographic parity", is_share=True),
    Metric("equalized_odds", "Gap in equalised odds", is_share=True),
)
METRICS = Metrics(
    main=(ACCURACY, NLL, ACCURACY.variant("macro_f1", "Macro F1")),
    others=(
        ACCURACY.variant("majority_accuracy", "Accuracy of the majority class"),
        ACCURACY.variant("public_only_accuracy", "Accuracy of the public rows alone"),
        ACCURACY.variant("logistic_accuracy", "Accuracy of a logistic regression"),
        ACCURACY.variant("worst_class_accuracy", "Worst class"),
        *PARITIES,
        *group_metrics(ACCURACY),
        *attack_metrics(ACCURACY),
    ),
)


class Example(BaseModel):
    """What the model predicted for a public record."""

    input: str
    label: str
    predicted: str


class ClassificationScores(Scores):
    """A classifier beside its baselines."""

    classes: list[str]
    confusion: list[list[int]]  # by true class, and then by predicted class
    held_out: int
    public_records: int
    truncation: dict[str, dict[str, int]] = {}  # of texts, by split: its records and its cut inputs
    examples: list[Example] = []
