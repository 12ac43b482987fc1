"""The types of what the stages write, which gates, the report, MLflow and Prefect all read."""
