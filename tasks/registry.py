"""Register a release, so that `models:/NAME@released` is what release/NAME holds."""

from mlflow import MlflowClient

from dplib.privacy.statement import Statement
from tasks.tracker import create_once

_ALIAS = "released"


def register(client: MlflowClient, name: str, statement: Statement, run_id: str) -> None:
    """One version for each training. It is the release's files alone, with no input example."""
    create_once(lambda: client.create_registered_model(name))
    versions = client.search_model_versions(f"name = '{name}' AND run_id = '{run_id}'")
    source = f"{client.get_run(run_id).info.artifact_uri}/release"
    version = (
        versions[0] if versions else client.create_model_version(name, source, run_id)
    ).version
    # Each time, since publishing its metrics later raises a release's epsilon.
    for key in ("epsilon", "delta", "unit"):
        client.set_model_version_tag(name, version, key, str(getattr(statement, key)))
    client.set_registered_model_alias(name, _ALIAS, version)
