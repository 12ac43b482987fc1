"""A model with its statement: saving one that `fit` trained, and opening any release."""

import os
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from dplib.errors import InputError
from dplib.privacy.statement import Statement
from dplib.registry import WORKLOADS, is_factory, workload_from
from dplib.release.folder import (
    ADDED_WEIGHTS,
    CONFIG,
    WEIGHTS,
    added_files,
    altered_files,
    read_settings,
    read_statement,
    write_release,
)
from dplib.release.lineage import loading_into, note_loaded
from dplib.release.pretrained import export_pretrained, stored_tensors
from dplib.training.weights import load_tensors, load_weights, weights_bytes

if TYPE_CHECKING:
    from dplib.workloads.base import Workload
    from dplib.workloads.common.predictor import Predictor

_OWN_MODEL = "python"  # the workload of a release that `fit` made


class _Pair(NamedTuple):
    model: nn.Module
    statement: Statement


class Release(_Pair):
    """A model that may be shared, and the statement that covers it. `fit` and `load` return one.

    Attributes:
        model: The trained module. The statement covers its weights as they were returned.
        statement: What the training cost; see `Statement`. `load` has an example.
    """

    _predictor: "Predictor | None" = None

    def predict(self, data: Any = None, /, **options: Any) -> Any:
        """Return the rows that the release's command would write. It costs no privacy.

        A forecaster forecasts, a classifier or a regression predicts, a language model writes, and
        a generator of households synthesizes. It moves `model` to the GPU, if there is one.

        Args:
            data: A polars or pandas frame that is laid out like the command's FILE, or the path
                of such a file. Images are a column `image`, and synthesis needs no data.
            options: The command's options, like `horizon="2d"`, `keep=["case"]` or `units=100`,
                and the keys of its `--set`. `task="impute"` has a forecaster fill gaps, and
                `covariates` gives it the weather, say, as a frame or a path.

        Returns:
            A pandas frame for a pandas frame, in which each record keeps its index. Otherwise, a
            polars frame.
        """
        if self._predictor is None:
            raise InputError(
                "dplib does not know the inputs of a model that `fit` trained; call `model` itself"
            )
        return self._predictor.predict(data, **options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a release that `dplib verify` accepts. It refuses weights that changed after `fit`.

        A model of transformers or peft is written so that `from_pretrained` opens it too.

        Args:
            folder: A new or empty folder.
        """
        folder, weights = Path(folder), weights_bytes(self.model)
        if CONFIG in self.statement.files:
            raise InputError("this release was loaded from a folder; copy that folder instead")
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(
                f"{folder} is in use, and a release cannot be made twice; name another"
            )
        if sha256(weights).hexdigest() != self.statement.files.get(WEIGHTS):
            raise InputError(
                "the weights have changed since `fit`, so the statement no longer covers them; "
                "save the release before you change the model"
            )
        config = {"workload": _OWN_MODEL}
        if export := export_pretrained(self.model, weights):
            whole = export.config | {"dplib": config}
            write_release(folder.absolute(), export.files, whole, self.statement, export.usage)
        else:
            write_release(folder.absolute(), {WEIGHTS: weights}, config, self.statement)


def load(
    folder: str | os.PathLike[str], model: nn.Module | None = None, *, workload: str | None = None
) -> Release:
    """Open a release after checking its hashes, and return the model in evaluation mode.

    Opening a release never runs code that it names. A later `fit` of the model adds to its cost.

    Args:
        folder: A folder from `Release.save`, or from the pipeline's `release` stage.
        model: For a model of your own, a new one of the same form. dplib builds its own models.
        workload: In place of `model`, the `package.module:factory` that you trust to build it.

    Example:
        >>> import tempfile, torch, dplib
        >>> data, loss_fn = {"x": torch.randn(100, 4)}, lambda model, batch: model(batch["x"])
        >>> settings = {"population": 100, "epsilon": 1, "delta": 1e-5, "progress": False}
        >>> release = dplib.fit(nn.Linear(4, 1), loss_fn, data, steps=1, **settings)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     release.save(folder + "/release")
        ...     model, statement = load(folder + "/release", nn.Linear(4, 1))
        >>> torch.equal(model.weight, release.model.weight.cpu()), statement.epsilon <= 1
        (True, True)
    """
    folder = Path(folder)
    statement, trained = open_workload(folder)
    if model is not None:
        model = trained.around(model) if trained else model
        with loading_into(model, statement):
            if ADDED_WEIGHTS in statement.files:
                load_tensors(model, stored_tensors(folder, model))
            else:
                load_weights(model, (folder / WEIGHTS).read_bytes())
        release = Release(model.eval(), statement)
        release._predictor = trained.predictor(folder, module=model) if trained else None
        return release
    if not trained or (is_factory(trained.workload) and not workload):
        named = (
            f', or name its code if you trust it: workload="{trained.workload}"' if trained else ""
        )
        raise InputError(
            f"{folder} holds a model of its maker's own; build one of the same form, and "
            f"pass it: dplib.load(folder, model){named}"
        )
    predictor = trained.predictor(folder, workload)
    note_loaded(predictor.model.module, statement)
    release = Release(predictor.model.module.eval(), statement)
    release._predictor = predictor
    return release


def public_weights(folder: Path, config: dict[str, Any]) -> bytes:
    """The weights of a release of public data, for a training of that config to start from."""
    statement, settings = open_release(folder)
    if not statement.public_data:
        raise InputError(
            f"{folder} was not trained on public data, and its cost would be missing from the new "
            "epsilon; name a release of data that is declared `public` in `init_from`"
        )
    if "tokenizer.json" in statement.files:
        raise InputError(f"{folder} is a language model; name it in `model.pretrained` instead")
    for key in ("workload", "kind", "model"):
        if settings.get(key) != config.get(key):
            raise InputError(
                f"{folder} has another `{key}` than this experiment; give the experiment the "
                f"settings in {folder / CONFIG}, or change `init_from`"
            )
    return (folder / WEIGHTS).read_bytes()


def open_workload(folder: Path) -> "tuple[Statement, Workload[Any] | None]":
    """The statement and the workload of a checked release. One that `fit` made has no workload."""
    statement, settings = open_release(folder)
    name = str(settings.get("workload"))
    is_known = name in WORKLOADS or is_factory(name)
    return statement, workload_from(settings).opened_in(folder) if is_known else None


def open_release(folder: Path) -> tuple[Statement, dict[str, Any]]:
    """The statement and the workload's settings of a release whose files are as it says."""
    statement = read_statement(folder)
    problems = altered_files(folder, statement)
    if "tokenizer.json" in statement.files:  # transformers reads whatever else lies beside it
        for name in added_files(folder, statement):
            if not Path(name).name.startswith("."):
                raise InputError(f"{folder}: {name!r} was added; move it out of the release")
    if problems:
        raise InputError(f"{folder}: {'; '.join(problems)}. Get the release again")
    return statement, read_settings(folder)
