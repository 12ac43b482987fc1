"""A study's groups: arm by arm, what they lost to clipping and to noise, and what remedies gave."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from dplib.report.blocks import (
    Block,
    Cell,
    Heading,
    Note,
    Plot,
    Table,
    Text,
    estimate_cell,
    sentences,
)
from dplib.report.plotting import GREY
from dplib.report.results import Arms, Result
from dplib.report.scores import (
    TAIL,
    Place,
    Score,
    group_score,
    groups_in,
    is_clear,
    minus,
    over_repeats,
    places_of,
    worst_score,
)
from dplib.report.sections.groups import HARDEST, dots_by_group, metric_by_group, name_cell
from dplib.report.studies import Study, grouped, label_of, nearest
from dplib.results.evaluation import CLASS, Estimate, Fairness
from dplib.results.metrics import Metric

Losses = dict[Place, Score | None]


class Breakdown(NamedTuple):
    """A plain arm, one that only clips, and the private arms that add noise to that."""

    plain: Result
    clipped: Result
    private: Arms

    def losses(self) -> dict[str, Losses]:
        """What each group lost at each step, by the step's label."""
        steps = {"to clipping": (self.plain, self.clipped)}
        for arm in self.private:
            label = f"to noise in {arm.name}" if len(self.private) > 1 else "to noise"
            steps[label] = (self.clipped, arm)
        return {label: _losses(*pair) for label, pair in steps.items()}


class Remedy(NamedTuple):
    """A private arm beside the one that it changes, which has a row too and no `base`."""

    arm: Result
    base: Result | None
    label: str
    worst: Score | None
    worst_gain: Score | None
    place: Place | None  # the plain arm's worst group
    extra_gap: Score | None
    gap_closed: Score | None


def breakdowns(arms: Arms) -> list[Breakdown]:
    """Each private arm without a remedy, under the two arms without noise that are nearest it."""
    arms = [arm for arm in arms if arm.fairness]
    plain, clipped = _plain(arms), [arm for arm in arms if arm.only_clips]
    found: dict[tuple[str, str], Breakdown] = {}
    for arm in _bases(arms):
        if (first := nearest(arm, plain)) and (second := nearest(arm, clipped)):
            breakdown = found.setdefault((first.name, second.name), Breakdown(first, second, []))
            breakdown.private.append(arm)
    return [*found.values()]


def remedies(arms: Arms) -> list[Remedy]:
    """Each base, followed by the arms that add a remedy to it at the same privacy."""
    arms, rows = [arm for arm in arms if arm.fairness], []
    bases, common = _bases(arms), _common_remedies(arms)

    def base_of(arm: Result) -> str | None:
        alike = [each for each in bases if each.settings["privacy"] == arm.settings["privacy"]]
        return base.name if (base := nearest(arm, alike)) else None

    by_base = grouped([arm for arm in arms if arm.is_private and _remedies(arm) - common], base_of)
    for base in (each for each in bases if each.name in by_base):
        plain, sign = nearest(base, _plain(arms)), base.group_metric.sign
        place = _plain_worst(plain, base) if plain and CLASS in base.fairness[0].groupings else None
        worst, gap = worst_score(base), _gap(base, place)
        plain_gap = _gap(plain, place) if plain else None
        rows.append(Remedy(base, None, "none", worst, None, place, minus(gap, plain_gap), None))
        for arm in by_base[base.name]:
            label = label_of(arm, sorted(key for key, _ in _remedies(arm) - common))
            own_worst, own_gap = worst_score(arm), _gap(arm, place)
            gaps = minus(own_gap, plain_gap), minus(gap, own_gap)
            gain = minus(own_worst, worst, sign)
            rows.append(Remedy(arm, base, label, own_worst, gain, place, *gaps))
    return rows


def tail_losses(arms: Arms) -> list[tuple[Result, Result, list[Score | None]]]:
    """An arm, its plain twin, and what it lost: in the tail, in the rest, and between them."""
    arms, rows = [arm for arm in arms if arm.fairness and arm.fairness[0].long_tail], []
    for arm in arms:
        if not arm.is_plain and (plain := nearest(arm, _plain(arms))):
            lost = [minus(_tail(plain, part), _tail(arm, part)) for part in TAIL]
            rows.append((arm, plain, [*lost, minus(lost[0], lost[1])]))
    return rows


def _losses(before: Result, after: Result) -> Losses:
    sign = before.group_metric.sign
    return {
        place: minus(group_score(before, place), group_score(after, place), sign)
        for place in places_of([before])
    }


def _plain(arms: Arms) -> Arms:
    return [arm for arm in arms if arm.is_plain]


def _remedies(arm: Result) -> set[tuple[str, object]]:
    found = {key: arm.settings.get(key) for key in ("augmentation", "training.freeze")}
    if arm.settings["training.clipping"] == "automatic":
        found["training.clipping"] = "automatic"
    return {(key, value) for key, value in found.items() if value}


def _common_remedies(arms: Arms) -> set[tuple[str, object]]:
    """Those that every private arm has, and that are therefore part of the recipe."""
    each = [_remedies(arm) for arm in arms if arm.is_private]
    return set.intersection(*each) if each else set()


def _bases(arms: Arms) -> Arms:
    common = _common_remedies(arms)
    return [arm for arm in arms if arm.is_private and _remedies(arm) == common]


def _plain_worst(plain: Result, base: Result) -> Place | None:
    """The private arm breaks ties, since easy data leaves every group at 100% without privacy."""
    ranks = {
        place: (own.value, other.value)
        for place, too_small in places_of([plain]).items()
        if not too_small
        if (own := group_score(plain, place)) and (other := group_score(base, place))
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def _gap(arm: Result, place: Place | None) -> Score | None:
    return over_repeats([_gap_in(repeat, place) for repeat in arm.fairness]) if place else None


def _gap_in(repeat: Fairness, place: Place) -> Estimate:
    """The overall figure less the group's, with the group's interval, which is much the wider."""
    classes = [each for each in repeat.groupings[CLASS].groups if each.figures]
    total = sum(each.records * (each.figures[repeat.metric].value or 0) for each in classes)
    overall = total / sum(each.records for each in classes)
    own = groups_in(repeat)[place].figures[repeat.metric]
    value, low, high = (None if x is None else overall - x for x in (own.value, own.high, own.low))
    return Estimate(value=value, low=low, high=high)


def _tail(arm: Result, part: str) -> Score | None:
    return over_repeats([each.long_tail[part].figures.get(each.metric) for each in arm.fairness])


def study_groups_section(study: Study) -> Iterator[Block]:
    """Whichever of these comparisons the arms allow."""
    if not (arms := study.with_groups):
        return
    metric = arms[0].group_metric
    if len(arms) > 1 and not study.is_large:
        places = places_of(arms)
        series = {arm.name: {place: group_score(arm, place) for place in places} for arm in arms}
        yield Heading("Groups, arm by arm", 4)
        yield Plot(
            partial(metric_by_group, arms, series),
            "Each group in each arm",
            "Bars are spreads; a group does worse in one arm than in another only where they do "
            "not overlap.",
        )
        rows = [
            [name_cell(place, small), *(estimate_cell(s[place], metric) for s in series.values())]
            for place, small in places.items()
        ]
        yield Table(["Group", *series], rows)
    for breakdown in breakdowns(arms):
        yield from _breakdown(breakdown, metric, "dataset" in study.differing)
    yield from _remedy_table(remedies(arms), metric)
    yield from _long_tail(arms, metric)


def _breakdown(found: Breakdown, metric: Metric, name_the_data: bool) -> Iterator[Block]:
    plain, losses = found.plain, found.losses()
    label = f"rise of the {plain.axis_label(metric)}"
    label = f"{metric.noun} lost, in points" if metric.is_share else label

    def draw() -> Figure:
        figure = dots_by_group([plain], losses, worst_is_low=False)
        [panel] = figure.axes
        panel.axvline(0, color=GREY, linewidth=0.8)
        panel.set_xlabel(label)
        if metric.is_share:
            panel.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}"))
        return figure

    yield Heading("Lost to clipping and to noise" + f", on {plain.dataset}" * name_the_data, 4)
    caption = "The further right, the more a group lost; a bar that reaches zero is no clear loss."
    yield Plot(draw, "What each group lost to clipping and to noise", caption)
    rows = [
        [name_cell(place, too_small), estimate_cell(group_score(plain, place), metric)]
        + [_change(lost[place], metric, "lost", "gained", too_small) for lost in losses.values()]
        for place, too_small in places_of([plain]).items()
    ]
    yield Table(["Group", "Without privacy", *(f"Lost {step}" for step in losses)], rows)
    yield Text(
        f"Figures are the {label}: to clipping, from {plain.name} to {found.clipped.name}, which "
        "clips and adds no noise; to noise, from there to "
        f"{' or '.join(arm.name for arm in found.private)}.",
        "reading",
    )


def _remedy_table(remedies: list[Remedy], metric: Metric) -> Iterator[Block]:
    if not remedies:
        return
    places, rows = dict.fromkeys(str(each.place) for each in remedies if each.place), []
    for each in remedies:
        label, style = (each.label, None) if each.base else ("no remedy", "model")
        row = [Cell(each.arm.name, [label], style=style), estimate_cell(each.worst, metric)]
        row.append(_change(each.worst_gain, metric, "better", "worse"))
        if places:
            row.append(_change(each.extra_gap, metric, "wider", "narrower"))
            row.append(_change(each.gap_closed, metric, "better", "worse"))
        rows.append(row)
    yield Heading("Remedies", 4)
    gaps = ["Extra gap", "Gap closed"] if places else []
    yield Table(["Experiment", "Worst group", "Gain", *gaps], rows)
    reading = sentences(
        f"Each remedy is set against the shaded arm above it{', in points' * metric.is_share}.",
        places
        and f"The gap is overall {metric.noun} less that of the group that does worst without "
        f"privacy ({'; '.join(places)}), and the extra gap is how much wider it is than without "
        "privacy. A gap also closes when the others get worse, so read it beside the gain.",
    )
    yield Text(reading, "reading")


def _long_tail(arms: Arms, metric: Metric) -> Iterator[Block]:
    rows = [
        [
            Cell(arm.name, [f"against {plain.name}"]),
            *(_change(lost, metric, "lost", "gained") for lost in (tail, rest)),
            _change(more, metric, "tail lost more", "rest lost more"),
        ]
        for arm, plain, (tail, rest, more) in tail_losses(arms)
    ]
    if rows:
        yield Heading("The long tail", 4)
        yield Table(
            ["Experiment", "Lost in the hardest tenth", "Lost in the rest", "Difference"], rows
        )
        yield Text(f"Points of {metric.noun}. {HARDEST}", "reading")


def _change(
    change: Score | None, metric: Metric, above: str, below: str, too_small: bool = False
) -> Cell:
    """A difference over its spread, and over the word for its sign if that is clear."""
    if change is None:
        return Cell("n/a" if too_small else "")
    if not any(change):
        return Cell("0", ["no change"])
    value, low, high = map(metric.format_change, change)
    verdict = Note("not clear")
    if is_clear(change, metric):
        verdict = Note(above if change.low > 0 else below, "clear")
    return Cell(value, [f"{low} to {high}", None if too_small else verdict])
