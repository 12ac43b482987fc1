"""Prefect: when and where the stages of dvc.yaml run."""

import tasks  # noqa: F401  (turns telemetry off before Prefect is imported)
