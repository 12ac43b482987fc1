"""The models that a ledger has paid for, by which the same training is never paid for twice.

A model is found by two keys. One is of the settings as the user gave them, so that a later dplib
with other defaults finds it. The other is of all that they came to, so that another name, another
workspace or a default that is spelt out does. A model of private data also has
standing keys, which leave the data out, so that it is still found when the data has changed.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from dplib.files import json_bytes
from dplib.ledger.accounts import Account
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.loading import Params
from dplib.stages.dependencies import SHAPING_THE_MODEL, in_order, training_settings, with_defaults
from dplib.stages.trained import INITIAL, KEPT, RUN, WEIGHTS, repeat_folder
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp

Model = dict[str, bytes]  # the files of one repeat, by name

_SETTLED = ("mechanism", "delta", "population", "training", "federated", "method", "paired")
# The label of each training whose defaults follow recipes. An earlier dplib gave none.
PRESENT_DEFAULTS = "defaults:2"


def given_key(settings: Mapping[str, Any], data_digest: str, repeat: int) -> str:
    """The key of the `train` stage's own `settings`."""
    shared = {key: value for key, value in settings.items() if key != "repeats"}
    return _key("given", read_stamp().scope, shared, data_digest, repeat)


def standing_keys(
    params: Params, name: str, data_digest: str, repeat: int, is_earlier: bool = False
) -> frozenset[str]:
    """The keys of an experiment's settings, as given and in full, and of any public records."""
    dataset = params.datasets[entry := params.experiments[name].dataset]
    if dataset.public:
        return frozenset()
    seen = params.experiments[name].sees(dataset)
    given = training_settings(params, name), seen.meaning(as_given=True)
    # Either may change, unless another data set reads the same path in the same way.
    neighbours = [each for each in params.datasets.values() if each.path == dataset.path]
    is_own = sum(each.meaning() == dataset.meaning() for each in neighbours) == 1
    places = [{"name": entry}, *[{"path": dataset.path}] * is_own]
    rest = read_stamp().scope, data_digest.partition("+")[2], repeat
    in_full = with_defaults(params, name, is_earlier), seen.meaning()
    return frozenset(
        _key("standing", training | {"repeats": None}, reading, place, *rest)
        for place in places
        for training, reading in (given, in_full)
    )


def has_earlier_defaults(ledger: Ledger, account: Account, training: Charge) -> bool:
    """Whether a training was charged under the defaults of an earlier dplib."""
    return all(each.id != training.id for each in ledger.trainings(account, {PRESENT_DEFAULTS}))


def is_replaced(ledger: Ledger, account: Account, training: Charge) -> bool:
    """Whether `dplib retrain` asks to replace it, or a later training has had its settings."""
    if any(training.id in asked for asked in read_stamp().retrain.values()):
        return True
    standing = {key for key in ledger.keys_of(training) if key.startswith("standing:")}
    return any(last.id != training.id for last in ledger.trainings(account, standing)[-1:])


def released_key(training: Charge) -> str:
    """The key of a training whose model has been released."""
    return f"released:{training.id}"


def resolved_key(run: Mapping[str, Any], initial: bytes | None, repeat: int) -> str:
    """The key of the facts in run.json, and of the weights of any `init_from`."""
    config, model = dict(run["config"]), run["config"].get("model") or {}
    # The other keys of the data say how to read files, and reach the model through the digest.
    config["data"] = {key: config["data"].get(key) for key in SHAPING_THE_MODEL}
    # Another workspace may have other code, or another model, under the same name.
    places = (model.get(key) for key in ("pretrained", "backbone"))
    is_local = ":" in config["workload"] or any(p and Path(p).expanduser().exists() for p in places)
    facts = {key: run[key] for key in _SETTLED} | {"config": config}
    facts |= {"search": run["search"]} if "search" in run else {}
    start, scope = initial and sha256(initial).hexdigest(), is_local and read_stamp().scope
    return _key("resolved", scope, facts, start, run["data_digest"], repeat)


def paid_model(ledger: Ledger, charge: Charge | None) -> Model | None:
    """The model that a charge was closed with, from the ledger or else from the workspace."""
    if not (charge and charge.result and charge.cost.mechanisms):
        return None
    if model := _stored(ledger, charge):
        return model
    for folder in (*out("train").glob("*"), *KEPT.glob("*")):
        for model in split_repeats(files_in(folder)):
            if sha256(model[WEIGHTS]).hexdigest() == charge.result:
                store_model(ledger, charge, model)
                return model
    return None


def store_model(ledger: Ledger, charge: Charge, model: Model) -> None:
    """Keep a model beside the ledger, where nothing that DVC or git does can reach it."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in model.items():
            archive.writestr(name, content)
    ledger.store.write_model(charge.id, packed.getvalue())


def deposit(ledger: Ledger, files: Mapping[str, Path], settings: Mapping[str, Any] | None) -> None:
    """Store the repeats of a training's folder that the ledger has charged for and lacks."""
    for repeat, model in enumerate(split_repeats(files)):
        if (charge := ledger.charge_for(model[WEIGHTS])) and not _stored(ledger, charge):
            run = json.loads(model[RUN])
            keys = [resolved_key(run, model.get(INITIAL), repeat)]
            keys += [given_key(settings, run["data_digest"], repeat)] if settings else []
            ledger.add_keys(charge, keys)
            store_model(ledger, charge, model)


def files_in(folder: Path) -> dict[str, Path]:
    """Every file of a training's folder, by its name there."""
    return {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}


def split_repeats(files: Mapping[str, Path]) -> list[Model]:
    """The model of each repeat in a training's folder. Each has the start that they share."""
    models: list[Model] = []
    while (repeat_folder(len(models)) / RUN).as_posix() in files:
        own = (name for name in files if Path(name).parent == repeat_folder(len(models)))
        names = {*own, INITIAL} & files.keys()
        models.append({Path(name).name: files[name].read_bytes() for name in sorted(names)})
    return [model for model in models if WEIGHTS in model]


def join_repeats(models: list[Model]) -> dict[str, bytes]:
    """The files of out/train/NAME."""
    files = {}
    for repeat, model in enumerate(models):
        run = json_bytes(json.loads(model[RUN]) | {"repeats": len(models)})
        for name, content in (model | {RUN: run}).items():
            if not (repeat and name == INITIAL):
                files[str(repeat_folder(repeat) / name)] = content
    return files


def _stored(ledger: Ledger, charge: Charge) -> Model | None:
    try:
        with zipfile.ZipFile(io.BytesIO(ledger.store.read_model(charge.id) or b"")) as archive:
            model = {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile:  # missing or damaged
        return None
    return model if sha256(model[WEIGHTS]).hexdigest() == charge.result else None


def _key(kind: str, *parts: Any) -> str:
    return f"{kind}:{sha256(json_bytes([in_order(part) for part in parts])).hexdigest()}"
