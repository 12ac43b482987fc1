"""The top of the report: a line for each experiment with all that decides whether to ship it,
and what is wrong with any of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from markupsafe import Markup

from dplib.report.blocks import (
    Block,
    Box,
    Bullets,
    Cell,
    Heading,
    Note,
    Table,
    Text,
    Tone,
    link,
    sentences,
    titled,
    with_code,
)
from dplib.report.descriptions import count, meaning, who_is_protected
from dplib.report.findings import LEFT_BEHIND, Finding, by_kind
from dplib.report.results import Arms, DatasetResult, Result, Service
from dplib.report.scores import (
    attacked_score,
    clean_score,
    describe_small,
    format_deviation,
    ranking_score,
    score_of,
    standing,
    worst_name,
    worst_score,
)
from dplib.report.sections.service import service_link
from dplib.report.studies import describe_privacy, twin_of

Findings = Mapping[str, list[Finding]]  # by experiment

_HEADINGS = {
    "protected": "Who is protected",
    "epsilon": "Epsilon",
    "quality": "Quality",
    "baseline": "Best simple baseline",
    "twin": "Without privacy",
    "group": "Worst group",
    "attack": "Under attack",
    "gates": "Gates",
    "budget": "Budget left",
}
_STANDINGS = {"better": "model wins", "no clear gap": "no clear gap", "worse": "model loses"}
_STANDINGS |= {"far short": "no real win", "ranks better": "model ranks better"}
_MOST_GATED, _MOST_CASES = 3, 4  # that are listed before the rest are counted
_NOT_FOR_RELEASE = (
    "This page holds exact figures of the data, which no epsilon covers. Only the folders under "
    "`release/` may be shared."
)
_READING = Markup(
    "Lower epsilon is more private. The guess is whether someone was in the training data, by an "
    "attacker who starts from even odds and knows everyone else's data. {} One figure beats "
    'another only if their <a href="#spreads">spreads</a> do not overlap; forecasts are compared '
    "window by window, which leaves a far narrower spread than the one shown. Under attack, a "
    "sample of the inputs is changed a little so as to mislead. The budget is in epsilon, for all "
    "runs on the same people."
)
_SPREADS = (
    "Under a figure is its 95% interval, from resampling the held-out data, which leaves out how "
    "one training differs from the next. A repeated training has its mean instead, with one "
    "standard deviation between its repeats on either side, which leaves out the chance in who was "
    "held out. The spread of a difference is the sum of its two sides'. {} A ratio below 1 beats "
    "the baseline. Under attack means under PGD in l-infinity, at the radius in the experiment's "
    "section."
)


def overview_section(
    experiments: Arms,
    datasets: Mapping[str, DatasetResult],
    findings: Findings,
    failed: Mapping[str, str],
    other_releases: Sequence[str],
    services: Mapping[str, Service],
) -> Iterator[Block]:
    """The first screen. `failed` says why each of its experiments has no results."""
    yield Heading("What privacy cost", 1)
    yield Text(titled("Not for release.", with_code(_NOT_FOR_RELEASE)), "notice")
    if gated := [each for each in experiments if each.gates.failed]:
        said = [link(each.name) + f": {'; '.join(each.gates.failed)}." for each in gated]
        if more := len(said[_MOST_GATED:]):
            said[_MOST_GATED:] = [Markup(f'The <a href="#findings">findings</a> have {more} more.')]
        yield Text(titled("Gates failed.", Markup(" ").join(said)), "notice")

    rows = [_unfinished(name, why, services.get(name)) for name, why in failed.items()]
    for result in experiments:
        own, twin = findings[result.name], twin_of(result, experiments)
        cells = zip(_HEADINGS, _line(result, twin, datasets.get(result.dataset), own), strict=True)
        name = _name(result, own, services.get(result.name))
        rows.append([name, *(replace(cell, style=key) for key, cell in cells)])
    headings = [Cell(heading, style=key) for key, heading in _HEADINGS.items()]
    yield Table(["Experiment", *headings], rows, "overview")

    if experiments:
        yield Text(_READING.format(_directions(experiments, 1)), "reading")
    elif not failed:
        yield Text("There is no experiment yet.")
    if other_releases:
        folders = ", ".join(f"`{folder}`" for folder in other_releases)
        others = with_code(f"This page does not describe the models in {folders}.")
        yield Text(titled("Earlier releases.", others), "reading")


def findings_section(experiments: Arms, findings: Findings) -> Iterator[Block]:
    """Each kind of finding, with the experiments that have it."""
    yield Heading("Findings", 2, "findings")
    for kind, found in (kinds := by_kind(findings)).items():
        cases = [
            Markup(", ").join(map(link, names)) + with_code(f": {evidence}.")
            for evidence, names in found.items()
        ]
        shown = _MOST_CASES - (len(cases) > _MOST_CASES)  # so that "1 more" never takes its place
        blocks: list[Block] = [Text(titled(f"{kind.title}.", with_code(kind.remedy)))]
        blocks.append(Bullets(cases[:shown]))
        if rest := cases[shown:]:
            blocks.append(Box([Bullets(rest)], f"{len(rest)} more"))
        yield Box(blocks, style="notice finding")
    if not kinds:
        yield Text(
            "None. The checks were of the gates, epsilon and delta, clipping, noise, the "
            "baselines, the groups and the membership attack."
        )
    yield Text(titled("Spreads.", _SPREADS.format(_directions(experiments))), "reading", "spreads")


def _directions(experiments: Arms, columns: int | None = None) -> str:
    """Which way each of the workloads' first `columns` main metrics is better."""
    metrics = [metric for each in experiments for metric in each.report.METRICS.main[:columns]]
    said = []
    for word, sign in (("Higher", 1), ("Lower", -1)):
        if nouns := dict.fromkeys(metric.noun for metric in metrics if metric.sign == sign):
            said.append(f"{word} is better for {', '.join(nouns)}.")
    return " ".join(said)


def _unfinished(name: str, why: str, service: Service | None) -> list[Cell]:
    if not service:
        return [Cell(name, [Note("no results", "warning")], style="unfinished"), Cell(why, span=9)]
    notes = [Note(service_link(service), "passed"), Note("no new results", "warning")]
    stays = sentences(f"{service.describe()}.", service.describe_latest())
    said = Markup("{}<br>{}").format(titled(f"release/{name} stays in service:", stays), why)
    return [Cell(name, notes, style="unfinished"), Cell(said, span=9)]


def _name(result: Result, findings: list[Finding], service: Service | None) -> Cell:
    state = Note("never released", "absent")
    if result.statement:
        state = Note("released", "passed")
    elif result.is_private and not result.run.paired:
        state = Note("withheld", "warning")
    found = Markup('<a class="warning" href="#findings">{}</a>')
    serves = service and service.version.id != result.run.id and service_link(service)
    notes: list[Note | str | None] = [state, Note(serves, "passed") if serves else None]
    notes += [found.format(count(len(findings), "finding")) if findings else None]
    return Cell(link(result.name), notes)


def _line(
    result: Result, twin: Result | None, dataset: DatasetResult | None, findings: list[Finding]
) -> list[Cell]:
    who, caveat = who_is_protected(result.run)
    return [
        Cell(who, [caveat]),
        _epsilon(result),
        _quality(result),
        _baseline(result),
        _twin(result, twin),
        _worst_group(result, any(each.kind == LEFT_BEHIND for each in findings)),
        _attack(result),
        _gates(result),
        _budget(dataset),
    ]


def _absent(why: str) -> Cell:
    return Cell(why, tone="absent")


def _epsilon(result: Result) -> Cell:
    if result.epsilon is None or result.run.delta is None:
        return Cell(describe_privacy(result))
    worth, guess = meaning(result.epsilon, result.run.delta)
    tone: Tone = "warning" if result.epsilon > 10 else "clear"
    return Cell(f"{result.epsilon:g}", [Note(worth, tone), guess])


def _quality(result: Result) -> Cell:
    metric = result.report.METRICS.headline
    if (score := score_of(result, metric)) is None:
        return Cell("n/a", [Note("it diverged", "warning")])
    spread = format_deviation(result, metric) or metric.format_interval(score.low, score.high)
    return Cell(metric.format(score.value), [result.axis_label(metric), spread])


def _baseline(result: Result) -> Cell:
    if (best := result.report.best_baseline(result)) is None:
        return _absent("none")
    tone: Tone = "passed" if best.standing in ("better", "ranks better") else "warning"
    return Cell(best.value, [Note(_STANDINGS[best.standing], tone), best.name.lower()])


def _twin(result: Result, twin: Result | None) -> Cell:
    """What privacy cost. A twin that diverged says nothing of that."""
    metrics = result.report.METRICS
    if (
        twin
        and (ranked := score_of(twin, metrics.ranking))
        and (shown := score_of(twin, metrics.headline))
    ):
        found = _STANDINGS[standing(metrics.ranking, ranking_score(result), ranked)]
        return Cell(metrics.headline.format(shown.value), [Note(found, "clear"), twin.name])
    if result.is_private and (other := result.report.best_yardstick(result)):
        return Cell(other.value, [Note(_STANDINGS[other.standing], "clear"), other.name.lower()])
    return _absent("no twin" if result.is_private else "n/a")


def _worst_group(result: Result, left_behind: bool) -> Cell:
    if not result.fairness:
        return _absent("no groups")
    if (worst := worst_score(result)) is None:
        return Cell("n/a", [Note("all too small", "warning")])
    metric, name = result.group_metric, worst_name(result)
    if metric != result.report.METRICS.headline:
        name += f"; {result.axis_label(metric)}"
    verdict = Note("left behind", "warning") if left_behind else None
    return Cell(metric.format(worst.value), [verdict, name, describe_small(result)])


def _attack(result: Result) -> Cell:
    attacked, clean = attacked_score(result), clean_score(result)
    if attacked is None or clean is None:
        return _absent("not attacked")
    metric = result.attack_metric
    name = None if metric == result.report.METRICS.headline else metric.noun
    return Cell(metric.format(attacked.value), [name, f"from {metric.format(clean.value)}"])


def _gates(result: Result) -> Cell:
    required, failed = result.gates.required, result.gates.failed
    if failed:
        return Cell("failed", [f"{len(failed)} of {len(required)}"], "warning")
    return Cell("passed", [", ".join(required)], "passed") if required else _absent("none set")


def _budget(dataset: DatasetResult | None) -> Cell:
    if dataset is None:
        return _absent("unknown")
    left, budget = dataset.budget.left, dataset.budget.budget
    if not (left and budget):
        return Cell("no limit", [f"{dataset.name} is public"], "absent")
    whole = f"of {budget.epsilon:g}, on {dataset.name}"
    if left.runs is None:
        return Cell(f"{left.epsilon:g}", [whole])
    # They are counted at the cost of the data set's last run, which may be another row's.
    spent = f"like the last; {dataset.budget.spent.epsilon:.3g} spent {whole}"
    return (
        Cell(count(left.runs, "run"), [spent]) if left.runs else Cell("no run", [spent], "warning")
    )
