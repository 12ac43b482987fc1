"""A metric against the radius of each attack."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dplib.report.attacks import ATTACKS, NORMS, radius_unit
from dplib.report.plotting import GREY, LOOKS, legend_above, new_panels, with_bars
from dplib.report.quality import over_repeats
from dplib.report.results import ExperimentResult


def attack_figure(result: ExperimentResult) -> Figure:
    """The first training, with a panel for each norm."""
    first = result.robustness[0]
    norms = [*dict.fromkeys(curve["norm"] for curve in first["curves"])]
    figure, panels = new_panels(1, len(norms), height=2.8, share_x=False)
    for curve in first["curves"]:
        panel, attack = panels[norms.index(curve["norm"])], curve["attack"]
        found = {0.0: first["clean"]} | {point["radius"]: point for point in curve["points"]}
        if scores := {at: score for at in found if (score := over_repeats([found[at]]))}:
            look = LOOKS[[*ATTACKS].index(attack)] | {"linestyle": "-" if attack == "pgd" else ":"}
            panel.errorbar([*scores], *with_bars([*scores.values()]), label=ATTACKS[attack], **look)
    for panel, norm in zip(panels, norms, strict=True):
        if (clean := first["clean"]["value"]) is not None:
            ends = [0, panel.dataLim.x1]
            panel.errorbar(ends, [clean] * 2, fmt="--", color=GREY, linewidth=1, label="Clean")
        panel.set_xlabel(f"{NORMS[norm]} radius, in {radius_unit(result)}")
        if first["metric"] == "accuracy":
            panel.set(ylabel="accuracy", ylim=(-0.02, 1.02))
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            panel.set_ylabel(f"forecast RMSE in {result.scores['unit']}")
    legend_above(figure, panels)
    return figure
