"""Write a release from an allow-list, and check one with no data and no workspace."""

import json
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from dplib.errors import InputError
from dplib.files import json_bytes, replace_folder
from dplib.params.loading import parse
from dplib.privacy.statement import FORMAT_VERSION, Statement, total_epsilon
from dplib.report.card import claim_line, model_card

WEIGHTS, CONFIG, STATEMENT, CARD = "model.safetensors", "config.json", "statement.json", "README.md"
CONFIG_VERSION = 1

_COVERED = (WEIGHTS, CONFIG, CARD)
_ROUNDING = 1e-4  # the last of epsilon's five digits, which another SciPy may round otherwise


def write_release(folder: Path, weights: bytes, config: dict[str, Any], claim: Statement) -> None:
    """Replace `folder` in one step with the weights, their config, the card and the statement."""
    files = {
        WEIGHTS: weights,
        CONFIG: json_bytes({"format_version": CONFIG_VERSION} | config),
        CARD: model_card(claim, config).encode(),
    }
    hashes = {name: sha256(content).hexdigest() for name, content in files.items()}
    statement = claim.model_copy(update={"files": hashes})
    replace_folder(folder, files | {STATEMENT: json_bytes(statement.model_dump(mode="json"))})


def read_statement(folder: Path) -> Statement:
    """The statement of a release, as it stands."""
    return parse(Statement, _read(folder / STATEMENT, FORMAT_VERSION), str(folder / STATEMENT))


def read_config(folder: Path) -> dict[str, Any]:
    """What is needed to build the release's model again."""
    return _read(folder / CONFIG, CONFIG_VERSION)


def altered_files(folder: Path, statement: Statement) -> list[str]:
    """A line for each file that is missing, or is not the one that the statement covers."""
    problems = []
    for name in _COVERED:
        path = folder / name
        if name not in statement.files:
            problems.append(f"the statement has no hash for {name}")
        elif not path.is_file():
            problems.append(f"{name!r} is missing")
        else:
            with path.open("rb") as file:
                if file_digest(file, "sha256").hexdigest() != statement.files[name]:
                    problems.append(f"{name!r} was altered: its hash is not the statement's")
    return problems


def verify(folder: Path) -> tuple[Statement, float]:
    """The statement and the epsilon recomputed from it, or an error with all that is wrong."""
    statement = read_statement(folder)
    problems = altered_files(folder, statement)
    problems = problems or _contradictions(folder, statement)
    names = {path.name for path in folder.iterdir()} | {*statement.files}
    added = sorted(names - {STATEMENT, *_COVERED})
    problems += [f"{name!r} was added, and the statement does not cover it" for name in added]
    epsilon = total_epsilon(statement.mechanisms, statement.delta).epsilon
    if statement.epsilon < epsilon * (1 - _ROUNDING):
        problems.append(f"epsilon is understated: {statement.epsilon:g}, but it is {epsilon:g}")
    if statement.metrics and all(each.kind == "gaussian" for each in statement.mechanisms):
        problems.append("the statement has metrics, but no mechanism that paid for them")
    if problems:
        raise InputError(
            "\n  ".join([f"{folder} fails verification; do not rely on it:", *problems])
        )
    return statement, epsilon


def _contradictions(folder: Path, statement: Statement) -> list[str]:
    """Where the card, which people read, or the config says otherwise than the statement."""
    problems = []
    if claim_line(statement).encode() not in (folder / CARD).read_bytes().splitlines():
        problems.append("the model card claims another epsilon, delta or unit than the statement")
    if "shape" in (config := read_config(folder)):
        from dplib.series.workload import SeriesWorkload

        facts = SeriesWorkload.from_config(config).unit_facts()
        if any(getattr(statement, key) != value for key, value in facts.items()):
            problems.append("the config has another unit than the statement")
    return problems


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # With a key given twice, a person would read the first value and a program the last.
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return content


def _read(path: Path, newest: int) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing; name a release's folder, like release/main")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format_version") not in range(1, 1000):
        raise InputError(f"{path} is damaged, or is not dplib's; get the release again")
    if content["format_version"] > newest:
        raise InputError(f"{path} was written by a newer dplib; upgrade dplib")
    return content
