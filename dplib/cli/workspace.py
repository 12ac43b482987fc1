"""Commands that make a workspace, look into it, and say what its next run would do."""

import shlex
import shutil
import sys
import textwrap
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from dplib.cli.output import AsJson, show
from dplib.errors import InputError
from dplib.workloads.common.applying import parse_covariates, parse_keys

_STATES = {
    "new": "would be trained",
    "unfinished": "would continue a training that is paid for",
    "shared": "would get the model of an experiment above",
    "trained": "is trained already",
    "refused": "would be refused",
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    recipe: Annotated[
        str | None, typer.Option(help="Public data and its settings, like london or e2e.")
    ] = None,
    data_from: Annotated[
        Path | None, typer.Option(help="Take the recipe's files from here, and download nothing.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own file, folder or glob, to copy in.")
    ] = None,
    unit: Annotated[
        str | None, typer.Option(help="With --data: the column of who is protected, or none.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="With --data: the column to predict.")] = None,
    target: Annotated[str | None, typer.Option(help="With --data: the text to write.")] = None,
    workload: Annotated[
        str | None, typer.Option(help="With --data: what to train, like regression.")
    ] = None,
    covariates: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="With --data: a public file of weather or holidays."),
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="With --data: any key of a data set."),
    ] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="With --data: its labels, ranges and size are public.")
    ] = False,
) -> None:
    """Lay out a workspace: on your own file, on simulated samples, or on a recipe's public data."""
    from dplib.workspace.layout import create_workspace

    flags = {"unit": unit, "label": label, "target": target, "workload": workload}
    given = parse_keys(keys) | {k: v for k, v in flags.items() if v}
    if files := parse_covariates(covariates):
        named = given.get("covariates") or []
        blocks = [{"path": each} if isinstance(each, str) else each for each in files]
        given["covariates"] = [*(named if isinstance(named, list) else [named]), *blocks]
    own = None
    if data is not None:
        from dplib.workspace.proposal import add_own_data

        ask = _ask if sys.stdin.isatty() and sys.stdout.isatty() else None
        own = partial(add_own_data, path=data, given=given, ask=ask, confirmed=confirm)
    elif given or confirm:
        raise InputError("those options describe your own file; name it with --data FILE")
    for note in create_workspace(folder, recipe, data_from, own):
        print(note)
    print(f"The workspace is ready. Next: cd {shlex.quote(str(folder))} && dvc repro")


def _ask(question: str, choices: list[str]) -> str:
    """Ask at the terminal. There is no default, so that nobody agrees by pressing Enter."""
    numbered = {str(number): choice for number, choice in enumerate(choices, 1)}
    print(question, *(f"  {number}: {choice}" for number, choice in numbered.items()), sep="\n")
    answers = {choice: choice for choice in choices} | numbered
    while (answer := typer.prompt("Your choice").strip()) not in answers:
        print(f"Type a number from 1 to {len(choices)}.")
    return answers[answer]


def inspect(
    dataset: Annotated[str, typer.Argument(help="A data set's name in params.yaml.")],
    path: Annotated[
        str | None, typer.Option(help="Read this file, folder or glob in place of its own.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read a data set as the pipeline would, and print its size."""
    from dplib.data.erased import leaving_out
    from dplib.data.kinds import reader_of
    from dplib.params.loading import load_params
    from dplib.workspace.erasures import erased_units

    settings = (params := load_params()).dataset(dataset)
    with leaving_out(erased_units(params, dataset)):
        show(reader_of(settings).inspect(settings, path), as_json)


def upgrade(
    force: Annotated[
        bool, typer.Option("--force", help="Set aside the files that you have edited, and go on.")
    ] = False,
    ledger_lost: Annotated[
        bool, typer.Option("--ledger-lost", help="Go on without the ledger that paid its models.")
    ] = False,
) -> None:
    """Migrate this workspace from an earlier dplib. Nothing is trained or charged."""
    from dplib import upgrade as migration

    print(*migration.upgrade(force, ledger_lost), sep="\n")


def plan(
    as_json: AsJson = False,
    years: Annotated[
        float,
        typer.Option(min=0.01, max=100, help="Find the epsilon for a budget to last so long."),
    ] = 5,
) -> None:
    """Show what the next run would train, whom it protects, and what it costs. Spend nothing."""
    from dplib.stages.preview import open_stored, preview

    with open_stored() as stored:
        previews, unread = preview(stored, timedelta(days=365.25 * years)), [*stored.unreadable()]
        for each in () if as_json else previews:
            each.measure_time()
    if as_json:
        experiments = {each.training.name: each.figures() for each in previews}
        show({"experiments": experiments, "unread_datasets": unread}, as_json)
        return
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    for each in previews:
        print(f"{each.training.name}, on {each.training.experiment.dataset}, {_STATES[each.state]}")
        for label, text in each.lines():
            first = f"  {label:<10}"
            print(textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * 12))
        print()
    states: list[str] = [each.state for each in previews]
    counts = ", ".join(f"{states.count(state)} {state}" for state in _STATES if state in states)
    print(f"Experiments: {counts or 'none'}. Nothing was trained or charged.")


def retrain(
    experiment: Annotated[str, typer.Argument(help="An experiment's name in params.yaml.")],
) -> None:
    """Make a training due, so that the next `dvc repro` pays for a new model."""
    from dplib.params.fields import suggest
    from dplib.stages.preview import open_stored, preview
    from dplib.workspace.stamp import read_stamp

    with open_stored() as stored:
        if experiment not in (names := [*stored.params.experiments]):
            raise InputError(f"there is no experiment {experiment!r}; {suggest(experiment, names)}")
        found = preview(stored)[names.index(experiment)]
        if found.models:
            replaced = {*stored.retrain.get(experiment, ()), *found.models}
            stored.retrain[experiment] = sorted(replaced)
            found = preview(stored)[names.index(experiment)]
        if found.refusal:
            raise InputError(f"{experiment} cannot be trained again: {found.refusal}")
        read_stamp().model_copy(update={"retrain": stored.retrain}).write()
    cost = found.describe_cost()
    print(f"A training of {experiment} is due. The next `dvc repro` will be charged {cost}.")
