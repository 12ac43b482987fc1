"""Check an ingested table, split it, and take a digest of the values on each side."""

from dplib.data.kinds import reader_of
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("validate", name)
    folder.mkdir(parents=True, exist_ok=True)
    table = out("ingest", name) / "records.parquet"
    write_json(folder / "digests.json", reader_of(dataset).store_sides(dataset, table, folder))
