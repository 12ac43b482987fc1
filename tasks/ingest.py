"""Read a data set's files into one Parquet table, and count what each rule did."""

from dplib.data.marks import series_marks
from dplib.data.public import public_marks
from dplib.data.series import add_public, read_series, summarize
from dplib.data.text import read_text, summarize_text, text_marks
from dplib.files import write_json
from dplib.params.datasets import TextDataset
from dplib.workspace.paths import out
from tasks.plan import planned


def main(name: str) -> None:
    dataset, folder = planned().dataset(name), out("ingest", name)
    if isinstance(dataset, TextDataset):
        table, counts = read_text(dataset)
        quality, marks = summarize_text(table) | counts.as_dict(), text_marks(dataset, table)
    else:
        table, rules = read_series(dataset.path, dataset.format, dataset.group)
        summary = summarize(table)
        quality = {key: summary[key] for key in ("units", "rows", "missing")} | rules.as_dict()
        marks = series_marks(dataset.path, table)
        table = add_public(table, dataset)
    if path := dataset.public_path:  # apart from the others, which tie data sets to one budget
        write_json(folder / "public-marks.json", public_marks(dataset, path, table))
    write_json(folder / "quality.json", quality)
    write_json(folder / "marks.json", marks)
    table.write_parquet(folder / "records.parquet")
