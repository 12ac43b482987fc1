"""The model card, README.md in a release. It is made from the statement and the config alone."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dplib.privacy.statement import Statement
from dplib.report.explanation import explain
from dplib.results.metrics import format_number

PREDICT = "dplib predict FOLDER FILE -o OUT.csv"
_VERIFY = "dplib verify FOLDER    # checks each hash, and recomputes epsilon"


class Usage(NamedTuple):
    """What a workload says of its release. The defaults suit a model that `dplib.fit` trained."""

    lines: Sequence[str] = ('model, statement = dplib.load("FOLDER", model)    # in Python',)
    measured: str = "Held-out units"  # what any published metrics are of
    pretrained: str | None = None  # the model that it was tuned from


def model_card(statement: Statement, usage: Usage) -> str:
    """The card, as Markdown."""
    blocks = ["# A model trained under differential privacy", claim_line(statement)]
    if pretrained := usage.pretrained:
        blocks.append(f"It was tuned from {_code(pretrained)}, whose licence still applies.")
    for heading, paragraphs in explain(statement, _code).items():
        blocks += [f"## {heading}", "\n".join(f"- {paragraph}" for paragraph in paragraphs)]
    if statement.metrics:
        rows = [
            f"| {name} | {format_number(mean.value)} | {format_number(mean.margin)} "
            f"| {mean.cap:g} |"
            for name, mean in statement.metrics.items()
        ]
        blocks += [
            "## Quality",
            f"{usage.measured}: the mean of each unit's figure, cut off at the cap, with noise. "
            "The noise is within about the margin 19 times in 20.",
            "\n".join(["| Metric | Value | Margin | Cap |", "|---|---|---|---|", *rows]),
        ]
    blocks += [
        "## Check it, and use it",
        "\n".join(f"    {line}".rstrip() for line in (_VERIFY, *usage.lines)),
    ]
    return "\n\n".join(blocks) + "\n"


def claim_line(statement: Statement) -> str:
    """The card's first sentence. `verify` looks for it, so it is part of the release format."""
    guarantee = f"epsilon {statement.epsilon:g} and delta {statement.delta:g}"
    if statement.span_hours:
        return f"Its guarantee is {guarantee}, for replacing the readings of any {statement.unit}."
    return f"Its guarantee is {guarantee}, for one {_code(statement.unit)}."


def _code(text: str) -> str:
    """A code span on one line, so that a column's name stays text and never becomes markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
