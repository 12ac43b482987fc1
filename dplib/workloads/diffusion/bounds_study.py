"""Bounded AdaLN-Zero against vanilla: what the bounds did to the gradients, and to the error."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from dplib.report.blocks import Block, Cell, Heading, Note, Plot, Table, Text
from dplib.report.claims import figures_of, paired_differences, t_interval
from dplib.report.plotting import BLUE, GREY, ORANGE, log_axes, new_panels, shortened
from dplib.report.results import Arms, Result
from dplib.report.studies import describe_privacy, differing, grouped
from dplib.results.diagnostics import Tail
from dplib.results.metrics import Metric, format_number
from dplib.workloads.diffusion.results import GAPS, QUANTITY_LABELS, RMSE, SCATTERED, BoundActivity

_MOST_DRAWN, _COLUMNS = 6, 3
_NORMS = {
    "conditioning_norm_p95": "Conditioning p95",
    "conditioning_norm_p99": "Conditioning p99",
    "other_norm_p95": "Other p95",
    "other_norm_p99": "Other p99",
    "total_norm_p99": "Total p99",
}


class Pair(NamedTuple):
    """Two arms that differ in their bounds alone."""

    bounded: Result
    vanilla: Result

    @property
    def privacy(self) -> str:
        """The noise of both arms, never without its epsilon."""
        mechanism = self.bounded.run.mechanism
        noise = f"noise {mechanism.noise_multiplier:.2g}, " if mechanism else ""
        return noise + describe_privacy(self.bounded)

    def gradients(self, key: str) -> list[float | None]:
        """A figure of the gradients in the bounded arm, and in vanilla."""
        return [arm.diagnostics.gradients.get(key) for arm in self]


def bounds_section(arms: Arms) -> Iterator[Block]:
    """Each bounded arm against its vanilla twin, if any has one."""
    if not (found := pairs(arms)):
        return
    errors = (RMSE, GAPS, SCATTERED)
    rows = [
        [Cell(pair.bounded.name, [pair.privacy]), *(_change(pair, each) for each in errors)]
        + [_clipping(pair, key) for key in ("clip_rate", "clip_severity")]
        for pair in found
    ]
    yield Heading("Bounded against vanilla AdaLN-Zero", 4)
    yield Table(["Bounded arm", *(each.label for each in errors), "Clip rate", "Severity"], rows)
    yield Text(
        "Errors are changes from the vanilla twin, over the 95% interval of the differences "
        "between pairs of repeats, as for a claim. The clip rate is the share of gradients that "
        "were shortened, and the severity the mean share of its norm that one lost.",
        "reading",
    )

    yield Heading("Gradient norms, as ratios to vanilla's", 4)
    rows = [[Cell(pair.bounded.name), *(_ratio(pair, key) for key in _NORMS)] for pair in found]
    yield Table(["Bounded arm", *_NORMS.values()], rows)
    yield Text(
        "Below 1, the bounds shortened the tail. Under each ratio are the bounded norm and "
        "vanilla's.",
        "reading",
    )
    yield Plot(
        partial(tails_figure, found),
        "Tails of the gradient norms, with and without bounds",
        "The second half of training. The bounds work where the blue lines end to the left of the "
        "orange ones.",
    )

    yield Heading("How often each bound acts", 4)
    rows = [[Cell(arm.name), *map(_activity, arm.scores.bounds.values())] for arm, _ in found]
    yield Table(["Bounded arm", *QUANTITY_LABELS.values()], rows)
    yield Text(
        "The share of values beyond the limit, in the first repeat's trained model on a sample of "
        "training windows.",
        "reading",
    )


def _change(pair: Pair, metric: Metric) -> Cell:
    own, other = (figures_of(arm, metric) for arm in pair)
    if not (differences := paired_differences(own, other, is_relative=True)):
        return Cell("n/a")
    if len(differences) == 1:
        return Cell(f"{differences[0]:+z.1f}%", ["one pair"])
    mean, low, high = t_interval(differences)
    note = Note(f"{low:+z.1f} to {high:+z.1f}", "clear" if low * high > 0 else None)
    return Cell(f"{mean:+z.1f}%", [note])


def _clipping(pair: Pair, key: str) -> Cell:
    own, other = pair.gradients(key)
    return Cell("none") if None in (own, other) else Cell(f"{own:.1%}", [f"vanilla {other:.1%}"])


def _ratio(pair: Pair, key: str) -> Cell:
    own, other = pair.gradients(key)
    ratio = own / other if own is not None and other else None
    return Cell(format_number(ratio), [f"{format_number(own)} / {format_number(other)}"])


def _activity(bound: BoundActivity) -> Cell:
    if bound.limit is None:
        return Cell("no bound")
    return Cell(f"{bound.acts:.1%}", [f"limit {format_number(bound.limit)}"])


def pairs(arms: Arms) -> list[Pair]:
    """Each bounded arm that has a vanilla twin."""
    by_form = grouped(arms, lambda arm: arm.settings.get("model.adaln"))
    return [
        Pair(bounded, vanilla)
        for bounded in by_form.get("bounded", [])
        for vanilla in by_form.get("vanilla", [])
        if all(
            key.startswith(("model.adaln", "model.bounds")) for key in differing([bounded, vanilla])
        )
    ]


def tails_figure(found: list[Pair]) -> Figure:
    """A panel for each vanilla arm, with the first arm that bounds it."""
    by_twin: dict[str, Pair] = {}
    for pair in found:
        by_twin.setdefault(pair.vanilla.name, pair)
    firsts = [*by_twin.values()][:_MOST_DRAWN]
    columns = min(len(firsts), _COLUMNS)
    rows = -(-len(firsts) // columns)
    figure, panels = new_panels(rows, columns, height=0.7 + 2.1 * rows, share_x=False)
    for panel, pair in zip(panels, firsts, strict=False):
        for form, colour in (("vanilla", ORANGE), ("bounded", BLUE)):
            for part, dashes in (("conditioning", "-"), ("other", ":")):
                tail = getattr(pair, form).diagnostics.tails.get(part, Tail(norm=[], share=[]))
                panel.plot(tail.norm, tail.share, dashes, color=colour, label=f"{form}, {part}")
        panel.set_title(f"{shortened(pair.bounded.name)}\n{pair.privacy}", fontsize=8, color=GREY)
        log_axes(panel, "xy")
    for panel in panels[len(firsts) :]:
        panel.remove()
    figure.supxlabel("a unit's gradient norm, before clipping", fontsize=9)
    figure.supylabel("share of gradients above", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
