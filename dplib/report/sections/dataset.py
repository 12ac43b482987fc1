"""A data set's budget, and what each rule of ingest did to it."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

from dplib import clock
from dplib.data.quality import COVARIATE, DESCRIPTIONS, covariate_counts
from dplib.report.blocks import Block, Box, Heading, Plot, Table, Text, with_code
from dplib.report.descriptions import count, describe_budget
from dplib.report.plotting import BLUE, GREEN, GREY, ORANGE, date_axis, new_panels
from dplib.report.results import DatasetResult
from dplib.results.run import ChargeSummary

LABELS = {"units": "Units", "rows": "Rows after cleaning", "missing": "Missing after cleaning"}
LABELS |= DESCRIPTIONS
_SIZES = ("units", "rows", "readings", "records")


def dataset_section(dataset: DatasetResult) -> Iterator[Block]:
    """Its charges, and its quality counts."""
    yield Heading(f"Data set: {dataset.name}", 2)
    yield Heading("Budget")
    yield Text(f"Budget: {describe_budget(dataset.budget)}.")
    if len({each.time.date() for each in dataset.course}) > 1:
        yield Plot(
            partial(_budget_figure, dataset),
            f"The epsilon spent on {dataset.name} over time",
            "Each step is a charge. A unit is on one side of the split, so each side has the whole "
            "budget to itself.",
        )
    if charges := dataset.budget.charges:
        yield _charges_table(charges)
    if checks := dataset.budget.checks:
        yield Box([_charges_table(checks)], f"{count(len(checks), 'check')} on the held-out units")

    if known := covariate_counts(dataset.quality):
        steps = max(known.pop(""), 1)
        yield Heading("Covariates")
        yield Table(
            ["Covariate", "Steps with a reading that have it", "Share"],
            [[name, f"{size:,}", f"{size / steps:.1%}"] for name, size in known.items()],
        )

    yield Heading("Data quality")
    title = "What was read, and what each rule did"
    counts = {key: size for key, size in dataset.quality.items() if not key.startswith(COVARIATE)}
    if rules := [key for key in counts if counts[key] and key not in (*_SIZES, "files")]:
        yield Plot(
            partial(_quality_figure, dataset, rules),
            title,
            "The nearer a rule's orange bar comes to the grey ones of what was read, the more of "
            "the data it touched.",
        )
    else:
        yield Text("No rule dropped or changed anything.")
    rows = [[with_code(LABELS.get(key, key)), f"{size:,}"] for key, size in counts.items()]
    yield Box([Table([title, "Count"], rows)], "Every count, as a table")


def _charges_table(charges: list[ChargeSummary]) -> Table:
    rows = [
        [each.created[:16].replace("T", " "), each.experiment]
        + [each.kind if each.finished else f"{each.kind}, unfinished"]
        + ["not covered" if cost is None else f"{cost:g}" for cost in (each.epsilon, each.delta)]
        for each in charges
    ]
    return Table(["Charged (UTC)", "Experiment", "For", "Epsilon", "Delta"], rows)


def _budget_figure(dataset: DatasetResult) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.4)
    times: Any = [each.time.replace(tzinfo=None) for each in dataset.course]
    times = [times[0], *times, max(times[-1], clock.now().replace(tzinfo=None))]
    _, *sides = zip(*dataset.course, strict=True)
    labels = ("Training units", "Held-out units")
    for spent, label, colour in zip(sides, labels, (BLUE, GREEN), strict=True):
        if spent[-1] is not None:
            steps = [each or 0 for each in (0, *spent, spent[-1])]
            panel.step(times, steps, where="post", color=colour, label=label)
    limits = [
        (
            max(datetime.fromisoformat(each.declared).replace(tzinfo=None), times[0]),
            each.budget.epsilon,
        )
        for each in dataset.budget.budgets
        if each.budget
    ]
    since, most = zip(*limits, (times[-1], limits[-1][1]), strict=True)
    panel.step(since, most, where="post", color=ORANGE, linestyle="--", label="Budget")
    panel.set(ylabel="epsilon", xlabel="charged (UTC)", ylim=(0, None))
    date_axis(panel, times)
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _quality_figure(dataset: DatasetResult, rules: list[str]) -> Figure:
    sizes = [key for key in _SIZES if dataset.quality.get(key)]
    keys = sizes + rules
    figure, [panel] = new_panels(1, 1, height=0.6 + 0.33 * len(keys))
    counts = [dataset.quality[key] for key in keys]
    colours = [GREY] * len(sizes) + [ORANGE] * len(rules)
    bars = panel.barh(range(len(keys)), counts, height=0.6, color=colours)
    panel.bar_label(bars, [f"{size:,}" for size in counts], padding=3)
    panel.set_yticks(
        range(len(keys)), [fill(LABELS.get(key, key).replace("`", ""), 42) for key in keys]
    )
    panel.set(xscale="log", xlim=(0.5, 4 * max(counts) ** 1.1), ylim=(len(keys) - 0.5, -0.5))
    panel.set(xlabel="count, on a log scale", ylabel="size, or rule")
    panel.xaxis.set_major_formatter("{x:,.0f}")
    panel.locator_params(axis="x", numticks=5)
    panel.minorticks_off()
    return figure
