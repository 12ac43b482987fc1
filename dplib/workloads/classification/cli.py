"""The command that applies a released classifier to texts, images or a table."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.workloads.common.applying import (
    Kept,
    Keys,
    Output,
    Records,
    ReleaseFolder,
    beside,
    check_output,
    own_columns,
    parse_keys,
    settings_of,
    warn_of_changes,
    with_overrides,
)
from dplib.workloads.generation.cli import warn_of_cuts

if TYPE_CHECKING:
    import polars as pl
    from torch import Tensor

_ROWS_AT_ONCE = 256


def predict(
    release: ReleaseFolder, file: Records, output: Output, keep: Kept = None, keys: Keys = None
) -> None:
    """Write a label for each record, in order, and the probability of each class."""
    import polars as pl
    import torch

    from dplib.data.io.export import write_table
    from dplib.registry import workload_from

    check_output(release, file, output)
    settings = settings_of(release, "classification", "predict labels")
    workload: Any = workload_from(settings)
    with with_overrides(workload.data, parse_keys(keys)) as format:
        records, own = _read(file, settings.get("kind"), format, keep or [])
    with torch.no_grad():
        logits = (_of_arrays if "kind" in settings else _of_texts)(workload, release, records)
    chances, classes = logits.softmax(1).cpu().numpy(), workload.data.classes
    labels = pl.DataFrame({"label": classes})[chances.argmax(1)]
    # With a prefix, no class's name is taken for a formula, or clashes with `label`.
    table = labels.hstack(pl.DataFrame(chances, [f"p_{name}" for name in classes], orient="row"))
    if settings.get("kind") == "images":
        table = table.insert_column(0, records["name"])
    write_table(beside(table, own), output)
    print(f"Wrote {len(records):,} labels to {output}")


def _read(
    file: str, kind: str | None, format: Any, keep: list[str]
) -> "tuple[pl.DataFrame, list[pl.Series]]":
    """The inputs, and the columns by which the user knows each record."""
    from dplib.data.images import reader as images
    from dplib.data.io.columns import Wanted
    from dplib.data.table import reader as table
    from dplib.data.table.reader import wanted_inputs
    from dplib.data.text import reader as text

    if kind == "two_patch":
        raise InputError("two-patch data has no files; open this release in Python: dplib.load")
    if kind == "images":
        if keep:
            raise InputError("images have no columns to --keep; each label gets its image's name")
        return images.read_images(file, format), []
    if kind != "table":
        return text.read_inputs(file, format), own_columns(file, Wanted.of(format), format, keep)
    counts: Counter[str] = Counter()
    records = table.read_inputs(file, format, counts)
    warn_of_changes(counts)
    return records, own_columns(file, wanted_inputs(format, format.label), format, keep)


def _of_arrays(workload: Any, release: Path, records: "pl.DataFrame") -> "Tensor":
    import torch

    from dplib.training.devices import resolve_device

    model = workload.reopen(release).to(resolve_device("auto"))
    pieces = records.iter_slices(_ROWS_AT_ONCE)
    return torch.cat([model(workload.inputs(rows).to(model.device)) for rows in pieces])


def _of_texts(workload: Any, release: Path, records: "pl.DataFrame") -> "Tensor":
    from dplib.training.devices import resolve_device
    from dplib.workloads.classification.text.template import texts_of

    classifier = workload.reopen(release).module.to(resolve_device("auto"))
    cut = classifier.template.count_cut(texts_of(records))
    warn_of_cuts(cut, len(records), workload.model.max_input_tokens)
    return classifier(*records.to_dict(as_series=False).values())
