"""Privacy in plain words, said one way in the terminal, on the model card and in the report."""

import math
from collections.abc import Callable
from typing import Any

from dplib.privacy.accounting import group_guarantee, strength
from dplib.privacy.statement import Gaussian, Statement
from dplib.report.results import ExperimentResult

TEXT_METRICS = {"nll": "NLL", "bleu": "BLEU", "rouge_l": "ROUGE-L"}
_OPTIMIZERS = {
    "sgd": "SGD",
    "adam": "Adam",
    "adam_bc": "AdamBC",
    "muon": "Muon",
    "muon_bc": "MuonBC",
}


def describe_epsilon(epsilon: float) -> str:
    """An epsilon, marked where it is weak or means nothing."""
    return f"epsilon {epsilon:g}" + (f" ({strength(epsilon)})" if epsilon > 10 else "")


def describe_training(run: dict[str, Any]) -> str:
    """What a training cost, in one line."""
    if not (mechanism := run["mechanism"]):
        return "no privacy, so no release"
    return (
        f"{describe_epsilon(run['epsilon'])}, delta {run['delta']:g}, from noise multiplier "
        f"{mechanism['noise_multiplier']:g} over {mechanism['steps']} steps"
    )


def describe_optimizer(training: dict[str, Any]) -> str:
    """An optimiser with its learning rate."""
    return f"{_OPTIMIZERS[training['optimizer']]} at {training['learning_rate']:g}"


def describe_quality(result: ExperimentResult) -> str:
    """How well a model does, in one line."""
    metrics = result.metrics
    if result.family == "generation":
        return ", ".join(
            f"{label} {number(metrics[key])} (untuned {number(metrics[f'untuned_{key}'])})"
            for key, label in TEXT_METRICS.items()
        )
    return (
        f"{result.scores['horizon']} forecast RMSE {number(metrics['rmse'])} "
        f"{result.scores['unit']}: {number(metrics['rmse_vs_seasonal_naive'])} of seasonal naive, "
        f"{number(metrics['rmse_vs_mean_profile'])} of the mean profile"
    )


def describe_budget(summary: dict[str, Any]) -> str:
    """Where an account of the ledger stands, in one line."""
    spent, budget, left = summary["spent"], summary["budget"], summary["left"]
    runs = count(spent["runs"], "private run")
    if spent["non_private_runs"]:
        runs += f", beside {spent['non_private_runs']} without privacy"
    if spent["per_record_runs"]:
        runs += f" ({_per_record(spent['per_record_runs'])})"
    if budget is None:
        return f"none, since the data is declared public; {runs}"
    if budget["renyi_order"]:
        return (
            f"epsilon {spent['epsilon']:g} of {budget['epsilon']:g} spent at delta "
            f"{budget['delta']:g}, by a Renyi filter of order {budget['renyi_order']:g}, in {runs}"
        )
    return (
        f"epsilon {spent['epsilon']:g} of {budget['epsilon']:g} and delta {spent['delta']:g} of "
        f"{budget['delta']:g} spent in {runs}; epsilon {left['epsilon']:g} and delta "
        f"{left['delta']:g} are left"
    )


def explain(statement: Statement, quote: Callable[[str], str] = repr) -> dict[str, list[str]]:
    """The statement as paragraphs under headings. `quote` sets off the user's name for the unit."""
    return {
        "Who is protected": _who(statement, quote),
        "Against what": _against(statement),
        "What ran": [*map(_mechanism, statement.mechanisms), _accounting(statement)],
        "What had been spent before": _before(statement),
        "What is not covered": [*statement.not_covered],
    }


def number(value: float | None) -> str:
    """A figure to three significant digits, keeping the zeros that line a column up."""
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


def count(how_many: int, noun: str) -> str:
    """A count with its noun."""
    return f"{how_many} {noun}{'' if how_many == 1 else 's'}"


def _who(statement: Statement, quote: Callable[[str], str]) -> list[str]:
    if windows := statement.windows_per_reading:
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
    if statement.public_data:
        who.append("The data was declared public, so no budget limited the runs on it.")
    return who


def _against(statement: Statement) -> list[str]:
    epsilon, delta = statement.epsilon, statement.delta
    claim = f"This release has epsilon {epsilon:g} at delta {delta:g}"
    if epsilon > 100:
        return [f"{claim}: {strength(epsilon)}. Treat it as you would the data."]
    best_guess = math.ceil(1000 * (math.exp(epsilon) + delta) / (math.exp(epsilon) + 1)) / 10
    how_well = (
        f"at most {best_guess:g}% of the time" if best_guess < 100 else "almost surely, at worst"
    )
    paragraphs = [
        f"{claim}, which is {strength(epsilon)} protection. Adding or removing one unit makes any "
        f"outcome at most {number(math.exp(epsilon))} times as likely, plus a chance of {delta:g}.",
        "So someone who holds the release and everyone else's data, and starts from even odds, "
        f"guesses whether a given unit was in the training data {how_well}.",
    ]
    if statement.population and delta * statement.population >= 1:
        paragraphs.append("Delta is too large for this population: it would allow a unit to leak.")
    return paragraphs


def _mechanism(mechanism: Any) -> str:
    if isinstance(mechanism, Gaussian):
        return (
            f"Training took {count(mechanism.steps, 'step')}. Each took every unit with "
            f"probability {mechanism.sample_rate:.4g}, clipped each one's gradient to norm "
            f"{mechanism.clip_norm:g}, and added Gaussian noise of {mechanism.noise_multiplier:g} "
            "times that to the sum. The noise came from a secret cryptographic stream, in "
            "floating point."
        )
    return (
        "The published metrics were clipped for each held-out unit, and given discrete Laplace "
        f"noise. They account for {mechanism.epsilon:g} of the epsilon."
    )


def _accounting(statement: Statement) -> str:
    methods = {"prv": "the PRV accountant", "rdp": "Renyi DP", "gaussian": "the Gaussian's curve"}
    return (
        f"Epsilon is an upper bound from {methods.get(statement.accountant, 'an accountant')}. "
        "Whoever ran the training saw the data, and is trusted to have run what is stated."
    )


def _per_record(runs: int) -> str:
    return (
        f"{count(runs, 'run')} protected single records only, and cost a unit with several "
        "records far more than is counted"
    )


def _before(statement: Statement) -> list[str]:
    if (spent := statement.spent_before) is None:
        return ["No ledger kept count. Ask the model's maker what else was made from this data."]
    earlier = "The ledger lists no earlier private run on this data set."
    if spent.runs:
        earlier = (
            f"This data set had been charged {describe_epsilon(spent.epsilon)} and delta "
            f"{spent.delta:g}, by {count(spent.runs, 'earlier run')}. That is not in this epsilon."
        )
    if spent.per_record_runs:
        earlier += f" But {_per_record(spent.per_record_runs)}."
    if not spent.non_private_runs:
        return [earlier]
    without = count(spent.non_private_runs, "run")
    return [
        earlier,
        f"{without} without privacy came before. Choices made from such runs are not covered.",
    ]
