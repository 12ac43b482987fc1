"""A privacy statement in plain words, and the model card that is made from it."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dplib.privacy.accounting import group_guarantee, strength
from dplib.privacy.statement import (
    SCHEMA,
    SCORES,
    TRIALS,
    Choice,
    Gaussian,
    Laplace,
    Statement,
    is_for_schema,
)
from dplib.report.descriptions import (
    best_guess,
    count,
    describe_candidate,
    describe_epsilon,
    describe_per_record,
)
from dplib.results.metrics import format_number
from dplib.results.run import FEDERATED_TERMS, Terms

_SHARED_STEP = (
    "They were summed and noised inside the same accounted {step}s. The noise stated above is the "
    "effective one of both sums together; each sum had more."
)
_RULES = {
    "fixed": "The threshold then stayed as it was.",
    "automatic": "The threshold never moved. Under automatic clipping short {gradient}s are "
    "lengthened towards it, as long ones are shortened.",
    "dp_lac": "By the rule DP-LAC, the threshold followed the model's loss on public records. "
    "That reads only noised weights and public data, so it cost no privacy.",
    "dp_clac": "By the rule DP-CLAC, the threshold followed the {unit}s' own losses, each "
    f"bounded. {_SHARED_STEP}",
    "quantile": "By the quantile rule, the threshold followed counts of the {unit}s that were not "
    f"clipped. {_SHARED_STEP}",
    "dynamic": "By the dynamic rule, the threshold fell on a schedule that was set beforehand.",
}


def explain(statement: Statement, quote: Callable[[str], str] = repr) -> dict[str, list[str]]:
    """The statement as paragraphs under headings. `quote` sets off the user's name for the unit."""
    return {
        "Who is protected": _who(statement, quote),
        "Against what": _against(statement),
        "What ran": _what_ran(statement),
        "What had been spent before": _before(statement),
        "What is not covered": [*statement.not_covered],
    }


def _who(statement: Statement, quote: Callable[[str], str]) -> list[str]:
    if clients := statement.federation and statement.federation.simulated_clients:
        who = [
            "The unit is one simulated client, with all its records. Public records were dealt out "
            f"among {clients:,} made-up clients, so this shows the method and protects no real one."
        ]
    elif statement.span_hours:
        who = [
            f"The unit is any {statement.unit} of a single series: the readings of any "
            f"{statement.span_hours} consecutive hours, in every channel, may be replaced by any "
            "others, or left out.",
            "That hides what happened within such a span. It does not hide whoever the series "
            "describes, nor habits that recur on many days.",
        ]
    elif windows := statement.windows_per_reading:
        epsilon, delta = group_guarantee(statement.epsilon, statement.delta, 2 * windows)
        reading = "there is no meaningful guarantee"
        if epsilon <= 100 and delta < 1:
            reading = f"the bound is only {describe_epsilon(epsilon)} at delta {delta:g}"
        who = [
            "The unit is one window of a single series. It is not a reading, and not whoever the "
            "series describes.",
            f"One reading of the resampled series lies in {count(windows, 'window')}. Changing it "
            f"removes those and adds as many, so for a reading {reading}.",
        ]
    elif statement.unit == "record":
        who = ["The unit is one record. Someone with several records is protected less."]
    else:
        who = [f"The unit is one {quote(statement.unit)}, with all the records that belong to it."]
        if statement.federation:
            who.append("Each unit is one client of the federated training.")
    if statement.public_data:
        who.append("The data was declared public, so no budget limited the runs on it.")
    return who


def _against(statement: Statement) -> list[str]:
    epsilon, delta = statement.epsilon, statement.delta
    claim = f"This release has epsilon {epsilon:g} at delta {delta:g}"
    if epsilon > 100:
        return [f"{claim}: {strength(epsilon)}. Treat it as you would the data."]
    guess = best_guess(epsilon, delta)
    how_well = f"at most {guess:g}% of the time" if guess < 100 else "almost surely, at worst"
    change, known = "Adding or removing one unit", "everyone else's data"
    secret = "whether a given unit was in the training data"
    if statement.span_hours:
        change, known = "Replacing one span's readings", "the rest of the series"
        secret = "which of two versions of a span was trained on"
    paragraphs = [
        f"{claim}, which is {strength(epsilon)} protection. {change} makes any "
        f"outcome at most {format_number(math.exp(epsilon))} times as likely, plus a chance of "
        f"{delta:g}.",
        f"So someone who holds the release and {known}, and starts from even odds, "
        f"guesses {secret} {how_well}.",
    ]
    if statement.population and delta * statement.population >= 1:
        paragraphs.append("Delta is too large for this population: it would allow a unit to leak.")
    return paragraphs


def _what_ran(statement: Statement) -> list[str]:
    entries = [each for each in statement.mechanisms if not is_for_schema(each)]
    gaussians = [each for each in entries if isinstance(each, Gaussian)]
    steps = [each for each in gaussians if not each.statistic]
    paragraphs = [_training(statement, steps)] if steps else []
    if statement.histogram_steps or statement.threshold_rule != "fixed":
        paragraphs.append(_threshold(statement))
    if statistics := [each for each in gaussians if each.statistic not in (None, TRIALS, SCORES)]:
        paragraphs.append(_statistics(statistics))
    if statement.search:
        paragraphs.append(_search(statement.search))
    if statement.federation:
        paragraphs.append(
            "The clients and the server ran on one machine. The server is trusted: it adds the "
            "noise, so the guarantee is against those who see its results, and not against it."
        )
    paragraphs += [
        "The published metrics were clipped for each held-out unit, and given discrete Laplace "
        f"noise. They account for {each.epsilon:g} of the epsilon."
        for each in entries
        if isinstance(each, Laplace)
    ]
    if earlier := statement.ancestors:
        costs = "; ".join(f"{each.epsilon:g} at {each.delta:g}" for each in statement.links())
        paragraphs.append(
            f"The weights had been through {count(len(earlier), 'earlier training')}. Epsilon and "
            f"delta are the sums over all of them, with this one last: {costs}."
        )
    return [*_settings(statement), *paragraphs, _accounting(statement)]


def _settings(statement: Statement) -> list[str]:
    """Where the release's description of its data came from."""
    paid = (each.statistic or "" for each in statement.mechanisms if is_for_schema(each))
    paragraphs = []
    if found := ", ".join(dict.fromkeys(name.removeprefix(SCHEMA) for name in paid)):
        paragraphs.append(
            f"Before training, noised votes of the units found the data's {found}. They are in the "
            "epsilon."
        )
    if statement.declared:
        paragraphs.append(
            "The data's holder declared these settings to be public, so the epsilon does not cover "
            f"them: {', '.join(statement.declared)}."
        )
    return paragraphs


def _training(statement: Statement, entries: Sequence[Gaussian]) -> str:
    """All the entries in one paragraph: they are stages, which differ only in their noise."""
    first, terms = entries[0], _terms(statement)
    steps = count(sum(each.steps for each in entries), terms.step)
    what = "whole update, after its local training," if statement.federation else "gradient"
    clip_norm: float | str | None = first.clip_norm
    if statement.search and statement.threshold_rule in ("fixed", "automatic"):
        clip_norm = statement.search.chosen.get("training.clip_norm", clip_norm)
    bound = f"norm {clip_norm:g}" if clip_norm else f"that {terms.step}'s threshold"
    scale = 2 if statement.span_hours else 1
    noise = f"{scale * first.noise_multiplier:g} times that to the sum"
    if len(entries) > 1:
        noise += (
            f" at first, falling to {scale * entries[-1].noise_multiplier:g} times in "
            f"{len(entries)} stages that are all accounted"
        )
    taken = f"every {terms.unit} with probability {first.sample_rate:.4g}"
    if statement.span_hours:
        taken = "windows so far apart that a span meets at most one"
        noise += ". A span can move the sum by two clip norms, so the multiplier is half of this"
    return (
        f"Training took {steps}. Each took {taken}, "
        f"clipped each one's {what} to {bound}, and added Gaussian noise "
        f"of {noise}. The noise came from a secret cryptographic stream, in floating point."
    )


def _statistics(entries: Sequence[Gaussian]) -> str:
    listed = "; ".join(f"{each.statistic} ({each.noise_multiplier:g})" for each in entries)
    return (
        f"Beside its steps, the model took {count(len(entries), 'noised sum')} over all the units, "
        "each unit's part clipped to norm 1. They are in the epsilon. With the deviation of their "
        f"Gaussian noise, they are: {listed}."
    )


def _search(choice: Choice) -> str:
    return (
        f"A search chose {describe_candidate(choice.chosen)} among {len(choice.trials)} "
        "candidates. Each had a trial with more noise than the final run, and was scored by a "
        "noised sum over the held-out units. The trials and their scores are in the epsilon, "
        "which holds for the held-out units too."
    )


def _threshold(statement: Statement) -> str:
    terms, rule = _terms(statement), statement.threshold_rule
    moved = _RULES[rule].format(**terms._asdict())
    if not (histograms := statement.histogram_steps):
        return moved
    # DP-CLAC always asks for the loss, and for the threshold too unless it was given one.
    asked = ["the starting threshold", "the starting loss"]
    asked = asked[-histograms:] if rule == "dp_clac" else asked[:1]
    which = f"{terms.step} was" if histograms == 1 else f"{histograms} {terms.step}s were"
    return (
        f"The first {which} different: in place of {'an' if statement.federation else 'a'} "
        f"{terms.gradient}, each {terms.unit} gave one vote to a noised histogram, to find "
        f"{' and '.join(asked)}. That is among the accounted {terms.step}s. {moved}"
    )


def _accounting(statement: Statement) -> str:
    methods = {"prv": "the PRV accountant", "rdp": "Renyi DP", "gaussian": "the Gaussian's curve"}
    return (
        f"Epsilon is an upper bound from {methods.get(statement.accountant, 'an accountant')}. "
        "Whoever ran the training saw the data, and is trusted to have run what is stated."
    )


def _before(statement: Statement) -> list[str]:
    if (spent := statement.spent_before) is None:
        return ["No ledger kept count. Ask the model's maker what else was made from this data."]
    earlier = "The ledger lists no earlier private run on this data set."
    if spent.runs:
        earlier = (
            f"This data set had been charged {describe_epsilon(spent.epsilon)} and delta "
            f"{spent.delta:g}, by {count(spent.runs, 'earlier run')}. "
            "That is not in this epsilon, and other runs on the same people may exist."
        )
    if spent.per_record_runs:
        earlier += f" But {describe_per_record(spent.per_record_runs)}."
    if not spent.non_private_runs:
        return [earlier]
    without = count(spent.non_private_runs, "run")
    return [
        earlier,
        f"{without} without privacy came before. Choices made from such runs are not covered.",
    ]


def _terms(statement: Statement) -> Terms:
    return FEDERATED_TERMS if statement.federation else Terms()


PREDICT = "dplib predict FOLDER FILE -o OUT.csv"
ON_FRAME = 'dplib.load("FOLDER").predict(frame)    # the same for a polars or pandas frame'
_VERIFY = "dplib verify FOLDER    # checks each hash, and recomputes epsilon"


class Usage(NamedTuple):
    """What a workload says of its release. The defaults suit a model that `dplib.fit` trained."""

    lines: Sequence[str] = ('model, statement = dplib.load("FOLDER", model)    # in Python',)
    measured: str = "Held-out units"  # what any published metrics are of
    pretrained: str | None = None  # the model that it was tuned from
    blend: tuple[str, float] | None = None  # the model that it is averaged with, and its weight
    quality: Callable[[Statement], Sequence[str]] | None = None  # what its metrics come to


def model_card(statement: Statement, usage: Usage) -> str:
    """The card, as Markdown."""
    blocks = ["# A model trained under differential privacy", claim_line(statement)]
    if pretrained := usage.pretrained:
        blocks.append(f"It was tuned from {_code(pretrained)}, whose licence still applies.")
    if blend := usage.blend:
        blocks.append(
            f"Its forecasts are averaged with those of {_code(blend[0])}, at a weight of "
            f"{blend[1]:g}. That model is not in this folder, and has a licence of its own. "
            "config.json has its hash. Forecasts need it, and the extra `dplib-pipeline[forecast]`."
        )
    for heading, paragraphs in explain(statement, _code).items():
        blocks += [f"## {heading}", "\n".join(f"- {paragraph}" for paragraph in paragraphs)]
    if statement.metrics or usage.quality:
        blocks.append("## Quality")
    if usage.quality:
        blocks.append("\n".join(f"- {paragraph}" for paragraph in usage.quality(statement)))
    if statement.metrics:
        rows = [
            f"| {name} | {format_number(mean.value)} | {format_number(mean.margin)} "
            f"| {mean.cap:g} |"
            for name, mean in statement.metrics.items()
        ]
        blocks += [
            f"{usage.measured}: the mean of each unit's figure, cut off at the cap, with noise. "
            "The noise is within about the margin 19 times in 20.",
            "\n".join(["| Metric | Value | Margin | Cap |", "|---|---|---|---|", *rows]),
        ]
    blocks += [
        "## Check it, and use it",
        "\n".join(f"    {line}".rstrip() for line in (_VERIFY, *usage.lines)),
    ]
    return "\n\n".join(blocks) + "\n"


def claim_line(statement: Statement) -> str:
    """The card's first sentence. `verify` looks for it, so it is part of the release format."""
    guarantee = f"epsilon {statement.epsilon:g} and delta {statement.delta:g}"
    if statement.span_hours:
        return f"Its guarantee is {guarantee}, for replacing the readings of any {statement.unit}."
    return f"Its guarantee is {guarantee}, for one {_code(statement.unit)}."


def _code(text: str) -> str:
    """A code span on one line, so that a column's name stays text and never becomes markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
