"""The releases in service: what each was trained on, how it does over time, and its versions."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dplib.report.blocks import (
    Block,
    Box,
    Cell,
    Heading,
    Note,
    Plot,
    Table,
    Text,
    estimate_cell,
    sentences,
    titled,
    with_code,
)
from dplib.report.plotting import GREY, LOOKS, date_axis, new_panels
from dplib.report.results import Service
from dplib.results.evaluation import Estimate
from dplib.results.history import WEEK, Point, Version
from dplib.results.metrics import Metric

_LATEST = 8  # points, whose rows are not folded away
_MOST_MARKED = 60  # points; beyond them, markers would hide the lines
_RATIO = Metric("ratio", "Ratio", decimals=2)
_VERDICTS = {True: Cell("stale", tone="warning"), False: Cell("not stale")}
_SEEN = {True: "yes", False: "no", None: "unknown"}


def service_link(service: Service) -> Markup:
    """Which version is in service, leading to its section."""
    return Markup('<a href="#in-service">v{} in service</a>').format(service.version.number)


def service_section(services: Sequence[Service]) -> Iterator[Block]:
    """A line for each release, and then the history of each that has one."""
    yield Heading("In service", 2, "in-service")
    headings = ["Release", "Version", "Trained", "In service from", "Latest score", "Best baseline"]
    yield Table([*headings, "Next training"], [_line(each) for each in services])
    yield Text(
        "Each run scores the release on the held-out units of the present data, beside the "
        "baselines that need no training. That spends no budget, and decides nothing.",
        "reading",
    )
    for service in services:
        if problem := service.history.problem:
            said = titled(f"{service.name} was not scored on the present data:", with_code(problem))
            yield Text(said + ".", "notice")
    for service in services:
        has_past = len(service.points) > 1 or len(service.history.versions) > 1
        has_past |= bool(service.schedule and service.schedule.checks)
        if has_past and not service.is_public_arm:
            yield Heading(service.name)
            yield Text(
                with_code(f"In service: {service.describe()}. {service.describe_schedule()}")
            )
            yield from _scores(service)
            yield from _checks(service)
            yield Heading("Versions", 4)
            yield _versions(service)


def _line(service: Service) -> list[Cell | str]:
    version, metric = service.version, service.metric
    score = baseline = Cell("none", tone="absent")
    if points := service.points:
        last = points[-1]
        when = Markup("{} {}").format("week of" if last.is_week else "data of", _day(last.time))
        notes = [Note(metric.with_unit(last.unit), "name"), Note(when, "name")]
        score = Cell(metric.format(service.figure(last).value), notes)
        known = {
            name: x
            for name in service.baselines
            if (x := service.figure(last, name).value) is not None
        }
        if known:
            best = max(known, key=lambda name: metric.sign * known[name])
            baseline = Cell(
                metric.format(known[best]), [Note(service.baselines[best].lower(), "name")]
            )
    return [
        Cell(service.name, style="long-name"),
        Cell(f"v{version.number}", [f"epsilon {version.epsilon:g}"]),
        _trained(version),
        _day(version.in_service[-1]),
        score,
        baseline,
        _next_training(service),
    ]


def _day(time: date) -> str:
    """A date within which no line breaks."""
    return Markup('<span class="day">{}</span>').format(f"{time:%Y-%m-%d}")


def _trained(version: Version) -> Cell:
    return Cell(_day(version.trained), [Note(_period(version, "on "), "name")] * bool(version.days))


def _period(version: Version, prefix: str = "") -> str:
    return Markup("{}{} to {}").format(prefix, *map(_day, version.days)) if version.days else ""


def _next_training(service: Service) -> Cell:
    if not (schedule := service.schedule):
        return Cell("on new data" if service.is_public else "unknown", tone="absent")
    if not schedule.has_room:
        return Cell("no budget", tone="warning")
    if schedule.next_check:
        return Cell("once stale", [Markup("check {}").format(_day(schedule.next_check))])
    return Cell(_day(schedule.due)) if schedule.due else Cell("on request", tone="absent")


def _scores(service: Service) -> Iterator[Block]:
    if not (points := service.points):
        return
    metric, by_week = service.metric, points[0].is_week
    if len(points) > 1:
        caption = sentences(
            "Each point is a calendar week of the held-out units' readings, scored by the version "
            "that was in service when the week arrived."
            if by_week
            else "Each point scores the held-out part of a whole export, as it arrived.",
            any(map(service.has_seen, points))
            and "Grey weeks lie in that version's training period, though it saw other units.",
            any(point.is_partial for point in points) and "A hollow point is a part of a week.",
            _has_ratios(service)
            and "Below 1 in the lower panel, the model beats that baseline. A week's forecasts "
            "start at midnight and then every horizon, and those in the experiment's own section "
            "at any hour, so the two can differ.",
            any(service.figure(each).low is not None for each in points)
            and "A band is the 95% interval.",
        )
        description = f"The {metric.noun} of {service.name} over time, beside its baselines"
        yield Plot(partial(quality_figure, service), description, caption)
    headings = ["Week of" if by_week else "Arrived (UTC)", "Version", metric.label]
    headings += [*service.baselines.values(), "Units" if by_week else "Records"]
    headings += ["In its training period"] * by_week
    yield from _latest_first(headings, [_row(service, point) for point in reversed(points)])


def _row(service: Service, point: Point) -> list[Cell | str]:
    metric, part = service.metric, f"{point.days:.1f} of 7 days" if point.is_partial else None
    when = Cell(_day(point.time), [part if point.is_week else f"{point.time:%H:%M}"])
    row: list[Cell | str] = [when, f"v{service.version_of(point).number}"]
    row.append(estimate_cell(service.figure(point), metric))
    for name in service.baselines:
        ratio = point.methods.get(name, {}).get(f"{metric.key}_ratio")
        beside = f"ratio {_RATIO.format_estimate(ratio)}" if ratio else None
        row.append(Cell(metric.format(service.figure(point, name).value), [beside]))
    row.append(f"{point.scored:,}")
    return row + [_SEEN[service.has_seen(point)]] * point.is_week


def _checks(service: Service) -> Iterator[Block]:
    if checks := service.schedule.checks if service.schedule else []:
        rows: list[list[Cell | str]] = [
            [str(each.day), f"{each.rise:+z.3f}", f"{each.threshold:.3f}", _VERDICTS[each.is_alarm]]
            for each in reversed(checks)
        ]
        headings = ["Checked", "Rise in loss, noised", "Threshold", "Verdict"]
        yield Heading("Checks for staleness since the last training", 4)
        yield from _latest_first(headings, rows)


def _latest_first(headings: list[str], rows: list[list[Cell | str]]) -> Iterator[Block]:
    yield Table(headings, rows[:_LATEST])
    if earlier := rows[_LATEST:]:
        yield Box([Table(headings, earlier)], f"{len(earlier)} earlier")


def _versions(service: Service) -> Table:
    rows: list[list[Cell | str]] = []
    has_periods = any(each.period for each in service.history.versions)
    for each in reversed(service.history.versions):
        why = Note(with_code(each.withheld), "name") if each.withheld else None
        if each.id == service.version.id:
            outcome = Cell("in service", [why], "passed")
        else:
            outcome = Cell("replaced") if each.number else Cell("withheld", [why], "warning")
        rows.append(
            [
                Cell(f"v{each.number}") if each.number else Cell("none", tone="absent"),
                _day(each.trained),
                *[_period(each)] * has_periods,
                f"{each.epsilon:g}",
                Markup("<br>").join(map(_day, each.in_service)),
                Cell(outcome.text, outcome.notes, outcome.tone, "outcome"),
            ]
        )
    headings = [
        "Version",
        "Trained",
        *["On readings of"] * has_periods,
        "Epsilon",
        "In service from",
    ]
    return Table([*headings, Cell("Outcome", style="outcome")], rows)


def _has_ratios(service: Service) -> bool:
    key = f"{service.metric.key}_ratio"
    return any(key in figures for point in service.points for figures in point.methods.values())


def quality_figure(service: Service) -> Figure:
    """The metric over time and, for forecasts, its ratio to each baseline's."""
    points, metric, has_ratios = service.points, service.metric, _has_ratios(service)
    figure, panels = new_panels(1 + has_ratios, 1, height=4.2 if has_ratios else 2.8)
    labels = {"model": "Release in service", **service.baselines}
    for (method, label), look in zip(labels.items(), LOOKS, strict=False):
        figures = [service.figure(point, method) for point in points]
        # Units differ far more than weeks do, which only a ratio's interval leaves out.
        _curve(panels[0], points, figures, look, label, method == "model" and not has_ratios)
        if has_ratios and method != "model":
            ratios = [service.figure(point, method, f"{metric.key}_ratio") for point in points]
            _curve(panels[1], points, ratios, look, None, has_band=True)
    panels[0].set_ylabel(metric.with_unit(points[-1].unit))
    if metric.is_share:
        panels[0].yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    if has_ratios:
        panels[1].axhline(1, color=GREY, linewidth=0.8)
        panels[1].set_ylabel("model over baseline")
    _mark_versions(panels, service)
    date_axis(panels[-1], [point.time for point in points])
    panels[-1].set_xlabel("Monday of the week of data" if points[0].is_week else "arrival (UTC)")
    figure.legend(loc="outside upper center", ncols=len(labels) + 1)
    return figure


def _curve(
    panel: Axes,
    points: Sequence[Point],
    figures: Sequence[Estimate],
    look: dict[str, Any],
    label: str | None,
    has_band: bool,
) -> None:
    times = np.array([point.time.replace(tzinfo=None) for point in points], "datetime64[s]")
    value, low, high = np.array([[x.value, x.low, x.high] for x in figures], dtype=float).T
    colour, is_partial = look["color"], np.array([point.is_partial for point in points])
    marker = {"marker": look["marker"], "markersize": 4 if len(points) <= _MOST_MARKED else 1.5}
    marker["zorder"] = 3 if look is LOOKS[0] else 2  # the model is drawn over its baselines
    panel.plot(times, value, color=colour, label=label, **marker)
    hollow: Any = {"linestyle": "", "markerfacecolor": "white", "markersize": 4.5}
    panel.plot(times[is_partial], value[is_partial], color=colour, **marker | hollow)
    if has_band:
        panel.fill_between(times, low, high, color=colour, alpha=0.15, linewidth=0)


def _mark_versions(panels: Sequence[Axes], service: Service) -> None:
    """Shade the weeks of training periods, and draw a line where another version took over."""
    points, label = service.points, "In its training period"
    times: list[Any] = [point.time.replace(tzinfo=None) for point in points]
    for has_seen, run in groupby(points, service.has_seen):
        if has_seen:
            first, *_, last = [point.time for point in run] * 2
            for panel in panels:
                span: Any = (first - WEEK / 2, last + WEEK / 2)
                panel.axvspan(*span, color="#ececec", linewidth=0, zorder=0, label=label)
                label = "_"
    starts = [(times[0], points[0])]
    for (earlier, before), (later, point) in pairwise(zip(times, points, strict=True)):
        if point.version != before.version:
            starts.append((earlier + (later - earlier) / 2, point))
            for panel in panels:
                panel.axvline(starts[-1][0], color=GREY, linestyle=":", linewidth=0.8)
    for time, point in starts:
        name, place = f"v{service.version_of(point).number}", panels[0].get_xaxis_transform()
        panels[0].text(time, 1.01, name, transform=place, color=GREY, fontsize=8, va="bottom")
