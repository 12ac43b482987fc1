"""Read a data set's files into one Parquet table, and count what each rule did."""

import sys

from dplib.data.kinds import reader_of
from dplib.data.quality import doubts
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("ingest", name)
    folder.mkdir(parents=True, exist_ok=True)
    ingested = reader_of(dataset).store(dataset, folder / "records.parquet")
    if dataset.public_path:
        write_json(folder / "public-marks.json", sorted(ingested.public_marks))
    write_json(folder / "quality.json", ingested.quality)
    write_json(folder / "marks.json", ingested.marks)
    for doubt in doubts(ingested.quality):
        print(f"warning: {name}: {doubt}", file=sys.stderr)
