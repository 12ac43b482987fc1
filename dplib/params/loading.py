"""Read params.yaml, resolve `extends`, and turn each mistake into a line that names its key."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, SerializeAsAny, ValidationInfo, model_validator
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError

from dplib.data.kinds import KINDS, settings_class
from dplib.errors import InputError
from dplib.params.claims import Claim
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.params.fields import Name, Settings, parse, suggest
from dplib.params.predictions import with_default_path
from dplib.params.search import PREFIX
from dplib.params.training import as_block
from dplib.registry import WORKLOADS, find_workload, is_factory, spec_for

MAX_BYTES, _MAX_VALUES, _MAX_KEY = 1_000_000, 100_000, 1000

_SLIPS = {
    r"\t": "use spaces in place of tabs",
    r'".*\\': "write paths with / in place of backslashes",
    r":\s+[*@`%]": "put quotes around a value that starts with * @ ` or %",
}
# Left empty by accident, these would protect less, or spend the budget on another model.
_NEVER_LEFT_EMPTY = {
    "unit": "name the column of who is protected, or remove the key",
    "federated": "give its keys, write {} for the defaults, or write none",
    "pretrained": "name a model, or write none",
    "lora": "give its keys, or write none to do without adapters",
}
# An arm that sets one of a pair does not inherit the other.
_EITHER_OR = (
    {"epsilon", "noise_multiplier"},
    {"local_steps", "local_epochs"},
    {"public_path", "public_records"},
    {"mean", "low"},  # of `scaling`
    {"deviation", "high"},
)


def _dataset(given: Any) -> BaseDataset:
    """The `kind` decides which keys there are, so a mistake in it is the only one reported."""
    if not isinstance(given, dict):
        return BaseDataset.model_validate(given)  # which refuses it in the usual words
    if "kind" not in given:
        raise ValueError(f"`kind` is required; {suggest('none', [*KINDS])}")
    return settings_class(str(given["kind"]).lower()).model_validate(given)


def _experiment(given: Any, info: ValidationInfo) -> Experiment | None:
    """The workload and the kind of its data decide which keys an experiment has."""
    if not isinstance(given, dict):
        raise ValueError("it should be a block of keys, each on an indented line or all in braces")
    if "workload" not in given:
        raise ValueError(f"`workload` is required; {suggest('', [*WORKLOADS])}")
    workload, datasets = str(given["workload"]), info.data.get("datasets") or {}
    if (name := str(given.get("dataset"))) in datasets:
        spec = spec_for(workload, datasets[name])
        return spec.experiment_class(datasets[name].kind).model_validate(given)
    if not is_factory(workload) and len((spec := find_workload(workload)).kinds) == 1:
        return spec.experiment_class(*spec.kinds).model_validate(given)
    if not datasets:  # their mistakes are reported, and without them its keys cannot be judged
        return None
    problem = f"there is no data set {name!r}" if "dataset" in given else "`dataset` is required"
    raise ValueError(f"{problem}; {suggest(name, [*datasets])}")


_Dataset = Annotated[BaseDataset, PlainValidator(_dataset), SerializeAsAny()]
_Experiment = Annotated[Experiment, PlainValidator(_experiment), SerializeAsAny()]


class Params(Settings):
    """The whole of params.yaml."""

    datasets: Annotated[dict[Name, _Dataset], Field(min_length=1)]
    experiments: Annotated[dict[Name, _Experiment], Field(min_length=1)]
    claims: dict[Name, Claim] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _experiments_fit_their_data(self) -> Self:
        for name, experiment in self.experiments.items():
            try:
                if (arm := self.private_arm(name)) != name:
                    experiment = experiment.as_twin_of(self.experiments[arm])
                    self.experiments[name] = experiment
                dataset = self.dataset(experiment.dataset)
                experiment.check_data(dataset)
                experiment.check_sources(dataset, has_units=dataset.unit is not None)
                experiment.take_defaults(dataset)
                vars(experiment)["predict"] = with_default_path(experiment.predict, dataset.path)
            except ValueError as error:
                raise ValueError(f"experiments.{name}: {error}") from None
        return self

    @model_validator(mode="after")
    def _claims_can_be_judged(self) -> Self:
        for name, claim in self.claims.items():
            try:
                claim.check(self.experiments)
            except ValueError as error:
                raise ValueError(f"claims.{name}: {error}") from None
        return self

    def private_arm(self, name: str) -> str:
        """Whose defaults an experiment takes: its own, or those of the arm that a twin extends."""
        arms = self.experiments
        while not arms[name].privacy and (parent := arms[name].extends) and parent in arms:
            name = parent
        return name

    def dataset(self, name: str) -> BaseDataset:
        """The data set of that name."""
        if name not in self.datasets:
            raise InputError(f"there is no data set {name!r}; {suggest(name, [*self.datasets])}")
        return self.datasets[name]


def load_params(path: Path = Path("params.yaml")) -> Params:
    """Parse and check a params file."""
    if not path.is_file():
        raise InputError(f"{path} is missing; run this in a workspace, or make one: dplib init DIR")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} has over {MAX_BYTES:,} bytes; check that it is the right file")
    given = _read_yaml(path)
    if not isinstance(given, dict):
        raise InputError(f"{path} should have two blocks, `datasets:` and `experiments:`")
    _refuse_misread_values(given, path)
    for block in ("datasets", "experiments"):
        if isinstance(entries := given.get(block), dict):
            given[block] = {name: _inherit(block, entries, [name]) for name in entries}
    return parse(Params, given, source=str(path))


def _read_yaml(path: Path) -> Any:
    """With the encoding and the parser of DVC, so that both read `1e-5` and `no` alike."""
    try:
        text = path.read_text(encoding="utf-8")
        return YAML(typ="safe").load(text)
    except UnicodeDecodeError:
        problem = "is not UTF-8 text, which is all that DVC reads; save it as UTF-8"
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        written = text.split("\n")[line]
        hints = (hint for pattern, hint in _SLIPS.items() if re.search(pattern, written))
        hint = next(
            hints, "check its indentation, brackets and quotes, and those of the line above"
        )
        if isinstance(error, DuplicateKeyError):
            hint = "keep one of the two"
        cause = error.problem.partition(" with value")[0]
        problem = f"is not valid YAML in line {line + 1}: {cause}; {hint}"
    except YAMLError:
        problem = "is not valid YAML: it has control characters; save it as plain UTF-8 text"
    except (ValueError, TypeError, RecursionError):
        problem = "is not valid YAML; put quotes around dates, and around texts with brackets"
    raise InputError(f"{path} {problem}")


def _refuse_misread_values(given: dict[Any, Any], path: Path) -> None:
    pending: list[tuple[str, Any, Any]] = [(str(key), key, given[key]) for key in given]
    for seen, (where, key, value) in enumerate(pending):
        if seen > _MAX_VALUES or len(where) > _MAX_KEY:  # anchors multiply, or hold themselves
            raise InputError(f"{path} has too many values; use `extends` in place of YAML anchors")
        if isinstance(value, dict | list):
            inside = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{where}.{name}", name, each) for name, each in inside]
        elif value is None and key in _NEVER_LEFT_EMPTY:
            raise InputError(f"{path}: {where} is empty; {_NEVER_LEFT_EMPTY[key]}")
        elif isinstance(value, date):
            raise InputError(
                f'{path}: {where}: DVC cannot read a bare date; write "{value}" in quotes'
            )


def _inherit(block: str, entries: dict[str, Any], lineage: list[str]) -> Any:
    """The keys of the last entry of `lineage`, laid over those of the one it extends."""
    own = entries[lineage[-1]]
    if not isinstance(own, dict) or not isinstance(parent := own.get("extends"), str):
        return own
    where = f"{block}.{lineage[-1]}.extends"
    if parent not in entries:
        choices = [str(name) for name in entries]
        raise InputError(f"{where}: there is no {parent!r}; {suggest(parent, choices)}")
    if parent in lineage:
        raise InputError(f"{where} makes a circle: {' -> '.join([*lineage, parent])}")
    base = _inherit(block, entries, [*lineage, parent])
    if isinstance(base, dict):  # an arm is there to be compared, and may read another data set
        base = {key: base[key] for key in base if key != "predict"}
        search, training = base.get("search"), own.get("training")
        if isinstance(search, dict) and isinstance(training, dict):  # an arm's own value holds
            fixed = {f"{PREFIX}{key}" for key in training}
            base["search"] = {key: search[key] for key in search if key not in fixed}
    return _overlay(base, own)


def _overlay(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    if "threshold" in base and "threshold" in own:  # a rule's name alone stands for its block
        base, own = (each | {"threshold": as_block(each["threshold"])} for each in (base, own))
    replaced = {key for pair in _EITHER_OR if pair & own.keys() for key in pair}
    kept = {key: base[key] for key in base if key not in replaced}
    return kept | {key: _overlay(base.get(key), value) for key, value in own.items()}
