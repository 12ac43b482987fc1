"""The metrics of a classifier, and the types of its scores."""

from pydantic import BaseModel

from dplib.results.evaluation import Methods, Scores
from dplib.results.metrics import Metric, Metrics, attack_metrics, group_metrics

ACCURACY = Metric("accuracy", "Accuracy", higher_is_better=True, is_share=True)
NLL = Metric("nll", "NLL", unit="nats")
_, ATTACKED, _ = attack_metrics(ACCURACY)
PARITIES = (
    Metric("demographic_parity", "Gap in demographic parity", is_share=True),
    Metric("equalized_odds", "Gap in equalised odds", is_share=True),
)
BALANCED = ACCURACY.variant("balanced_accuracy", "Balanced accuracy")
MACRO_F1 = ACCURACY.variant("macro_f1", "Macro F1")
AUROC = Metric("auroc", "AUROC", higher_is_better=True, decimals=3)
AVERAGE_PRECISION = AUROC.variant("average_precision", "Average precision")
BRIER = Metric("brier", "Brier score")
RECALL = ACCURACY.variant("recall", "Recall")  # of one class
PRECISION = ACCURACY.variant("precision", "Precision")
MISSED = (
    Metric("classes_never_predicted", "Classes never predicted"),
    Metric("classes_never_right", "Classes never predicted right"),
)
OF_LABELS = (ACCURACY, BALANCED)  # in metrics.json also as unadjusted_KEY
OF_EACH_CLASS = (AUROC, AVERAGE_PRECISION)  # in metrics.json as KEY/CLASS
OF_EACH_BASELINE = (ACCURACY, BALANCED, AUROC)  # in metrics.json as BASELINE_KEY

# Each baseline as a sentence names it.
BASELINES = {
    "majority": "the majority class",
    "zero_shot": "zero-shot from the class names",
    "public_only": "the public rows alone",
    "logistic": "a logistic regression without privacy",
    "trees": "boosted trees without privacy",
}
YARDSTICKS = ("logistic", "trees")  # which read the training records, and could not be released
METRICS = Metrics(
    main=(ACCURACY, NLL, MACRO_F1),
    others=(
        BALANCED,
        AUROC,
        AVERAGE_PRECISION,
        BRIER,
        RECALL,
        *MISSED,
        *(each.variant(f"unadjusted_{each.key}", f"Unadjusted {each.noun}") for each in OF_LABELS),
        *(
            metric.variant(f"{name}_{metric.key}", f"{metric.label} of {words}")
            for name, words in BASELINES.items()
            for metric in OF_EACH_BASELINE
        ),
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


class PrecisionRecall(BaseModel):
    """What it gives to flag each record whose probability of a class is at least `threshold`."""

    threshold: float
    precision: float
    recall: float


class CalibrationBin(BaseModel):
    """Records of like probability: its mean, and the share for which the outcome came true."""

    predicted: float
    observed: float
    records: int


class ClassificationScores(Scores):
    """A classifier beside its baselines."""

    classes: list[str]
    confusion: list[list[int]]  # by true class, and then by predicted class
    held_out: int
    public_records: int
    by_class: dict[str, Methods] = {}  # the figures of `OF_EACH_CLASS`
    rarest: str | None = None  # the class with the fewest training records, if it is rare
    # The plots are of the `positive` class. Without one, calibration is of the likeliest class.
    positive: str | None = None
    precision_recall: dict[str, list[PrecisionRecall]] = {}  # by method
    calibration: dict[str, list[CalibrationBin]] = {}  # by method
    # The model's labels at several strengths of logit adjustment, and the strength that it uses.
    strengths: Methods = {}
    adjustment: str | None = None  # None without class counts, or with no need for any
    adjusted: list[str] = []  # the classes that its strength favours
    truncation: dict[str, dict[str, int]] = {}  # of texts, by split: its records and its cut inputs
    examples: list[Example] = []

    def tally(self, name: str) -> tuple[int, int, int]:
        """A class's true positives, its records, and the records that were given its label."""
        label = self.classes.index(name)
        own = self.confusion[label]
        return own[label], sum(own), sum(row[label] for row in self.confusion)

    @property
    def present(self) -> list[str]:
        """The classes that have a scored record."""
        return [name for name, own in zip(self.classes, self.confusion, strict=True) if any(own)]

    @property
    def never_predicted(self) -> list[str]:
        """Those of them that no record was labelled with."""
        return [name for name in self.present if not self.tally(name)[2]]

    @property
    def never_right(self) -> list[str]:
        """Those of them in which no record got its label."""
        return [name for name in self.present if not self.tally(name)[0]]
