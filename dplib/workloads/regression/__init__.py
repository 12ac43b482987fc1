"""A number for each text, or each row of a table, with a 90% interval."""

from dplib.registry import WorkloadSpec

SPEC = WorkloadSpec(
    name="regression",
    kinds={
        "table": ("config:RegressionExperiment", "workload:RegressionWorkload"),
        "text": ("text_config:TextRegressionExperiment", "text:TextRegression"),
    },
    metrics="report:METRICS",
    report="report:RegressionReport",
    own_models={
        "table": ("own_config:OwnTableExperiment", "own_model:OwnTableRegression"),
        "text": ("own_config:OwnTextExperiment", "own_model:OwnTextRegression"),
    },
)
