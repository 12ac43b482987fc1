"""Counts of what each ingest rule did, so that nothing is changed in silence."""

from dataclasses import asdict, dataclass, field, fields


def _count(description: str) -> int:
    return field(default=0, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Exact counts, with no id or value. They are not noised, so they stay out of a release.

    A reading is one cell: a row with three value columns holds three.
    """

    files: int = _count("Files read")
    skipped_rows: int = _count("Title, empty and repeated header rows skipped")
    readings: int = _count("Readings in the files, empty ones included")
    empty_cells: int = _count("Empty or non-finite readings, treated as missing")
    negatives: int = _count("Negative readings, treated as missing")
    duplicates: int = _count("Exact duplicates, counted once")
    conflicts: int = _count("Times with differing readings, averaged")
    offset_times: int = _count("Times with a zone, converted to UTC")
    rounded_times: int = _count("Times rounded to the minute")
    partial_steps: int = _count("Steps whose sum is incomplete, treated as missing")
    empty_steps: int = _count("Steps with no reading, left missing")
    unknown_intervals: int = _count("Units with too few rows to tell their interval")
    mixed_groups: int = _count("Units in several groups, given their latest")

    def as_dict(self) -> dict[str, int]:
        return asdict(self)


DESCRIPTIONS: dict[str, str] = {
    count.name: count.metadata["description"] for count in fields(Quality)
}
