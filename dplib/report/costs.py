"""What each group lost to clipping and to noise, and what a remedy gave back."""

from typing import NamedTuple

from dplib.evaluation.bootstrap import Estimate
from dplib.evaluation.fairness import Fairness
from dplib.evaluation.groups import CLASS
from dplib.report.differences import grouped, label_of, nearest
from dplib.report.groups import (
    TAIL,
    Place,
    group_score,
    groups_in,
    metric_of,
    places_of,
    sign_of,
    worst_score,
)
from dplib.report.quality import Score, minus, over_repeats
from dplib.report.results import Arms, ExperimentResult

Losses = dict[Place, Score | None]


class Split(NamedTuple):
    """A plain arm, one that only clips, and the private arms that add noise to that."""

    plain: ExperimentResult
    clipped: ExperimentResult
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

    arm: ExperimentResult
    base: ExperimentResult | None
    label: str
    worst: Score | None
    worst_gain: Score | None
    place: Place | None  # the plain arm's worst group
    extra_gap: Score | None
    gap_closed: Score | None


def splits(arms: Arms) -> list[Split]:
    """Each private arm without a remedy, under the two arms without noise that are nearest it."""
    arms = [arm for arm in arms if arm.fairness]
    plain, clipped = _plain(arms), [arm for arm in arms if arm.only_clips]
    found: dict[tuple[str, str], Split] = {}
    for arm in _bases(arms):
        if (first := nearest(arm, plain)) and (second := nearest(arm, clipped)):
            split = found.setdefault((first.name, second.name), Split(first, second, []))
            split.private.append(arm)
    return [*found.values()]


def remedies(arms: Arms) -> list[Remedy]:
    """Each base, followed by the arms that add a remedy to it at the same privacy."""
    arms, rows = [arm for arm in arms if arm.fairness], []
    bases, common = _bases(arms), _common_remedies(arms)

    def base_of(arm: ExperimentResult) -> str | None:
        alike = [each for each in bases if each.settings["privacy"] == arm.settings["privacy"]]
        return base.name if (base := nearest(arm, alike)) else None

    by_base = grouped([arm for arm in arms if arm.is_private and _remedies(arm) - common], base_of)
    for base in (each for each in bases if each.name in by_base):
        plain, sign = nearest(base, _plain(arms)), sign_of(metric_of(base))
        place = _plain_worst(plain, base) if plain and metric_of(base) == "accuracy" else None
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


def tail_losses(arms: Arms) -> list[tuple[ExperimentResult, ExperimentResult, list[Score | None]]]:
    """An arm, its plain twin, and the accuracy lost: in the tail, in the rest, and between them."""
    arms, rows = [arm for arm in arms if arm.fairness and "long_tail" in arm.fairness[0]], []
    for arm in arms:
        if not arm.is_plain and (plain := nearest(arm, _plain(arms))):
            lost = [minus(_tail(plain, part), _tail(arm, part)) for part in TAIL]
            rows.append((arm, plain, [*lost, minus(lost[0], lost[1])]))
    return rows


def _losses(before: ExperimentResult, after: ExperimentResult) -> Losses:
    sign = sign_of(metric_of(before))
    return {
        place: minus(group_score(before, place), group_score(after, place), sign)
        for place in places_of([before])
    }


def _plain(arms: Arms) -> Arms:
    return [arm for arm in arms if arm.is_plain]


def _remedies(arm: ExperimentResult) -> set[tuple[str, object]]:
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


def _plain_worst(plain: ExperimentResult, base: ExperimentResult) -> Place | None:
    """The private arm breaks ties, since easy data leaves every group at 100% without privacy."""
    ranks = {
        place: (own.value, other.value)
        for place, too_small in places_of([plain]).items()
        if not too_small
        if (own := group_score(plain, place)) and (other := group_score(base, place))
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def _gap(arm: ExperimentResult, place: Place | None) -> Score | None:
    return over_repeats([_gap_in(repeat, place) for repeat in arm.fairness]) if place else None


def _gap_in(repeat: Fairness, place: Place) -> Estimate:
    """Overall accuracy less the group's, with the group's interval, which is much the wider."""
    classes = [each for each in repeat["groupings"][CLASS]["groups"] if each["figures"]]
    right = sum(each["records"] * (each["figures"]["accuracy"]["value"] or 0) for each in classes)
    overall = right / sum(each["records"] for each in classes)
    own = groups_in(repeat)[place]["figures"]["accuracy"]
    value, low, high = (
        None if each is None else overall - each for each in (own["value"], own["high"], own["low"])
    )
    return Estimate(value=value, low=low, high=high)


def _tail(arm: ExperimentResult, part: str) -> Score | None:
    parts = (repeat["long_tail"][part] for repeat in arm.fairness)
    return over_repeats([each["figures"].get("accuracy") for each in parts])
