"""A causal language model that writes each record's target after its input."""

from dplib.registry import WorkloadSpec

SPEC = WorkloadSpec(
    name="generation",
    kinds={"text": ("config:GenerationExperiment", "workload:GenerationWorkload")},
    metrics="results:METRICS",
    report="report:GenerationReport",
    commands=("cli:generate",),
)
