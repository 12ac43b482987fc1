"""Read a data set's files into one Parquet table, and count what each rule did."""

from dplib.data.kinds import reader_of
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("ingest", name)
    reader = reader_of(dataset)
    table, quality = reader.ingest(dataset)
    if path := dataset.public_path:  # apart from the others, which tie data sets to one budget
        write_json(folder / "public-marks.json", sorted(reader.public_marks(dataset, path, table)))
    write_json(folder / "quality.json", quality)
    write_json(folder / "marks.json", reader.marks(dataset, table))
    table.write_parquet(folder / "records.parquet")
