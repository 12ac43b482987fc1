"""What `dplib erase` says before and after it acts. No line has a unit's id."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dplib.erasure.data_files import Change
from dplib.erasure.dvc_cache import VERSIONS
from dplib.erasure.mentions import is_distinctive
from dplib.erasure.request import Erasure
from dplib.errors import InputError
from dplib.release.folder import STATEMENT, read_statement
from dplib.report.descriptions import count
from dplib.workspace.accounts import account_of
from dplib.workspace.dvc import run_dvc
from dplib.workspace.format import STAMP
from dplib.workspace.paths import RELEASES

_MOST_NAMED = 20


def intentions(erasure: Erasure) -> Iterator[str]:
    """What will be done, and what will not."""
    names = ", ".join(target.name for target in erasure.targets)
    who = count(len(erasure.ids), "unit") if erasure.ids else "the units that were erased before"
    yield f"To erase {who}, from {names}, dplib will:"
    if erasure.ids:
        yield "  - list a keyed hash of each id in the ledger, and read later exports without it"
    doable = [c for c in erasure.changes if not (c.obstacle or erasure.is_out_of_reach(c))]
    yield from (f"  - {line}" for line in _file_changes(erasure, doable))
    if erasure.changes or erasure.cache.versions:
        yield "  - delete the hashes of the unit's own records from the ledger"
    if erasure.derived or erasure.cache.tables:
        yield (
            "  - delete the tables and caches that were made from the data, in out/ and in DVC's "
            "cache, and any copies from `dvc exp run --temp`; the next run makes them again"
        )
    if versions := erasure.cache.versions:
        yield (
            f"  - replace {count(len(versions), 'version')} of data/ in DVC's cache with copies "
            "that keep the other units. `dvc checkout` of an earlier commit will then need the "
            f"new hash from {VERSIONS}"
        )
    for name in sorted(erasure.cache.lost_files(erasure.staying)):
        yield (
            f"  - DELETE an earlier version of {erasure.mentions.hidden(name)} from DVC's cache. "
            "It cannot be rewritten, and may be the only copy of other units' data"
        )
    yield "It keeps every model, release and charge, and spends no budget."
    yield from _doubts(erasure)


def _file_changes(erasure: Erasure, changes: list[Change]) -> Iterator[str]:
    hidden = erasure.mentions.hidden
    own = Counter(
        hidden(each.file.name.parent) for each in changes if each.deletes and not each.is_table
    )
    for folder, files in own.items():
        yield f"delete {count(files, 'file')} of the unit's own in {folder}/"
    for change in changes:
        if change.deletes and change.is_table:
            yield f"delete {hidden(change.file.name)}, which has no other unit"
        elif not change.deletes:
            cuts = [*change.edits[0].cuts.values()]
            amount = count(sum(cut.removed for cut in cuts), cuts[0].counted_in)
            yield f"remove {amount} from {hidden(change.file.name)}"


def _doubts(erasure: Erasure) -> Iterator[str]:
    for number, id in enumerate(erasure.ids, 1):
        if not erasure.spellings_of(id):
            which = f"Id number {number}" if len(erasure.ids) > 1 else "The id"
            yield (
                f"{which} is in none of the files. Check its spelling, unless it was erased before "
                "or is to be kept out of later exports only."
            )
    if not erasure.ids:
        return
    if erasure.has_public_files:
        yield (
            f"Files of {erasure.name} are also under a `public_path`, which dplib never changes. "
            "Remove the unit from them yourself. The models that read them are then trained again."
        )
    private = {name: each for name, each in erasure.params.datasets.items() if not each.public}
    for name, dataset in private.items():
        if name in erasure.related and name not in erasure.namesakes:
            yield (
                f"{name} shares files or a budget with {erasure.name}, but not its `unit`, so the "
                "list does not apply to it."
                + f" For its own ids, run `dplib erase {name} --unit ID`."
                * bool(dataset.unit)
            )
        elif name in erasure.namesakes and name not in erasure.related:
            if erasure.is_alone or not all(map(is_distinctive, erasure.ids)):
                yield (
                    f"{name} has a `unit` of the same name, but its ids may be other people's. If "
                    f"they are the same people's, also run `dplib erase {name} --unit ID`."
                )
            else:
                yield (
                    f"{name} has a `unit` of the same name, and so counts as the same people. If "
                    "it is about other people, add --only."
                )


def unreached_files(erasure: Erasure) -> Iterator[str]:
    """The files of the data that keep the unit, each with the remedy."""
    hidden, again = erasure.mentions.hidden, f"dplib erase {erasure.name}"
    for change in erasure.changes:
        name = hidden(change.file.name)
        if change.obstacle:
            why = change.obstacle.replace(str(change.file.name), "the file")
            yield (
                f"{name} is not changed: {erasure.mentions.hidden_in_text(why)}. Remove the unit "
                f"from it yourself, or export it again, and then run `{again}`."
            )
        elif erasure.is_out_of_reach(change):
            yield (
                f"{name} holds the unit, and lies outside the workspace. The pipeline reads it "
                f"without the unit. To rewrite it too, run `{again} --outside`."
            )


def remains(erasure: Erasure) -> Iterator[str]:
    """What may still hold the unit, once the request has been carried out."""
    mentions, cache = erasure.mentions, erasure.cache
    named = {each.file.name for each in erasure.changes if each.obstacle}
    files = [*mentions.in_workspace(named)] if mentions else []
    cached = [file for file in files if file.resolve().is_relative_to(cache.store.cache.resolve())]
    if others := [mentions.hidden(file) for file in files if file not in cached]:
        more = f", and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        yield (
            f"The id is still mentioned in {', '.join(others[:_MOST_NAMED])}{more}. It is in no "
            "column of ids there, or dplib does not manage the file. Look at each yourself."
        )
    if (cached and not named) or cache.unsearched:
        yield (
            "Some files in DVC's cache mention the id, or could not be searched. `dvc gc "
            "--workspace` deletes them, together with every earlier version of the data."
        )
    if erasure.has_unread_records:
        yield (
            "Some files that held the unit cannot be read with the keys in params.yaml, so the "
            "ledger keeps any hashes that it has of the unit's records in them."
        )
    if erasure.has_needed_hashes:
        yield (
            "The ledger keeps some hashes of the unit's records. Without them, it would not "
            "recognise the data, or would miss that a model has read those records as public."
        )
    if not all(map(is_distinctive, erasure.ids)):
        yield "An id of under six characters is too short to look for in your other files."
    yield "dplib cannot reach:"
    for remote in _remotes():
        yield (
            f"  - the DVC remote {remote}. After `dvc repro` and `dvc push`, run `dvc gc "
            f"--workspace --cloud --remote {remote}`, which deletes all but the present version, "
            "there and here"
        )
    if cache.is_shared:
        yield (
            f"  - versions of data/ in the shared cache {cache.store.cache} that were never "
            "committed to this git repository"
        )
    yield f"  - other clones and workers. In each, pull, and run `dplib erase {erasure.name}`"
    if os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("PREFECT_API_URL"):
        yield "  - your MLflow or Prefect server. dplib sends it no ids, but errors can name files"
    yield "  - backups, the exports' source, files copied elsewhere, and copies of a release"


def guarantees(erasure: Erasure) -> Iterator[str]:
    """What the models that exist can reveal. It is the same whether or not the unit was there."""
    params, names = erasure.params, [target.name for target in erasure.targets]
    experiments = {n: each for n, each in params.experiments.items() if each.dataset in names}
    lines = []
    for name, experiment in experiments.items():
        if (RELEASES / name / STATEMENT).is_file():
            with suppress(InputError):
                stated = read_statement(RELEASES / name)
                lines.append(
                    f"{RELEASES / name}: epsilon {stated.epsilon:g}, delta {stated.delta:g}"
                )
        if not experiment.privacy:
            lines.append(f"{name}: no guarantee, since it has no privacy; it is never released")
    for name in names:
        if (spent := erasure.ledger.balance(account_of(params, name)).spend).runs:
            total = f"epsilon {spent.epsilon:g}, delta {spent.delta:g}"
            lines.append(f"all that was paid for on {name}, earlier versions included: {total}")
    if lines:
        yield "No model is changed. What the models can reveal of any one unit is bounded by:"
        yield from (f"  - {line}" for line in lines)
        yield (
            "The next training leaves the unit out. To pay for one now, run `dplib retrain "
            "EXPERIMENT` and `dvc repro`; its date can show that a request was made."
        )
    yield f"Next, run `dvc repro`, and commit {STAMP}, data.dvc and dvc.lock."


def _remotes() -> list[str]:
    listed = run_dvc("config", "--list").stdout if Path(".dvc").is_dir() else ""
    keys = (line.partition("=")[0] for line in listed.splitlines())
    urls = (key for key in keys if key.startswith("remote.") and key.endswith(".url"))
    return sorted({key.removeprefix("remote.").removesuffix(".url") for key in urls})
