"""Bounded AdaLN-Zero against vanilla: what the bounds did to the gradients, and to the error."""

from typing import NamedTuple

from matplotlib.figure import Figure

from dplib.report.differences import describe_privacy, differing, grouped
from dplib.report.plotting import BLUE, GREY, ORANGE, log_axes, new_panels, shortened
from dplib.report.quality import Score, over_repeats
from dplib.report.results import Arms, ExperimentResult

_MOST_DRAWN, _COLUMNS = 6, 3


class Pair(NamedTuple):
    """Two arms that differ in their bounds alone."""

    bounded: ExperimentResult
    vanilla: ExperimentResult

    @property
    def privacy(self) -> str:
        """The noise of both arms, never without its epsilon."""
        mechanism = self.bounded.run["mechanism"]
        noise = f"noise {mechanism['noise_multiplier']:.2g}, " if mechanism else ""
        return noise + describe_privacy(self.bounded)

    def change(self, key: str) -> Score | None:
        """A metric in percent of vanilla's, less 100, repeat by repeat. One pair has no spread."""
        changes = self._changes(key)
        return over_repeats([{"value": each, "low": None, "high": None} for each in changes])

    def is_clear(self, key: str) -> bool:
        """Whether a change with a spread passes a paired t-test at 5%."""
        from scipy.stats import ttest_1samp

        return bool(ttest_1samp(self._changes(key), 0).pvalue < 0.05)

    def _changes(self, key: str) -> list[float | None]:
        repeats = (arm.scores.get("repeats", [arm.metrics]) for arm in self)
        return [
            100 * (own[key] / other[key] - 1) if own.get(key) and other.get(key) else None
            for own, other in zip(*repeats, strict=False)
        ]

    def ratio(self, key: str) -> float | None:
        """A figure of the gradients over vanilla's."""
        own, other = (arm.gradients.get(key) for arm in self)
        return own / other if own is not None and other else None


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
        for arm, form, colour in (
            (pair.vanilla, "vanilla", ORANGE),
            (pair.bounded, "bounded", BLUE),
        ):
            for part, dashes in (("conditioning", "-"), ("other", ":")):
                tail = arm.tails.get(part, {"norm": [], "share": []})
                panel.plot(
                    tail["norm"], tail["share"], dashes, color=colour, label=f"{form}, {part}"
                )
        panel.set_title(f"{shortened(pair.bounded.name)}\n{pair.privacy}", fontsize=8, color=GREY)
        log_axes(panel, "xy")
    for panel in panels[len(firsts) :]:
        panel.remove()
    figure.supxlabel("a unit's gradient norm, before clipping", fontsize=9)
    figure.supylabel("share of gradients above", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
