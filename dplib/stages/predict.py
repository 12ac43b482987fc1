"""Apply each release in service to the files that its experiment names in `predict`.

The stage runs before any training and again after all of them, so that a training that fails or
takes hours holds back no forecast. Each output is made only if its files, its options or its
release have changed. A file that cannot be read leaves a note and no output, and the last stage of
the pipeline then fails.
"""

import shutil
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dplib.errors import InputError, describe_crash
from dplib.files import keep_freed_memory, read_json, write_json
from dplib.registry import is_factory
from dplib.workspace.paths import RELEASES, home, out

if TYPE_CHECKING:
    from dplib.workloads.common.predictor import Predictor

PREDICT_PLAN = out("plan") / "predict.json"
_OUTCOMES = out("predict") / "_outcomes.json"  # no experiment's name starts with `_`


class Outcome(NamedTuple):
    """What became of one entry of `predict`. `text` quotes no record, so Prefect may have it."""

    experiment: str
    text: str
    has_failed: bool = False

    def __str__(self) -> str:
        return f"Predictions of {self.experiment}: {self.text}"


def predict() -> None:
    """Bring out/predict up to date, and leave nothing in it that is out of date."""
    # A trial of `dvc exp run --temp` puts no model into service.
    wanted = read_json(PREDICT_PLAN) if home() == Path.cwd().resolve() else {}
    notes, earlier = {}, _read_notes()
    for output, request in wanted.items():
        note = {"request": request, "release": _digest(RELEASES / request["experiment"])}
        made = _digest(Path(output))
        is_current = made and earlier.get(output) == note | {"output": made}
        notes[output] = earlier[output] if is_current else note
    _keep_only({Path(output) for output, note in notes.items() if "output" in note})
    write_json(_OUTCOMES, notes)

    open_once = cache(_open)
    for output, note in notes.items():
        if note["release"] and "output" not in note:
            request = note["request"]
            try:
                _write(open_once(request["experiment"]), request, Path(output))
                note["output"] = _digest(Path(output))
                print(f"Wrote {output}")
            except Exception as error:  # the user's own model can fail in any way
                note["error"] = _describe(error)
                print(f"error: {output} was not written: {note['error']}", file=sys.stderr)
            write_json(_OUTCOMES, notes)


def outcomes() -> Iterator[Outcome]:
    """Yield what became of each file that params.yaml names now."""
    notes = _read_notes()
    for output, request in (read_json(PREDICT_PLAN) if PREDICT_PLAN.is_file() else {}).items():
        name, note = request["experiment"], notes.get(output, {})
        note = note if note.get("request") == request else {}
        if "output" in note and Path(output).is_file():
            yield Outcome(name, f"{output}, from {request['path']}")
        elif "error" in note:
            yield Outcome(name, f"{output} was not written: {note['error']}", has_failed=True)
        elif (home() / RELEASES / name).is_dir():
            yield Outcome(name, f"{output} is still to be made; run `dvc repro predict`")
        else:
            yield Outcome(name, f"{output} waits for a first {RELEASES / name}")


def _read_notes() -> dict[str, dict[str, Any]]:
    return read_json(_OUTCOMES) if _OUTCOMES.is_file() else {}


def _digest(path: Path) -> str | None:
    from dplib.workspace.sources import content_digest  # slow to load, and seldom needed

    return content_digest(str(path)) if path.exists() else None


def _keep_only(outputs: set[Path]) -> None:
    for folder in filter(Path.is_dir, out("predict").glob("*")):
        if not any(output.parent == folder for output in outputs):
            shutil.rmtree(folder)
        for file in set(folder.glob("*")) - outputs:
            shutil.rmtree(file) if file.is_dir() else file.unlink()


def _open(name: str) -> "Predictor":
    from dplib.release.loading import open_workload
    from dplib.stages.plan import planned

    folder, own = RELEASES / name, planned().experiments[name].workload
    if not (workload := open_workload(folder)[1]):
        raise InputError(f"{folder} was not written by this pipeline; move it elsewhere")
    keep_freed_memory()
    return workload.predictor(folder, own if is_factory(own) else None)  # params.yaml is trusted


def _write(predictor: "Predictor", request: dict[str, Any], output: Path) -> None:
    from dplib.data.erased import leaving_out
    from dplib.data.io.files import find_files
    from dplib.params.predictions import Prediction
    from dplib.stages.plan import planned
    from dplib.workspace.erasures import erased_units

    params, options = planned(), request["options"]
    spelling = (request["format"].keys() - options.keys()) & {*predictor.workload.spelling_keys()}
    keys = {key: request["format"][key] for key in spelling}
    if side_files := _side_files(request.get("covariates", ()), predictor.workload.data):
        given = Prediction(options=options).covariates
        options = options | {"covariates": [*side_files, *given]}
    find_files(request["path"], "`predict`")  # so that an error names this key
    with leaving_out(erased_units(params, params.experiments[request["experiment"]].dataset)):
        predictor.write(request["path"], output, keys, **options)


def _side_files(files: list[dict[str, Any]], format: Any) -> list[dict[str, Any]]:
    """Those of the data set's files that the release reads. It may be older than some of them."""
    from dplib.params.fields import fold

    known = {*map(fold, getattr(format, "covariate_names", ()))}
    return [each for each in files if known & {*map(fold, each["columns"] or [each["name"]])}]


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        ways = [f"{{{key}: {way}}}" for key, ways in error.remedies.items() for way in ways]
        here = f". In `predict`, such keys go under `options`, like {ways[0]}" if ways else ""
        return f"{str(error).rstrip('.')}{here}"
    cause = error if isinstance(error, OSError) else describe_crash(error)
    return f"{cause}. To try again: dvc repro -sf predict"
