"""A search's trials with their noised scores, and what was chosen."""

from collections.abc import Iterator

from dplib.report.blocks import Block, Cell, Heading, Note, Table, Text, sentences, with_code
from dplib.report.descriptions import count, describe_candidate, describe_rates
from dplib.report.results import Result


def search_section(result: Result) -> Iterator[Block]:
    """Nothing, unless the experiment has a `search`."""
    run = result.run
    if not (run.search and (choice := run.choice)):
        return
    yield Heading("Search")
    best = min(trial.score for trial in choice.trials)
    # The noise on a difference of two scores is this much wider than that on one.
    close = sum(trial.score - best < 2**0.5 * choice.margin for trial in choice.trials) - 1
    said = sentences(
        f"Of {len(choice.trials)} candidates, the search chose "
        f"{describe_candidate(choice.chosen)}, and the model was then trained with that.",
        run.mechanism
        and f"Each trial had a noise multiplier of {run.search.trial_noise_multiplier:g}, and the "
        f"final run {run.mechanism.noise_multiplier:g}. The epsilon covers them all.",
        describe_rates(run.search),
        close > 0
        and f"The noise on the scores could have put {count(close, 'other candidate')} first.",
        *(
            f"The best {key} is at an end of its list, so a better one may lie beyond."
            for key in ("training.learning_rate", "training.clip_norm")
            if _is_at_an_end(key, choice.chosen, run.search.candidates)
        ),
    )
    yield Text(with_code(said))
    rows: list[list[Cell | str]] = []
    for trial in choice.trials:
        is_chosen = trial.settings == choice.chosen
        first, *rest = (f"{v:g}" if isinstance(v, float) else v for v in trial.settings.values())
        name = Cell(first, [Note("chosen", "passed")], style="model") if is_chosen else Cell(first)
        notes = [Note("it diverged", "warning")] if trial.diverged else []
        rows.append([name, *rest, Cell(f"{trial.score:.4f}", notes)])
    yield Table([*choice.chosen, "Held-out loss"], rows)
    yield Text(
        sentences(
            "The loss is a mean over the held-out units, from 0 to 1, and lower is better.",
            run.mechanism
            and f"Its noise is within about {choice.margin:g}, 19 times in 20. A trial is noisier "
            "than the final run, so its loss is usually higher.",
            run.repeats > 1 and "Each repeat had a search of its own, and this is the first's.",
        ),
        "reading",
    )


def _is_at_an_end(
    key: str, chosen: dict[str, float | str], candidates: list[dict[str, float | str]]
) -> bool:
    values = sorted({float(each[key]) for each in candidates if key in each})
    return len(values) > 2 and chosen[key] in (values[0], values[-1])
