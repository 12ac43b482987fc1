"""A study as lines along one setting: one line for each way in which its arms still differ."""

from collections.abc import Callable
from typing import NamedTuple

from dplib.report.blocks import Plot
from dplib.report.descriptions import noise_over_clip_norm
from dplib.report.differences import differing, grouped, label_of
from dplib.report.results import Arms, Result

_MOST_LINES = 14  # as many as there are looks


class Axis(NamedTuple):
    """A quantity to plot against, and the settings that move it."""

    label: str
    keys: tuple[str, ...]
    value: Callable[[Result], float | None]

    def varies(self, arms: Arms) -> bool:
        """Whether its own settings give it two values. Clipping alone is not a level of noise."""
        levels = [arm for arm in arms if self.value(arm) or self is not NOISE]
        return self.keys[0] in differing(levels) and len({*map(self.value, levels)}) > 1


class Sweep(NamedTuple):
    """Lines of arms under their labels, and the settings that were changed along with the axis."""

    lines: list[tuple[str, Arms]]
    tuned: list[str]

    @property
    def arms(self) -> Arms:
        return [arm for _, arms in self.lines for arm in arms]


class SweepPlot(NamedTuple):
    """A plot of a sweep. `is_one_line` says that its arms are steps of one line, and no rivals."""

    name: str
    sweep: Sweep
    plot: Plot
    is_one_line: bool = False


def noise_std(arm: Result) -> float | None:
    """sigma_n, the noise on the averaged gradient: of a central training at one threshold."""
    if arm.run.federated or not arm.run.clip_norm:
        return None
    if arm.only_clips:
        return 0.0
    total = noise_over_clip_norm(arm.run) * arm.run.clip_norm
    return float(f"{total / arm.run.expected_batch_size:.3g}")  # or equal levels would differ


def setting_axis(label: str, *keys: str) -> Axis:
    """An axis along the first of these settings, which the others move with."""
    return Axis(label, keys, lambda arm: arm.settings.get(keys[0]))


NOISE = Axis("noise on the mean gradient, sigma_n", ("privacy",), noise_std)
FEATURE = setting_axis("norm of the weakest feature", "feature_norm", "data.norms")


def sweep(arms: Arms, *axes: Axis) -> Sweep | None:
    """The arms along these axes, if each of them varies and some line has two arms."""
    arms = [arm for arm in arms if all(axis.value(arm) is not None for axis in axes)]
    if not all(axis.varies(arms) for axis in axes):
        return None
    along = [key for axis in axes for key in axis.keys]
    rest = [key for key in differing(arms) if key not in along]
    # A number that only ever changes along with the axis was tuned for it, and makes no new line.
    choices = [key for key in rest if not _is_number(arms, key)]
    apart: list[str] = []
    for key in [*choices, *(key for key in rest if key not in choices)]:
        known = apart if key in choices else along + apart
        if len(_by(arms, [*known, key])) > len(_by(arms, known)):
            apart.append(key)
    lines = _by(arms, apart)
    if not len(lines) < len(arms) or len(lines) > _MOST_LINES:
        return None
    tuned = [key for key in rest if any(key in differing(line) for line in lines)]
    ordered = (sorted(line, key=lambda arm: axes[0].value(arm) or 0) for line in lines)
    return Sweep([(label_of(line[0], apart), line) for line in ordered], tuned)


def _is_number(arms: Arms, key: str) -> bool:
    return all(type(arm.settings.get(key)) in (int, float) for arm in arms)


def _by(arms: Arms, keys: list[str]) -> list[Arms]:
    return [*grouped(arms, lambda arm: tuple(map(arm.settings.get, keys))).values()]
