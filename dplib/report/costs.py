"""What each group lost to clipping and to noise, and what a remedy gave back."""

from typing import NamedTuple

from dplib.report.differences import grouped, label_of, nearest
from dplib.report.groups import TAIL, Place, group_score, groups_in, places_of, worst_score
from dplib.report.results import Arms, Result
from dplib.report.scores import Score, minus, over_repeats
from dplib.results.evaluation import CLASS, Estimate, Fairness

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
