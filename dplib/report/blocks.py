"""What a section of the report is made of. The template lays these out, and computes nothing.

Every text is escaped unless it is `Markup`, so a user's column name stays text.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from markupsafe import Markup, escape

from dplib.results.evaluation import Estimate
from dplib.results.metrics import Metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dplib.report.scores import Score


Tone = Literal["passed", "warning", "clear", "absent", "name"]


class Heading(NamedTuple):
    text: str
    level: int = 3
    id: str | None = None


class Text(NamedTuple):
    """A paragraph. "reading" is the small print on how to read what is above it."""

    text: str
    style: Literal["reading", "notice"] | None = None
    id: str | None = None


class Note(NamedTuple):
    """Small words under a cell's text. The tone never says more than the words do."""

    text: str
    tone: Tone | None = None


@dataclass(frozen=True)
class Cell:
    text: str
    notes: Sequence[Note | str | None] = ()
    tone: Tone | None = None
    style: str | None = None  # a class of report.css
    span: int = 1


class Table(NamedTuple):
    """The first cell of a row is its heading, and gives the row its style."""

    headings: Sequence[Cell | str]
    rows: Sequence[Sequence[Cell | str]]
    style: str = "table"


class Plot(NamedTuple):
    """A figure, which is drawn only if it is shown. A minor arm shows only the essential ones."""

    draw: "Callable[[], Figure]"
    description: str
    caption: str
    is_essential: bool = False


class Bullets(NamedTuple):
    items: Sequence[str]
    style: str | None = None


class Definitions(NamedTuple):
    entries: Mapping[str, Sequence[str]]
    style: str | None = None


class Box(NamedTuple):
    """Blocks that belong together. With a summary they are folded away under it."""

    blocks: "Sequence[Block]"
    summary: str | None = None
    is_open: bool = False
    style: str | None = None


Block = Heading | Text | Table | Plot | Bullets | Definitions | Box


def with_code(text: str) -> Markup:
    """Escape a sentence, and set what it has between backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def titled(title: str, text: str) -> Markup:
    """A sentence that begins in bold."""
    return Markup("<strong>{}</strong> {}").format(title, text)


def link(experiment: str) -> Markup:
    """An experiment's name, which leads to its section."""
    return Markup('<a href="#experiment-{0}">{0}</a>').format(experiment)


def sentences(*parts: object) -> str:
    """Join the parts that are texts, so that `condition and "text"` is an optional sentence."""
    return " ".join(part for part in parts if isinstance(part, str) and part)


def estimate_cell(figure: "Estimate | Score | None", metric: Metric, name: str = "") -> Cell:
    """A figure over its spread, and over the name of whose it is."""
    if figure is None:
        return Cell("")
    low, high = figure.low, figure.high
    spread = None if low is None or high is None else metric.format_interval(low, high)
    return Cell(metric.format(figure.value), [spread, Note(name, "name") if name else None])


def example(entries: Mapping[str, str | None]) -> Definitions:
    """One record's texts by label, cut short where they are long."""
    texts = {label: text or "(nothing)" for label, text in entries.items() if text is not None}
    shown = {label: [text[:400] + "..." * bool(text[400:])] for label, text in texts.items()}
    return Definitions(shown, "example")


def truncation_table(counts: Mapping[str, Mapping[str, int]], limits: Mapping[str, int]) -> Table:
    """How many records of each split were cut short. `limits` has the tokens of each part."""
    headings = [f"{part.capitalize()} over {tokens} tokens" for part, tokens in limits.items()]
    rows = [
        [label, *(f"{counts[split][key]:,}" for key in ("records", *limits))]
        for split, label in (("train", "Training"), ("test", "Held out"))
    ]
    return Table(["Cut short", "Records", *headings], rows)
