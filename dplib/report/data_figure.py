"""What each rule of ingest did to a data set, beside how much was read."""

from textwrap import fill

from matplotlib import rc_context

from dplib.data.quality import DESCRIPTIONS
from dplib.report.plotting import GREY, ORANGE, STYLE, data_uri, new_panels
from dplib.report.results import DatasetResult

LABELS = {"units": "Units", "rows": "Rows after cleaning", "missing": "Missing after cleaning"}
LABELS |= DESCRIPTIONS
_SIZES = ("units", "rows", "readings", "records")


def draw_quality(dataset: DatasetResult) -> str | None:
    """The counts above zero, unless no rule did anything."""
    sizes = [key for key in _SIZES if dataset.quality.get(key)]
    rules = [key for key, count in dataset.quality.items() if count]
    if not (rules := [key for key in rules if key not in (*_SIZES, "files")]):
        return None
    keys = sizes + rules
    with rc_context(STYLE):
        figure, [panel] = new_panels(1, 1, height=0.6 + 0.33 * len(keys))
        counts = [dataset.quality[key] for key in keys]
        colours = [GREY] * len(sizes) + [ORANGE] * len(rules)
        bars = panel.barh(range(len(keys)), counts, height=0.6, color=colours)
        panel.bar_label(bars, [f"{count:,}" for count in counts], padding=3)
        panel.set_yticks(
            range(len(keys)), [fill(LABELS.get(key, key).replace("`", ""), 42) for key in keys]
        )
        panel.set(xscale="log", xlim=(0.5, 4 * max(counts) ** 1.1), ylim=(len(keys) - 0.5, -0.5))
        panel.set(xlabel="count, on a log scale", ylabel="size, or rule")
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.locator_params(axis="x", numticks=5)
        panel.minorticks_off()
        return data_uri(figure)
