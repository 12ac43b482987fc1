"""Read a data set's files into one Parquet table, and count what each rule did."""

from dplib.data.marks import series_marks
from dplib.data.series import read_series, summarize
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("ingest", name)
    table, quality = read_series(dataset.path, dataset.format, dataset.group)
    summary = summarize(table)
    sizes = {key: summary[key] for key in ("units", "rows", "missing")}
    write_json(folder / "quality.json", sizes | quality.as_dict())
    write_json(folder / "marks.json", series_marks(dataset.path, table))
    table.write_parquet(folder / "readings.parquet")
