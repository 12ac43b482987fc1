"""Commands that compute a guarantee, or check one."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, get_args

import typer

from dplib.cli.output import AsJson, show
from dplib.errors import InputError

SampleRate = Annotated[float, typer.Option(help="The chance that a unit is in a step.")]
Steps = Annotated[int, typer.Option(help="The number of noised steps.")]
Delta = Annotated[float, typer.Option(help="Well below 1 / population.")]


def epsilon(
    sample_rate: SampleRate,
    steps: Steps,
    delta: Delta,
    noise_multiplier: Annotated[
        float | None, typer.Option(help="The noise, over the clip norm.")
    ] = None,
    epsilon: Annotated[float | None, typer.Option(help="Find the noise for this epsilon.")] = None,
    blocks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            help="Blocks clipped apart on one batch; the noise is then over one block's clip norm.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compute the epsilon of a training, or the noise that an epsilon needs."""
    from dplib.privacy.accounting import GaussianSteps, account, calibrate, strength

    # K blocks of one batch are one mechanism, which a unit moves sqrt(K) times as far as one block.
    root = math.sqrt(blocks or 1)
    if epsilon is not None and noise_multiplier is None:
        effective = calibrate(epsilon, delta, sample_rate, steps)
        noise_multiplier = effective * root
    elif epsilon is None and noise_multiplier is not None:
        effective = noise_multiplier / root
    else:
        raise InputError("give either --noise-multiplier or --epsilon, and not both")
    spent, accountant = account([GaussianSteps(sample_rate, effective, steps)], delta)
    figures = {"epsilon": spent, "delta": delta, "noise_multiplier": noise_multiplier}
    if blocks:
        figures |= {"blocks": blocks, "effective_noise_multiplier": effective}
    show(figures | {"accountant": accountant, "protection": strength(spent)}, as_json)


def verify(release: Annotated[Path, typer.Argument(help="A release's folder.")]) -> None:
    """Check a release's hashes, and recompute its epsilon."""
    from dplib.release import folder
    from dplib.report.descriptions import describe_epsilon

    statement, recomputed = folder.verify(release)
    claim = f"{describe_epsilon(statement.epsilon)} at delta {statement.delta:g}"
    print(f"{release} is as its statement says: {claim}, for one {statement.unit!r}.")
    print(f"The hashes match, and epsilon recomputes to {recomputed:g}.")
    if statement.delta * (statement.population or 1) >= 1:
        print("Delta is too large for this population: it would allow a unit to leak.")
    if statement.has_unconfirmed_settings:
        print(
            "Warning: it holds settings that were read from the data without noise, and that "
            "nobody has confirmed as public. Do not share it; its model card names them."
        )
    if others := folder.mlflow_files(release):
        print(
            f"The statement does not cover MLflow's files: {', '.join(others)}. dplib reads none "
            "of them, and MLflow runs the code that they name."
        )
    print("A statement is not signed, so this says nothing of who made it, or of what they ran.")


def audit(
    epsilon: Annotated[float, typer.Option(help="The claim to test.")] = 4.0,
    delta: Delta = 1e-5,
    canaries: Annotated[int, typer.Option(min=20, max=1_000_000)] = 10_000,
    sample_rate: SampleRate = 1.0,
    steps: Steps = 1,
    clipping: Annotated[
        str | None, typer.Option(help="flat, per_matrix or automatic; by default, each.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test the private step empirically: train on canaries, and try to find them."""
    from dplib.evaluation import audit
    from dplib.params.fields import parse, suggest
    from dplib.params.training import Privacy
    from dplib.privacy.clipping import Style

    privacy = parse(Privacy, {"epsilon": epsilon, "delta": delta}, source="audit")
    styles = [style for style in get_args(Style) if clipping in (None, style)]
    if not styles:
        raise InputError(
            f"--clipping is {clipping!r}; {suggest(str(clipping), [*get_args(Style)])}"
        )
    audits = [audit.audit(privacy, canaries, style, sample_rate, steps) for style in styles]
    if as_json:
        show({"audits": [asdict(each) for each in audits]}, as_json)
    for each in () if as_json else audits:
        gaussian = "" if each.gaussian_dp_bound is None else f", f-DP {each.gaussian_dp_bound:.2f}"
        print(
            f"{each.clipping}: {each.verdict}. Claimed epsilon {each.claimed_epsilon:g}; empirical "
            f"lower bound {each.lower_bound:.2f} ((epsilon, delta) test "
            f"{each.approximate_dp_bound:.2f}{gaussian}), from {each.correct} of {each.guesses} "
            "guesses"
        )
    if any(each.verdict == "violated" for each in audits):
        raise InputError("the audit refutes the claim; repeat it, and report it if that recurs")
