"""Write a release from an allow-list, and check one with no data and no workspace."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import safetensors

from dplib.errors import InputError
from dplib.files import json_bytes, replace_folder
from dplib.params.fields import parse
from dplib.privacy.statement import (
    FORMAT_VERSION,
    SCORES,
    SIMULATED_CLIENT,
    TRIALS,
    Statement,
    exact_sum,
    worse_side,
)
from dplib.registry import workload_from
from dplib.release.hub_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapters_with_trainings,
    with_trainings,
)
from dplib.report.card import Usage, claim_line, model_card

WEIGHTS, CONFIG, STATEMENT, CARD = "model.safetensors", "config.json", "statement.json", "README.md"
CONFIG_VERSION = 1
GENERATION_CONFIG = "generation_config.json"
ADDED_WEIGHTS = "peft_state.safetensors"  # all that a peft model holds besides its base
# What the registry keeps beside a release. MLflow looks for the last, so that is written last.
MLMODEL = "MLmodel"
MLFLOW_FILES = ("requirements.txt", "python_env.yaml", "conda.yaml", MLMODEL)

_REQUIRED = (WEIGHTS, CONFIG, CARD)
# The allow-list. Past the required files come those by which transformers and peft open a model.
_ALLOWED = (
    *_REQUIRED,
    "chat_template.jinja",
    GENERATION_CONFIG,
    "head.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ADDED_WEIGHTS,
    f"adapter/{ADAPTER_CONFIG}",
    f"adapter/{ADAPTER_WEIGHTS}",
)
_ROUNDING = 1e-4  # the last of epsilon's five digits, which another SciPy may round otherwise


def write_release(
    folder: Path,
    model_files: Mapping[str, bytes],
    config: dict[str, Any],
    claim: Statement,
    usage: Usage | None = None,
) -> Statement:
    """Replace `folder` in one step with the model, its config, the card and the statement.

    Of `model_files`, only those on the allow-list are written. Without `usage`, the card gives
    the workload's.
    """
    offered = {
        **model_files,
        **adapters_with_trainings(model_files, claim),
        CONFIG: json_bytes({"format_version": CONFIG_VERSION} | with_trainings(config, claim)),
        CARD: model_card(claim, usage or _usage(_settings(config))).encode(),
    }
    files = {name: offered[name] for name in _ALLOWED if name in offered}
    if problems := _broken_weights(files, files.__getitem__):
        raise InputError(f"{problems[0]}, so nothing is released; lower the learning rate")
    hashes = {name: sha256(content).hexdigest() for name, content in files.items()}
    statement = claim.model_copy(update={"files": hashes})
    replace_folder(folder, files | {STATEMENT: json_bytes(statement.model_dump(mode="json"))})
    return statement


def read_statement(folder: Path) -> Statement:
    """The statement of a release, as it stands."""
    return parse(Statement, _read(folder / STATEMENT, FORMAT_VERSION), str(folder / STATEMENT))


def read_settings(folder: Path) -> dict[str, Any]:
    """The workload's settings, from which the release's model is built again."""
    return _settings(_read(folder / CONFIG, CONFIG_VERSION))


def is_release_file(name: str) -> bool:
    """Whether a release may hold a file of this name."""
    return name in (STATEMENT, *_ALLOWED)


def altered_files(folder: Path, statement: Statement) -> list[str]:
    """A line for each file that is missing, or is not the one that the statement covers."""
    problems = []
    for name in _covered(statement):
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


def added_files(folder: Path, statement: Statement) -> list[str]:
    """The names, in the folder or in the statement, that a release of this statement lacks."""
    known = {STATEMENT, *_covered(statement)}
    subfolders = {name.partition("/")[0] for name in known if "/" in name}
    paths = [path for within in ("", *subfolders) for path in (folder / within).glob("*")]
    names = {path.relative_to(folder).as_posix() for path in paths} - subfolders
    return sorted(((names - {*mlflow_files(folder)}) | {*statement.files}) - known)


def mlflow_files(folder: Path) -> list[str]:
    """In a version from MLflow's registry, the files by which MLflow loads the release."""
    held = [name for name in MLFLOW_FILES if (folder / name).is_file()]
    return held if MLMODEL in held else []


def verify(folder: Path) -> tuple[Statement, float]:
    """The statement and the epsilon recomputed from it, or an error with all that is wrong."""
    statement = read_statement(folder)
    problems = altered_files(folder, statement)
    problems = problems or [
        *_contradictions(folder, statement),
        *_broken_weights(_covered(statement), lambda name: (folder / name).read_bytes()),
    ]
    added = added_files(folder, statement)
    problems += [f"{name!r} was added, and the statement does not cover it" for name in added]
    links = statement.links()
    epsilons = [worse_side(each.mechanisms, each.decisions, each.delta).epsilon for each in links]
    epsilon = exact_sum(epsilons)
    problems += _broken_chain(statement, epsilons) if statement.own else []
    if statement.epsilon < epsilon * (1 - _ROUNDING):
        problems.append(f"epsilon is understated: {statement.epsilon:g}, but it is {epsilon:g}")
    elif statement.span_hours and statement.epsilon > epsilon * (1 + _ROUNDING):
        # Every version prices these steps alike, so the noise has been overstated.
        problems.append(f"the mechanisms come to epsilon {epsilon:g}, and not to the stated one")
    if statement.metrics and all(e.kind == "gaussian" or e.statistic for e in statement.mechanisms):
        problems.append("the statement has metrics, but no mechanism that paid for them")
    problems += [line for each in links for line in _unpaid_search(each)]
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
    if "data" in (settings := read_settings(folder)):  # a release from `fit` names no data
        workload = workload_from(settings)
        paid = {each.statistic for each in statement.mechanisms if each.kind == "gaussian"}
        for name in workload.statistics().keys() - paid:
            problems.append(f"no mechanism paid for a statistic in the model: {name}")
        facts = workload.unit_facts()
        simulated = statement.federation and statement.federation.simulated_clients
        if simulated and statement.public_data and not settings["data"].get("unit"):
            facts = SIMULATED_CLIENT
        if any(getattr(statement, key) != value for key, value in facts.items()):
            problems.append("the config has another unit than the statement")
    return problems


def _unpaid_search(statement: Statement) -> list[str]:
    """Where the mechanisms have fewer steps than the trials and the scores that are shown."""
    steps = Counter[str | None]()
    for each in statement.mechanisms:
        steps[each.statistic] += each.steps if each.kind == "gaussian" else 0
    trials = len(statement.search.trials) if statement.search else 0
    if steps[TRIALS] < trials * steps[None] or (trials and steps[SCORES] <= trials):
        return [f"the mechanisms do not pay for the search's {trials} trials and their scores"]
    return []


def _broken_chain(statement: Statement, epsilons: list[float]) -> list[str]:
    """For weights that were trained more than once, given what each training recomputes to."""
    links, problems = statement.links(), []
    for each, epsilon in zip(links, epsilons, strict=True):
        if each.epsilon < epsilon * (1 - _ROUNDING):
            problems.append(f"training {each.id!r} is understated: its epsilon is {epsilon:g}")
        if (each.unit, each.adjacency) != (statement.unit, statement.adjacency):
            problems.append(f"training {each.id!r} of these weights protected another unit")
    if statement.delta != exact_sum([each.delta for each in links]):
        problems.append("delta is not the sum of those of the trainings that the statement lists")
    return problems


def _broken_weights(names: Iterable[str], read: Callable[[str], bytes]) -> list[str]:
    return [
        f"the weights in {name!r} are not finite, as in {broken[0]!r}"
        for name in names
        if name.endswith(".safetensors") and (broken := not_finite(read(name)))
    ]


def _usage(settings: dict[str, Any]) -> Usage:
    return workload_from(settings).usage() if "data" in settings else Usage()


def _covered(statement: Statement) -> list[str]:
    return [name for name in _ALLOWED if name in _REQUIRED or name in statement.files]


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """A language model's config.json is transformers' own, with dplib's under one key."""
    settings = config["dplib"] if isinstance(config.get("dplib"), dict) else config
    return {key: value for key, value in settings.items() if key != "format_version"}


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


# For each dtype, the integer of its size, the bits that only NaN and infinity all have, and -inf.
_BITS = {
    "F64": ("<u8", 0x7FF << 52, 0xFFF << 52),
    "F32": ("<u4", 0x7F80_0000, 0xFF80_0000),
    "C64": ("<u4", 0x7F80_0000, 0xFF80_0000),
    "BF16": ("<u2", 0x7F80, 0xFF80),
    "F16": ("<u2", 0x7C00, 0xFC00),
    "F8_E5M2": ("u1", 0x7C, 0xFC),
    "F8_E4M3": ("u1", 0x7F, 0),  # which has no infinity
}


def not_finite(weights: bytes) -> list[str]:
    """The names of the tensors with NaN or infinity, but for masks, which are 0 and -inf."""
    import numpy as np  # slow to load, and most stages only read statements

    try:
        tensors = safetensors.deserialize(weights)
    except safetensors.SafetensorError:
        raise InputError("the weights are not a safetensors file; get the release again") from None
    names = []
    for name, tensor in tensors:
        if tensor["dtype"] not in _BITS:
            continue
        integer, exponent, masked = _BITS[tensor["dtype"]]
        bits = np.frombuffer(tensor["data"], integer)
        if ((bits & exponent) == exponent).any():
            zeros = (bits << 1) == 0  # of either sign
            if not (zeros.any() and (zeros | (bits == masked)).all()):
                names.append(name)
    return sorted(names)
