"""A study's arms side by side: how their settings differ, and whether any of them wins."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.report.descriptions import RULE_NAMES, describe_optimizer, unit_of
from dplib.report.results import Arms, Result
from dplib.report.scores import Score, beats, ranking_score
from dplib.report.workload import WorkloadReport
from dplib.results.evaluation import Estimate
from dplib.results.metrics import Metric, format_number

Key = TypeVar("Key", bound=Hashable)

_NOT_OF_THE_MODEL = {"dataset", "extends", "study", "repeats", "runtime", "evaluation"}
_NOT_OF_THE_MODEL |= {"release", "require", "predict"}


def flat_settings(dataset: BaseDataset, experiment: Experiment) -> dict[str, Any]:
    """All that shapes a model, defaults included, by dotted key; a data set's are under `data.`."""
    own = experiment.model_dump(mode="json", exclude=_NOT_OF_THE_MODEL)
    data = dataset.model_dump(mode="json", exclude={"extends", "budget", "paid_schema"})
    # One setting, so that arms with and without noise differ in one thing.
    privacy = (str(own.pop("privacy")), own["training"].pop("keep_clipping"))
    settings = {"privacy": privacy} | dict(_flat(own, "")) | dict(_flat(data, "data."))
    return settings | {"feature_norm": min(getattr(dataset, "feature_norms", {}).values() or [0])}


def differing(arms: Arms) -> list[str]:
    """The keys in which some of the arms differ."""
    keys = dict.fromkeys(key for arm in arms for key in arm.settings)
    return [key for key in keys if len({arm.settings.get(key) for arm in arms}) > 1]


def nearest(arm: Result, candidates: Arms) -> Result | None:
    """Of the candidates on the arm's data set, the first that differs from it least."""
    on_its_data = (other for other in candidates if other.dataset == arm.dataset)
    return min(on_its_data, key=lambda other: len(differing([arm, other])), default=None)


def twin_of(result: Result, experiments: Arms) -> Result | None:
    """The same model on the same data without privacy: if possible plain, and with its clients."""
    twins = (
        other
        for other in experiments
        if result.is_private and not other.is_private
        if (other.dataset, other.run.config) == (result.dataset, result.run.config)
    )

    def distance(twin: Result) -> tuple[bool, bool, int]:
        other_clients = twin.run.federated != result.run.federated
        return twin.only_clips, other_clients, len(differing([result, twin]))

    return min(twins, key=distance, default=None)


def label_of(arm: Result, keys: Iterable[str]) -> str:
    """The arm's values of these keys, in words."""
    return ", ".join(_worded(arm, key) for key in keys)


def grouped(arms: Arms, key: Callable[[Result], Key]) -> dict[Key, Arms]:
    """The arms that have each value of `key`, in their order."""
    groups: dict[Key, Arms] = {}
    for arm in arms:
        groups.setdefault(key(arm), []).append(arm)
    return groups


def nominal_epsilon(arm: Result) -> float:
    """A training's epsilon to two digits, since calibration lands just short of what was asked."""
    return float(f"{arm.run.epsilon:.2g}")


def describe_privacy(arm: Result) -> str:
    """Which of the three kinds of arm it is, in a word or two."""
    if arm.is_private:
        return f"epsilon {nominal_epsilon(arm):g}"
    return "no privacy" if arm.is_plain else "clipping only"


def name_with_privacy(arm: Result) -> str:
    """Its name, and which kind of arm it is unless the name says so."""
    kind = describe_privacy(arm)
    return arm.name if arm.name.replace("-", " ") == kind else f"{arm.name}, {kind}"


def _worded(arm: Result, key: str) -> str:
    value = arm.settings.get(key)
    if key == "privacy":
        return describe_privacy(arm)
    if key == "pretraining":
        return "pre-trained" if value else "fresh start"
    if isinstance(value, bool) or value is None:
        value = "on" if value else "none"
    name = key.removeprefix("data.").removeprefix("training.").replace("_", " ")
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


def _flat(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Hashable]]:
    """A block is also a key of its own, since another arm may have `none` in its place."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield prefix + key, True
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, list) else value


_MOST_IN_FULL = 8  # arms; as many columns as fit a table
_MOST_OF_A_BASELINE = 2  # reference lines
_MOST_NAMED = 6  # of the arms that tie with the best


@dataclass(frozen=True)
class Study:
    """Experiments with the same kind of scores: those with one label, or else on one data set."""

    name: str | None
    arms: Arms

    @property
    def report(self) -> WorkloadReport[Any]:
        return self.arms[0].report

    @property
    def ranking(self) -> Metric:
        return self.report.METRICS.ranking

    @property
    def is_large(self) -> bool:
        """Whether it has too many arms to set their groups side by side, or for plots of each."""
        return len(self.arms) > _MOST_IN_FULL

    @property
    def minor_arms(self) -> Arms:
        """Those that get few plots of their own: twins, and in a large study all but one."""
        major = [arm for arm in self.arms if arm.is_private] or self.arms
        names = {arm.name for arm in (major[:1] if self.is_large else major)}
        return [arm for arm in self.arms if arm.name not in names]

    @cached_property
    def scores(self) -> dict[str, Score]:
        """The figure by which each arm is ranked, unless it diverged."""
        return {arm.name: score for arm in self.arms if (score := ranking_score(arm))}

    @property
    def with_groups(self) -> Arms:
        """The arms that were scored by class or group."""
        return [arm for arm in self.arms if arm.fairness]

    @cached_property
    def differing(self) -> list[str]:
        """The keys of `settings_of` whose values are not the same wherever they apply."""
        settings = [settings_of(arm) for arm in self.arms]
        return [key for key in settings[0] if len({each[key] for each in settings} - {None}) > 1]

    @property
    def shared_unit(self) -> str | None:
        """Who is protected, where a study's private arms agree on it."""
        units = {unit_of(arm.run) for arm in self.arms if arm.is_private}
        return units.pop() if len(units) == 1 else None

    def untuned(self) -> list[tuple[Result, dict[str, Estimate]]]:
        """Each distinct untuned model's figures, with the first arm that began from it."""
        found: list[tuple[Result, dict[str, Estimate]]] = []
        for arm in self.arms:
            figures = arm.scores.methods.get("untuned")
            if figures and not any(_alike(figures, other) for _, other in found):
                found.append((arm, figures))
        return found

    def baselines(self) -> dict[str, Score]:
        """Each distinct baseline by its label, which names an arm where the arms' ones differ."""
        found: dict[tuple[str, str], tuple[str, Score]] = {}
        for arm in self.arms:
            for method, score in self.report.baselines(arm).items():
                label = self.report.BASELINES[method]
                found.setdefault((label, format_number(score.value)), (arm.name, score))
        kinds = Counter(label for label, _ in found)
        return {
            f"{label}, for {name}" if kinds[label] > 1 else label: score
            for (label, _), (name, score) in found.items()
            if kinds[label] <= _MOST_OF_A_BASELINE
        }

    def lines(self) -> dict[str, Arms]:
        """The private arms as lines over epsilon, by label; none unless they fall into such."""
        private = self._private()
        if len(private) == 1 and not any(arm.only_clips for arm in self.arms):
            return {private[0].name: private}  # a point, to set against its twin
        # By rule alone if that will do, since a baseline may be tuned anew for each epsilon.
        for keys in (["rule"] if "rule" in self.differing else self.differing, self.differing):
            lines = grouped(private, partial(_label, keys))
            points = sum(len({*map(nominal_epsilon, arms)}) for arms in lines.values())
            if len(lines) < points == len(private):  # some line has two, and no two arms share one
                return {label: sorted(arms, key=nominal_epsilon) for label, arms in lines.items()}
        return {}

    def verdicts(self) -> list[str]:
        """Who wins, if anyone, among the arms that have the same data and the same epsilon."""
        data = "On {.dataset}, at" if "dataset" in self.differing else "At"
        verdicts = []
        for where, arms in grouped(
            self._private(), lambda arm: f"{data.format(arm)} epsilon {nominal_epsilon(arm):g}"
        ).items():
            contests = {where: arms}
            by_rate = grouped(arms, lambda arm: settings_of(arm)["local rate"])
            if len(by_rate) > 1 and None not in by_rate and min(map(len, by_rate.values())) > 1:
                contests = {f"{where} and {rate}": some for rate, some in by_rate.items()}
            verdicts += [
                f"{at}, {self._verdict(some)}" for at, some in contests.items() if len(some) > 1
            ]
        return verdicts

    def _verdict(self, arms: Arms) -> str:
        scores, metric = self.scores, self.ranking
        best, *rest = sorted((a.name for a in arms), key=lambda n: -metric.sign * scores[n].value)
        leader = f"{best} ({metric.format(scores[best].value)})"
        if not (tied := [name for name in rest if not beats(metric, scores[best], scores[name])]):
            once = any("repeats" not in arm.metrics for arm in arms)
            doubt = " Not every arm was repeated, so another training may differ." if once else ""
            return f"{leader} beats every other arm by more than the spread.{doubt}"
        more = f" and {len(tied) - _MOST_NAMED} more" if len(tied) > _MOST_NAMED else ""
        return (
            f"no arm wins: {leader} is within the spread of {', '.join(tied[:_MOST_NAMED])}{more}."
        )

    def _private(self) -> Arms:
        return [arm for arm in self.arms if arm.is_private and arm.name in self.scores]


def studies_of(experiments: Arms) -> list[Study]:
    """The studies that have arms to compare, in the order of params.yaml."""

    def contest(arm: Result) -> tuple[Hashable, ...]:
        task = () if arm.study else (arm.dataset, arm.report.task(arm))
        return (arm.study, type(arm.report), *task)

    found = grouped(experiments, contest).values()
    return [Study(arms[0].study, _with_one_headline(arms)) for arms in found if len(arms) > 1]


def _with_one_headline(arms: Arms) -> Arms:
    """Arms whose data call for different headlines are compared by the workload's usual one."""
    if len({arm.scores.headline for arm in arms}) == 1:
        return arms
    return [replace(arm, scores=arm.scores.model_copy(update={"headline": None})) for arm in arms]


def settings_of(arm: Result) -> dict[str, str | None]:
    """What arms are often made to differ in, in words. None where it does not apply."""
    training, federated, private = arm.run.training, arm.run.federated, arm.is_private
    start = "a histogram" if training.clip_norm == "auto" else f"{training.clip_norm:g}"
    return {
        "dataset": arm.dataset,
        "rule": RULE_NAMES[arm.run.clipping_rule] if private else None,
        "start": f"from {start}" if private else None,
        "local rate": f"local rate {federated.local_learning_rate:g}" if federated else None,
        "optimizer": describe_optimizer(training),
        "variant": arm.report.variant(arm),
    }


def _label(keys: list[str], arm: Result) -> str:
    return ", ".join(filter(None, map(settings_of(arm).get, keys))) or "With privacy"


def _alike(first: Mapping[str, Estimate], second: Mapping[str, Estimate]) -> bool:
    return all(format_number(first[key].value) == format_number(second[key].value) for key in first)
