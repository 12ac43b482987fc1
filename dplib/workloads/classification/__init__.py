"""Classifiers of texts, images and the rows of a table."""

from dplib.registry import WorkloadSpec

SPEC = WorkloadSpec(
    name="classification",
    kinds={
        "text": ("text.config:ClassificationExperiment", "text.workload:ClassificationWorkload"),
        "images": ("config:ImageExperiment", "images.workload:ImageWorkload"),
        "two_patch": ("config:TwoPatchExperiment", "images.workload:TwoPatchWorkload"),
        "table": ("config:TableExperiment", "arrays:TableWorkload"),
    },
    metrics="results:METRICS",
    report="report:ClassificationReport",
    own_models={
        "table": ("own_config:OwnTableExperiment", "own_model:OwnTableClassifier"),
        "text": ("own_config:OwnTextExperiment", "own_model:OwnTextClassifier"),
        "images": ("own_config:OwnImageExperiment", "own_model:OwnImageClassifier"),
    },
    needs_classes=True,
)
