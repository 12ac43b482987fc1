"""Read a data set's files into one Parquet table; then check it, split it, and take its digests."""

import sys
from pathlib import Path
from uuid import uuid4

from dplib.data.erased import ErasedUnits, leaving_out
from dplib.data.kinds import reader_of
from dplib.data.quality import quality_warnings
from dplib.files import write_json
from dplib.params.datasets import BaseDataset
from dplib.stages.plan import planned, retry_note
from dplib.stages.setup import link_data
from dplib.stages.unreadable import NOTE, file_hashes_of, noting_refusal, why_unreadable
from dplib.workspace.erasures import erased_units, note_column
from dplib.workspace.paths import out


def ingest(name: str) -> None:
    """Write a data set's table, its identity and the counts of what each rule did."""
    params, folder = planned(), out("ingest", name)
    dataset = params.dataset(name)
    folder.mkdir(parents=True, exist_ok=True)
    link_data()  # data/ may have arrived only now
    if erased := erased_units(params, name):
        note_column(params, name)
    with noting_refusal(params, name, folder):
        for doubt in quality_warnings(read_into(folder, dataset, erased)):
            print(f"warning: {name}: {doubt}", file=sys.stderr)
    if erased.seen:
        print(
            f"warning: {name}: its files hold a unit that was erased. It is left out; to remove it "
            f"from the files too, run `dplib erase {name}`",
            file=sys.stderr,
        )
    if why := why_unreadable(folder):
        write_json(folder / "records.parquet", why)  # `validate` depends on this file alone
        write_json(folder / "marks.json", file_hashes_of(params, name))
        write_json(retry_note(name), uuid4().hex)  # the cause may be one that DVC cannot see


def read_into(folder: Path, dataset: BaseDataset, erased: ErasedUnits) -> dict[str, int]:
    """Write a data set's table and its identity, and return its quality counts."""
    with leaving_out(erased):
        ingested = reader_of(dataset).ingest(dataset, folder / "records.parquet")
    if dataset.public_path:
        write_json(folder / "public-marks.json", sorted(ingested.public_hashes))
    write_json(folder / "quality.json", ingested.quality)
    write_json(folder / "marks.json", ingested.identity)
    return ingested.quality


def validate(name: str) -> None:
    """Check an ingested table, split it, and write the digest of each split."""
    params, folder = planned(), out("validate", name)
    dataset, table = params.dataset(name), out("ingest", name) / "records.parquet"
    folder.mkdir(parents=True, exist_ok=True)
    if why := why_unreadable(table.parent):
        write_json(folder / NOTE, why)
        return
    with noting_refusal(params, name, folder):
        write_json(folder / "digests.json", reader_of(dataset).split(dataset, table, folder))
