"""Check params.yaml, and give each stage its settings."""

from dplib.stages.plan import plan

main = plan
