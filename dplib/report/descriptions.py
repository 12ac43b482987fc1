"""A training and a budget in a line each, said one way in the terminal and in the report."""

import math
from collections.abc import Mapping

from dplib.params.training import Training
from dplib.privacy.accounting import strength
from dplib.report.results import report_of
from dplib.results.run import BudgetSummary, RunFacts, SearchFacts

RULE_NAMES = {
    "fixed": "Fixed",
    "dp_lac": "DP-LAC",
    "dp_clac": "DP-CLAC",
    "quantile": "Quantile",
    "dynamic": "Dynamic",
    "automatic": "Automatic",
}


def count(how_many: int, noun: str) -> str:
    """A count with its noun."""
    return f"{how_many} {noun}{'' if how_many == 1 else 's'}"


def describe_epsilon(epsilon: float) -> str:
    """An epsilon, marked where it is weak or means nothing."""
    return f"epsilon {epsilon:g}" + (f" ({strength(epsilon)})" if epsilon > 10 else "")


def best_guess(epsilon: float, delta: float) -> float:
    """How often, in percent and rounded up, anyone can tell from even odds if a unit was there."""
    odds = math.exp(min(epsilon, 100))
    return math.ceil(1000 * (odds + delta) / (odds + 1)) / 10


def meaning(epsilon: float, delta: float) -> tuple[str, str | None]:
    """How strong an epsilon is, and how well it lets an attacker guess."""
    if (guess := best_guess(epsilon, delta)) < 100:
        return strength(epsilon), f"a guess is at most {guess:g}% right"
    return strength(epsilon), "a guess may be almost sure" if epsilon <= 100 else None


def unit_of(run: RunFacts) -> str:
    """The unit that a training's statement names, or would name if it had one."""
    return "client" if run.simulated_clients else report_of(run).protected(run).unit


def who_is_protected(run: RunFacts) -> tuple[str, str | None]:
    """Who a training protects, and what a reader might wrongly assume of that."""
    if not run.mechanism:
        return "nobody", None
    caveat = "simulated ones" if run.simulated_clients else report_of(run).protected(run).caveat
    return (
        f"each {unit_of(run)}",
        "in theory only: its noise is no secret" if run.paired else caveat,
    )


def describe_training(run: RunFacts) -> str:
    """What a training cost, in one line."""
    if not (mechanism := run.mechanism) or run.epsilon is None:
        if run.clip_norm:
            return f"clipping only, at {run.clip_norm:g}: no noise and no privacy, so no release"
        return "no privacy, so no release"
    steps = count(mechanism.steps, run.terms.step)
    if histograms := run.method.histogram_steps:
        steps += f" ({histograms} for {'a histogram' if histograms == 1 else 'histograms'})"
    noise = f"{mechanism.noise_multiplier:g}"
    if last := mechanism.last_noise_multiplier:
        noise += f", falling to {last:.3g},"
    threshold = f"threshold rule {RULE_NAMES[run.clipping_rule]}"
    if run.clipping_rule == "fixed" and mechanism.clip_norm:
        threshold = f"threshold fixed at {mechanism.clip_norm:g}"
    if run.search:
        threshold += f", after a search of {len(run.search.candidates)} trials"
    return (
        f"{describe_epsilon(run.epsilon)}, delta {run.delta:g}, from noise multiplier "
        f"{noise} over {steps}, {threshold}"
    ) + ("; its noise is paired, and no secret, so no release" if run.paired else "")


def describe_candidate(settings: Mapping[str, float | str]) -> str:
    """A candidate of a search, like `training.learning_rate 0.01`."""
    return " and ".join(
        f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in settings.items()
    )


def describe_rates(search: SearchFacts) -> str | None:
    """How a trial's learning rate differs from the final run's, if it does."""
    if search.trial_rate_factor == 1:
        return None
    return (
        "A listed learning rate is that of the final run. SGD needs a lower rate under more "
        f"noise, so the trials take {search.trial_rate_factor:.2g} times it."
    )


def noise_over_clip_norm(run: RunFacts) -> float:
    """The deviation of the noise in a private training's first step, in clip norms."""
    assert run.mechanism
    return run.mechanism.noise_multiplier * report_of(run).protected(run).sensitivity


def describe_optimizer(training: Training) -> str:
    """An optimiser with its learning rate, like `AdamBC at 0.01`."""
    name, *suffixes = training.optimizer.split("_")
    name = name.upper() if name == "sgd" else name.capitalize()
    return f"{name}{''.join(suffixes).upper()} at {training.learning_rate:g}"


def describe_budget(summary: BudgetSummary) -> str:
    """Where an account of the ledger stands, in one line."""
    spent, budget, left = summary.spent, summary.budget, summary.left
    runs = count(spent.runs, "private run")
    if spent.non_private_runs:
        runs += f", beside {spent.non_private_runs} without privacy"
    if spent.per_record_runs:
        runs += f" ({describe_per_record(spent.per_record_runs)})"
    if budget is None or left is None:
        return f"none, since the data is declared public; {runs}"
    said = f"epsilon {spent.epsilon:g} of {budget.epsilon:g}"
    if set(summary.rules) == {"adding"}:
        said += f" and delta {spent.delta:g} of {budget.delta:g} spent in {runs}"
    else:
        said += f" spent at delta {budget.delta:g}, in {runs}"
    if summary.converted:
        said += f"; since it was converted, the guarantee's delta is {2 * budget.delta:g}"
    if left.runs is not None:
        said += f"; {describe_room(left.runs)}"
    if held_out := summary.held_out:
        checks = count(len(summary.checks), "check")
        said += f". The held-out units have paid epsilon {held_out.epsilon:g}, with {checks}"
    declared = summary.declared
    if not declared or declared.epsilon > budget.epsilon or declared.delta > budget.delta:
        said += ". params.yaml asks for more, which counts only after `dplib raise-budget`"
    return said


def describe_room(runs: int) -> str:
    """How many more runs a budget admits."""
    return f"{f'{runs:,}' if runs else 'no'} more like this {'fits' if runs == 1 else 'fit'}"


def describe_per_record(runs: int) -> str:
    """What it means that some runs protected less than a whole unit."""
    return (
        f"{count(runs, 'run')} protected only single records or other parts of a unit, and cost a "
        "unit with several of those far more than is counted"
    )
