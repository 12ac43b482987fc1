"""What the reports on texts share."""

from collections.abc import Mapping

from dplib.report.blocks import Table


def truncation_table(counts: Mapping[str, Mapping[str, int]], limits: Mapping[str, int]) -> Table:
    """How many records of each split were cut short. `limits` has the tokens of each part."""
    headings = [f"{part.capitalize()} over {tokens} tokens" for part, tokens in limits.items()]
    rows = [
        [label, *(f"{counts[split][key]:,}" for key in ("records", *limits))]
        for split, label in (("train", "Training"), ("test", "Held out"))
    ]
    return Table(["Cut short", "Records", *headings], rows)
