"""Counts of what each ingest rule did, so that nothing is changed in silence."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields


def _count(description: str) -> int:
    return field(default=0, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class _Counts:
    """Exact counts, with no id or value. They are not noised, so they stay out of a release."""

    files: int = _count("Files read")
    skipped_rows: int = _count("Title, empty and repeated header rows skipped")
    skipped_sheets: int = _count("Sheets that are hidden or lack the columns, skipped")
    unowned_rows: int = _count("Rows whose id is a total's or is missing, skipped")
    unlisted_units: int = _count("Units that `group_path` does not list, left without a group")

    def as_dict(self) -> dict[str, int]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Quality(_Counts):
    """The counts for series. A reading is one cell: a row with three value columns holds three."""

    readings: int = _count("Readings in the files, empty ones included")
    note_rows: int = _count("Rows of totals, units or notes, with no time, skipped")
    other_columns: int = _count("Columns that are no unit's, not read")
    empty_units: int = _count("Units whose column has no reading, left out")
    empty_cells: int = _count("Empty or non-finite readings, treated as missing")
    negatives: int = _count("Negative readings, treated as missing")
    duplicates: int = _count("Exact duplicates, counted once")
    conflicts: int = _count("Times with differing readings, averaged")
    offset_times: int = _count("Times with a zone, converted to UTC")
    skipped_times: int = _count("Blanks and zeros at times that the day does not have, skipped")
    repeated_times: int = _count("Times that the clock shows twice, with their readings shared")
    day_ends: int = _count("Times written 24:00, read as starts; see `time_marks`")
    rounded_times: int = _count("Times rounded to the minute")
    partial_steps: int = _count("Steps whose sum is incomplete, treated as missing")
    empty_steps: int = _count("Steps with no reading, left missing")
    register_faults: int = _count("Steps in which a register fell or leapt, treated as missing")
    rising_series: int = _count("Series that only rise, summed as amounts; see `cumulative`")
    unknown_intervals: int = _count("Units with too few rows to tell their interval")
    mixed_groups: int = _count("Units in several groups, given their latest")


@dataclass(frozen=True, kw_only=True)
class RecordQuality(_Counts):
    """The counts for separate records. A record is an input with one reference or one label."""

    records: int = _count("Records in the files, empty ones included")
    repeated_records: int = _count("Records that repeat an earlier one, kept")
    other_classes: int = _count("Records whose label is not in `classes`, skipped")
    shared_authors: int = _count("Units in both the training and the test files")
    shared_inputs: int = _count("Inputs in both the training and the test set")
    public_overlap: int = _count("Public records that are also in the data set itself")


@dataclass(frozen=True, kw_only=True)
class TextQuality(RecordQuality):
    """The counts for text."""

    empty_records: int = _count("Records with an empty text or label, skipped")


@dataclass(frozen=True, kw_only=True)
class TableQuality(RecordQuality):
    """The counts for tables."""

    unlabelled_records: int = _count("Records with an empty label, skipped")
    missing_cells: int = _count("Empty or non-finite cells, treated as missing")
    clamped_numbers: int = _count("Numbers outside their declared range, moved to its nearer end")
    undeclared_categories: int = _count("Undeclared categories, treated as missing")


@dataclass(frozen=True, kw_only=True)
class ImageQuality(RecordQuality):
    """The counts for images."""

    other_files: int = _count("Files that hold no image, skipped")
    unused_labels: int = _count("Rows of `labels` that name no image, ignored")
    converted_images: int = _count("Images converted to 8 bits in the declared channels")
    turned_images: int = _count("Images turned upright as their EXIF data says")


DESCRIPTIONS: dict[str, str] = {
    count.name: count.metadata["description"]
    for counts in (Quality, TextQuality, TableQuality, ImageQuality)
    for count in fields(counts)
}


def quality_warnings(counts: Mapping[str, int]) -> Iterator[str]:
    """Where the counts suggest that the files mean something else than the keys say."""
    if 2 * counts.get("rising_series", 0) > counts.get("units", 0):
        yield "most series only rise. If they are a register's readings, set `cumulative: true`"
    if counts.get("day_ends"):
        yield "some times are 24:00. Say what they mark: `time_marks: end` or `time_marks: start`"
