"""Register each release as a pyfunc model, so that `models:/NAME@released` is release/NAME.

A version's source is the artifact `release` of its training's run: the release's own files, and
beside them those by which MLflow loads it. The latter come from config.json and the installed
versions alone, and there is no input example.
"""

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError
from importlib.metadata import version as installed_version
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest import mock

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from dplib.errors import InputError
from dplib.params.predictions import FILE_OPTIONS
from dplib.privacy.statement import Statement
from dplib.release.folder import (
    CONFIG,
    MLFLOW_FILES,
    STATEMENT,
    altered_files,
    is_release_file,
    read_settings,
    read_statement,
)
from dplib.release.interface import Interface, interface_of
from dplib.workspace.paths import RELEASES, cache_path, home
from tasks.tracker import Tracker, create_once

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

ARTIFACT = "release"

_ALIAS = "released"
_COMPARES_VERSIONS = "mlflow.utils.environment.warn_dependency_requirement_mismatches"
_FLOAT_OPTIONS = ("threshold", "logit_adjustment")  # whose default of None tells no type
_LOADER, _NEEDS = "dplib.pyfunc", "requirements.txt"
# What a prediction's figures depend on. pip finds the rest from dplib's own requirements.
_PINNED = ("mlflow", "numpy", "pandas", "pillow", "polars", "pyarrow", "safetensors", "torch")
_PINNED_FOR_EXTRAS = {
    "forecast": ("chronos-forecasting", "transformers"),
    "text": ("tokenizers", "transformers"),
}
_TYPES = {"String": "string", "Float32": "float", "Datetime": "datetime"}


def register_releases(tracker: Tracker, names: Iterable[str], runs: Mapping[str, str]) -> None:
    """Point each experiment's alias at the model in release/NAME, whichever training made it.

    Args:
        tracker: It holds the registry too.
        names: The experiments, finished or not.
        runs: For those whose latest training is the released one, its run, which has the files.
    """
    for name in names:
        folder = home() / RELEASES / name
        if statement := _shareable(folder):
            run_id = runs.get(name) or _run_of_earlier(tracker, name, folder, statement)
            _register(tracker.client, name, statement, run_id)


def upload_release(client: MlflowClient, run_id: str, folder: Path) -> None:
    """Upload the statement and the files that it covers. A user may have saved others there."""
    with suppress(InputError):  # `register_releases` warns of a damaged release
        for name in (*read_statement(folder).files, STATEMENT):
            if is_release_file(name) and (folder / name).is_file():
                place = PurePosixPath(ARTIFACT, name).parent
                client.log_artifact(run_id, str(folder / name), str(place))


def _shareable(folder: Path) -> Statement | None:
    if not (folder / STATEMENT).is_file():
        return None
    with suppress(InputError):
        statement = read_statement(folder)
        if not altered_files(folder, statement):
            return None if statement.has_unconfirmed_settings else statement
    print(f"warning: {folder} fails `dplib verify`, so it is not registered", file=sys.stderr)
    return None


def _run_of_earlier(tracker: Tracker, name: str, folder: Path, statement: Statement) -> str:
    """The run of a model that stayed in service. A tracker that was down then has none yet."""
    run = tracker.run_of_training(statement.id, name, statement.created.timestamp()).info
    upload_release(tracker.client, run.run_id, folder)
    if run.status == "RUNNING":
        tracker.client.set_terminated(run.run_id)
    return run.run_id


def _register(client: MlflowClient, name: str, statement: Statement, run_id: str) -> None:
    """One version for each training. The alias moves last, once the version can be served."""
    _make_loadable(client, run_id)
    create_once(lambda: client.create_registered_model(name))
    versions = {each.run_id: each for each in client.search_model_versions(f"name = '{name}'")}
    source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT}"
    version = (
        versions.pop(run_id, None) or client.create_model_version(name, source, run_id)
    ).version
    # Each time, since publishing its metrics later raises a release's epsilon.
    for key in ("epsilon", "delta", "unit"):
        client.set_model_version_tag(name, version, key, str(getattr(statement, key)))
    client.set_registered_model_alias(name, _ALIAS, version)
    for earlier in versions.values():  # an older dplib registered the release's files alone
        if earlier.run_id and str(earlier.source).endswith(f"/{ARTIFACT}"):
            with suppress(MlflowException, InputError, OSError):  # its files may have been removed
                _make_loadable(client, earlier.run_id)


def _make_loadable(client: MlflowClient, run_id: str) -> None:
    """Put MLflow's files beside a run's release, unless they are there and name its extras."""
    held = {Path(each.path).name for each in client.list_artifacts(run_id, ARTIFACT)}
    if CONFIG not in held:
        return
    # MLflow warns that there is no input example, and a real one would be a private record.
    with TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):

        def fetch(name: str) -> Path:
            return Path(client.download_artifacts(run_id, f"{ARTIFACT}/{name}", scratch))

        settings = read_settings(fetch(CONFIG).parent)
        # A training keeps its run when a blend is added or removed.
        extra = "text" if "tokenizer.json" in held else "forecast" if "blend" in settings else None
        if {*MLFLOW_FILES} <= held and f"{_distribution(extra)}==" in fetch(_NEEDS).read_text():
            return
        import mlflow.pyfunc  # slow to load, and needed once for each training

        interface, folder = interface_of(settings, cache_path()), Path(scratch, "model")
        # The requirements are the installed versions, yet MLflow would list every installed file.
        with mock.patch(_COMPARES_VERSIONS, create=True):
            mlflow.pyfunc.save_model(
                folder,
                loader_module=_LOADER,
                signature=_signature(interface),
                pip_requirements=_requirements(extra),
                metadata={"input_columns": interface.inputs},
            )
        # By name, since MLflow may also copy a lock file that it finds in the workspace.
        for name in MLFLOW_FILES:
            client.log_artifact(run_id, str(folder / name), ARTIFACT)


def _signature(interface: Interface) -> "ModelSignature":
    """The columns of the answers, and the options. dplib checks the input itself.

    With a schema of inputs, MLflow would drop each column that the config cannot name, such as
    those of a day's hours. It would refuse whole numbers for floats or ids, and quote the rows.
    """
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def param(name: str, default: Any) -> ParamSpec:
        if isinstance(default, list):
            kind = "double" if default and isinstance(default[0], float) else "string"
            return ParamSpec(name, kind, default, shape=(-1,))
        if isinstance(default, bool):
            return ParamSpec(name, "boolean", default)
        if name in _FLOAT_OPTIONS:
            return ParamSpec(name, "double", default)
        return ParamSpec(name, "long" if isinstance(default, int) else "string", default)

    outputs = [ColSpec(_TYPES[kind], name) for name, kind in interface.outputs.items()]
    if interface.adds_unit:
        outputs.append(ColSpec("string", "unit", required=False))
    served = (each for each in interface.options.items() if each[0] not in FILE_OPTIONS)
    params = ParamSchema([param(name, default) for name, default in served])
    return ModelSignature(outputs=Schema([*outputs]), params=params)


def _distribution(extra: str | None) -> str:
    return f"dplib-pipeline[{extra}]" if extra else "dplib-pipeline"


def _requirements(extra: str | None) -> list[str]:
    """Without a build's local label, like +cpu, which only one index would have."""
    names = [_distribution(extra), *_PINNED_FOR_EXTRAS.get(extra or "", ())]
    return [_pinned(name) for name in (*names, *_PINNED)]


def _pinned(name: str) -> str:
    with suppress(PackageNotFoundError):  # this machine may lack a release's extra
        return f"{name}=={installed_version(name.partition('[')[0]).partition('+')[0]}"
    return name
