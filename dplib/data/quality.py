"""Counts of what each ingest rule did, so that nothing is changed in silence.

They are exact, so they stay out of a release. Each table here describes the counts of one kind.
"""

from collections.abc import Iterator, Mapping

_COMMON_COUNTS = {
    "files": "Files read",
    "skipped_files": "Code books, which lack the columns, skipped",
    "skipped_rows": "Title, empty and repeated header rows skipped",
    "skipped_sheets": "Sheets that are hidden or lack the columns, skipped",
    "other_rows": "Rows that `where` does not choose, skipped",
    "unowned_rows": "Rows whose id is a total's, is missing or was erased, skipped",
    "unlisted_units": "Units that `group_path` does not list, left without a group",
}
# A reading is one cell: a row with three value columns holds three.
SERIES_COUNTS = _COMMON_COUNTS | {
    "readings": "Readings in the files, empty ones included",
    "note_rows": "Rows of totals, units or notes, with no time, skipped",
    "other_columns": "Columns that are no unit's, not read",
    "empty_units": "Units whose column has no reading, left out",
    "empty_cells": "Empty or non-finite readings, treated as missing",
    "negatives": "Negative readings, treated as missing",
    "duplicates": "Exact duplicates, counted once",
    "conflicts": "Times with differing readings, averaged",
    "offset_times": "Times with a zone, converted to UTC",
    "skipped_times": "Blanks and zeros at times that the day does not have, skipped",
    "repeated_times": "Times that the clock shows twice, with their readings shared",
    "day_ends": "Times written 24:00, read as starts; see `time_marks`",
    "late_starts": "Units whose first time is one interval past midnight; see `time_marks`",
    "interpolated_series": "Registers that were interpolated at the ends of steps",
    "rounded_times": "Times rounded to the minute",
    "partial_steps": "Steps whose sum is incomplete, treated as missing",
    "empty_steps": "Steps with no reading, left missing",
    "register_faults": "Steps in which a register fell or leapt, treated as missing",
    "rising_series": "Series that only rise, summed as amounts; see `cumulative`",
    "unknown_intervals": "Units with too few rows to tell their interval",
    "added_meters": "Meters that were added up with others of their unit",
    "short_meters": "Meters that start later or end sooner than their unit, and add nothing then",
    "meter_gaps": "Steps that only some of a unit's meters cover, treated as missing",
    "mixed_groups": "Units in several groups, given their latest",
}
# A record is an input with one reference or one label.
RECORD_COUNTS = _COMMON_COUNTS | {
    "records": "Records in the files, empty ones included",
    "repeated_records": "Records that repeat an earlier one, kept",
    "other_classes": "Records whose label is not in `classes`, skipped",
    "shared_authors": "Units in both the training and the test files",
    "shared_inputs": "Inputs in both the training and the test set",
    "public_overlap": "Public records that are also in the data set itself",
}
_CLAMPED = "Numbers outside their declared range, moved to its nearer end"
TEXT_COUNTS = RECORD_COUNTS | {
    "empty_records": "Records with an empty text or label, skipped",
    "clamped_numbers": _CLAMPED,
}
TABLE_COUNTS = RECORD_COUNTS | {
    "unlabelled_records": "Records with an empty label, skipped",
    "missing_cells": "Empty or non-finite cells, treated as missing",
    "clamped_numbers": _CLAMPED,
    "undeclared_categories": "Undeclared categories, treated as missing",
}
IMAGE_COUNTS = RECORD_COUNTS | {
    "other_files": "Files that hold no image, skipped",
    "unused_labels": "Rows of `labels` that name no image, ignored",
    "converted_images": "Images converted to 8 bits in the declared channels",
    "turned_images": "Images turned upright as their EXIF data says",
}
COVARIATE = "covariate:"  # begins the counts of `covariate_counts`, which only some data has
DESCRIPTIONS = SERIES_COUNTS | TEXT_COUNTS | TABLE_COUNTS | IMAGE_COUNTS


def all_counts(described: Mapping[str, str], found: Mapping[str, int]) -> dict[str, int]:
    """Every count of a kind, with 0 for the rules that never applied."""
    if unknown := found.keys() - described.keys():
        raise KeyError(f"these counts have no description: {sorted(unknown)}")
    return {name: found.get(name, 0) for name in described}


def covariate_counts(counts: Mapping[str, int]) -> dict[str, int]:
    """By a covariate's name, the steps with a reading at which it is known; under "", all those."""
    return {k.removeprefix(COVARIATE): n for k, n in counts.items() if k.startswith(COVARIATE)}


def quality_warnings(counts: Mapping[str, int]) -> Iterator[str]:
    """Where the counts suggest that the files mean something else than the keys say."""
    if 2 * counts.get("rising_series", 0) > counts.get("units", 0):
        yield "most series only rise. If they are a register's readings, set `cumulative: true`"
    if counts.get("day_ends"):
        yield "some times are 24:00. Say what they mark: `time_marks: end` or `time_marks: start`"
    known = covariate_counts(counts)
    for name, steps in known.items():
        if steps < 0.9 * known[""]:
            yield (
                f"the covariate {name!r} is known for only {steps / known['']:.0%} of the "
                "readings. Give it for their whole period"
            )
