"""Synthetic households: a few paid statistics, and a diffusion model of a week's shape."""

from dplib.registry import WorkloadSpec

SPEC = WorkloadSpec(
    name="synthesis",
    kinds={"series": ("config:SynthesisExperiment", "workload:SynthesisWorkload")},
    metrics="results:METRICS",
    report="report:SynthesisReport",
    commands=("cli:synthesize",),
)
