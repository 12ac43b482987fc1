"""The two attacks on a trained model: adversarial inputs, and membership inference."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from dplib.privacy.accounting import attack_ceiling
from dplib.report.blocks import Block, Cell, Heading, Plot, Table, Text, estimate_cell, sentences
from dplib.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    LOOKS,
    ORANGE,
    legend_above,
    log_axes,
    new_panels,
    with_bars,
)
from dplib.report.results import Result
from dplib.report.scores import as_score, describe_attack
from dplib.results.evaluation import FALSE_POSITIVE_RATE, RADIUS_MULTIPLES
from dplib.results.metrics import Metric, format_number

_NORMS = {"linf": "l-infinity", "l2": "l2"}
_ATTACKS = {"pgd": "PGD", "fgsm": "FGSM", "random": "Random change"}
_AREA = Metric("auc", "Area under the curve")
_FOUND = Metric("true_positive_rate", f"Found at {FALSE_POSITIVE_RATE:.0%} wrongly accused")


def adversarial_section(result: Result) -> Iterator[Block]:
    """The first training's metric against the radius of each attack."""
    if not result.robustness:
        return
    first, metric, report = result.robustness[0], result.attack_metric, result.report
    yield Heading("Under attack")
    if not first.curves:
        yield Text(f"{describe_attack(result)}.")
        return
    yield Plot(
        partial(attack_figure, result),
        f"The {metric.noun} against the radius of each attack",
        "The sooner a curve leaves the clean line, the smaller the change that misleads the model; "
        "bars are 95% intervals.",
    )
    rows: list[list[Cell | str]] = [
        [f"{_ATTACKS[curve.attack]}, {_NORMS[curve.norm]}", f"{curve.radius:.3g}"]
        + [estimate_cell(point, metric) for point in (first.clean, *curve.points)]
        for curve in first.curves
    ]
    multiples = (f"At {multiple:g} \N{MULTIPLICATION SIGN}" for multiple in RADIUS_MULTIPLES)
    yield Table(["Attack", "Radius", "Clean", *multiples], rows)
    yield Text(
        f"The {metric.noun} on {first.records:,} held-out {report.RECORDS}, at multiples of a "
        f"radius in {report.radius_unit(result)}. A stronger attack may do more harm.",
        "reading",
    )


def membership_section(result: Result, twin: Result | None) -> Iterator[Block]:
    """The membership attack on the model and on its twin, beside what epsilon allows."""
    if not result.membership:
        if result.scores.has_newer_data:
            said = "No membership attack was run, since the data that was trained on is gone."
            yield Text(said, "reading")
        return
    yield Heading("Audit: a membership attack")
    caption = sentences(
        "An attacker who holds a unit's data guesses whether it was trained on. A curve on the "
        "diagonal is no better than a coin.",
        result.is_private
        and "The blue one can pass the green ceiling only by chance, at its rough left end.",
        "A failed attack is no proof of privacy; epsilon is.",
        result.scores.has_newer_data and "The attack is from the day of the training, on its data.",
        result.report.membership_note(result),
        result.run.simulated_clients
        and "The attack is on single records, while epsilon is for a whole client.",
    )
    yield Plot(partial(_roc, result, twin), "ROC curve of a membership-inference attack", caption)
    rows: list[list[Cell | str]] = []
    for each in filter(None, (result, twin)):
        if attack := each.membership:
            limit = each.run.guarantee
            rows.append(
                [
                    Cell(each.name, [f"{attack.members} in, {attack.others} out"]),
                    estimate_cell(attack.auc, _AREA),
                    estimate_cell(attack.true_positive_rate, _FOUND),
                    format_number(attack_ceiling(FALSE_POSITIVE_RATE, *limit))
                    if limit
                    else "no limit",
                ]
            )
    yield Table(["Model", _AREA.label, _FOUND.label, "Most that epsilon allows"], rows)


def attack_figure(result: Result) -> Figure:
    """A panel for each norm."""
    first, metric = result.robustness[0], result.attack_metric
    norms = [*dict.fromkeys(curve.norm for curve in first.curves)]
    figure, panels = new_panels(1, len(norms), height=2.8, share_x=False)
    for curve in first.curves:
        panel, attack = panels[norms.index(curve.norm)], curve.attack
        found = {0.0: first.clean} | {point.radius: point for point in curve.points}
        if scores := {radius: score for radius in found if (score := as_score(found[radius]))}:
            look = LOOKS[[*_ATTACKS].index(attack)] | {"linestyle": "-" if attack == "pgd" else ":"}
            panel.errorbar(
                [*scores], *with_bars([*scores.values()]), label=_ATTACKS[attack], **look
            )
    for panel, norm in zip(panels, norms, strict=True):
        if (clean := first.clean.value) is not None:
            ends = [0, panel.dataLim.x1]
            panel.errorbar(ends, [clean] * 2, fmt="--", color=GREY, linewidth=1, label="Clean")
        panel.set_xlabel(f"{_NORMS[norm]} radius, in {result.report.radius_unit(result)}")
        panel.set_ylabel(result.axis_label(metric))
        if metric.is_share:
            panel.set_ylim(-0.02, 1.02)
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(figure, panels)
    return figure


def _roc(result: Result, twin: Result | None) -> Figure:
    figure, [panel] = new_panels(1, 1, height=2.9)
    assert result.membership
    least = np.clip(1 / result.membership.others, 1e-3, 0.2)  # a lower rate cannot be measured
    rates = np.geomspace(least, 1, 200)
    if guarantee := result.run.guarantee:
        most = [attack_ceiling(rate, *guarantee) for rate in rates]
        panel.plot(rates, most, color=GREEN, label="the most that epsilon allows")
    panel.plot(rates, rates, ":", color=GREY, label="guessing")
    for each, colour, dashes in ((twin, ORANGE, "--"), (result, BLUE, "-")):
        if each and each.membership:
            roc = each.membership.roc
            panel.plot(roc.false, roc.true, dashes, color=colour, label=each.name)
    panel.set(xlabel="held-out units wrongly accused", ylabel="training units found")
    panel.set(xlim=(least, 1), ylim=(least / 2, 1.1))
    log_axes(panel, "xy")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axis.set_minor_locator(NullLocator())
    panel.legend(loc="lower right")
    return figure
