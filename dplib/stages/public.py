"""What a training reads without paying for it, which therefore must not be private."""

from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from dplib.data.hashes import WEAK
from dplib.data.kinds import reader_of
from dplib.data.splits import part_public
from dplib.errors import InputError
from dplib.files import read_json
from dplib.ledger.ledger import Ledger
from dplib.params.experiments import Experiment
from dplib.params.loading import Params
from dplib.release.folder import STATEMENT, read_statement
from dplib.workspace.accounts import account_of, identifiers_in, ledger_identifiers
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp

Ingested = Callable[[str], Path]  # a data set's folder, as `ingest` writes it


def ingested(name: str) -> Path:
    """The folder that the `ingest` stage wrote for a data set."""
    return out("ingest", name)


def check_public(
    params: Params, name: str, folder_of: Ingested = ingested, ledger: Ledger | None = None
) -> None:
    """Compare a data set's `public_path`, if it has one, with all the private data known here."""
    problems = _problems(params, name, folder_of, ledger)
    if params.datasets[name].public_path and (problem := next(problems, None)):
        raise InputError(
            f"the `public_path` of {name} {problem}. Public records are read without noise, so "
            "they must be other people's, and free for anyone to see. Name such records, or "
            "remove `public_path` and use the rule dp_clac, which needs none"
        )


def unpaid_sources(params: Params, experiment: Experiment, folder_of: Ingested) -> frozenset[str]:
    """The id of any release that an experiment starts from, and the hashes of its public data."""
    folders = [Path(each).expanduser() for each in experiment.starts]
    sources = {read_statement(each).id for each in folders if (each / STATEMENT).is_file()}
    dataset = params.datasets[experiment.dataset]
    if dataset.public_path and experiment.reads_public(dataset):
        hashes = _public_hashes(folder_of(experiment.dataset))
        sources |= ledger_identifiers(hashes, read_stamp().scope)
    return frozenset(sources)


def declare_budgets(params: Params, ledger: Ledger, folder_of: Ingested = ingested) -> None:
    """Tell the ledger which data sets are private now, whatever older statements say."""
    for name in sorted(params.datasets, key=lambda name: bool(params.datasets[name].budget)):
        try:
            ledger.declare(account_of(params, name, lambda each: identifiers_in(folder_of(each))))
        except InputError as error:
            raise InputError(f"data set {name}: {error}") from None


def _public_hashes(folder: Path) -> set[str]:
    return {each for each in read_json(folder / "public-marks.json") if not each.startswith(WEAK)}


def _problems(
    params: Params, name: str, folder_of: Ingested, ledger: Ledger | None
) -> Iterator[str]:
    hashes = _public_hashes(folder_of(name))
    _, public = _parts(folder_of(name))
    for other, dataset in params.datasets.items():
        if dataset.public:
            continue
        private, _ = _parts(folder_of(other))
        reader, sampled = reader_of(dataset), identifiers_in(folder_of(other))
        known = reader.all_hashes(dataset, private).union(sampled)
        kinds = {each.partition(":")[0] for each in hashes & known}
        alike = dataset.kind == params.datasets[name].kind
        if kinds & {"file", "content"}:
            yield f"has a file of the private data set {other}, or a copy of one"
        elif kinds - {"id"} or (alike and reader.shares_too_many(public, private)):
            yield f"shares records with the private data set {other}"
        elif kinds:
            yield (
                f"has ids in the column {dataset.unit!r} that the private data set {other} has too "
                "(if they are other people's, give them other ids)"
            )
    ledger = ledger or named_ledger()
    if ledger.knows_as_private(ledger_identifiers(hashes, read_stamp().scope)):
        yield f"shares a file or records with data that has a budget in the ledger {ledger}"


def _parts(folder: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    return part_public(pl.read_parquet(folder / "records.parquet"))
