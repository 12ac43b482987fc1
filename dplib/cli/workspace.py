"""Commands that make a workspace, or look into one."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from dplib.cli.output import AsJson, show


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    recipe: Annotated[
        str | None, typer.Option(help="Public data and its settings, like london or e2e.")
    ] = None,
    data_from: Annotated[
        Path | None, typer.Option(help="Take the recipe's files from here, and download nothing.")
    ] = None,
) -> None:
    """Lay out a workspace, on simulated samples or on a recipe's public data."""
    from dplib.workspace.layout import create_workspace

    for note in create_workspace(folder, recipe, data_from):
        print(note)
    print(f"The workspace is ready. Next: cd {shlex.quote(str(folder))} && dvc repro")


def inspect(
    dataset: Annotated[str, typer.Argument(help="A data set's name in params.yaml.")],
    path: Annotated[
        str | None, typer.Option(help="Read this file, folder or glob in place of its own.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read a data set as the pipeline would, and print its size."""
    from dplib.data.kinds import reader_of
    from dplib.params.loading import load_params

    settings = load_params().dataset(dataset)
    show(reader_of(settings).inspect(settings, path), as_json)


def budget(as_json: AsJson = False) -> None:
    """Show what was spent on each data set, and what is left."""
    from dplib.params.loading import load_params
    from dplib.report.words import describe_budget, describe_epsilon
    from dplib.workspace.accounts import account_of, budget_summary, open_ledger

    params, ledger = load_params(), open_ledger()
    summaries = {name: budget_summary(ledger, account_of(params, name)) for name in params.datasets}
    if as_json:
        show({"ledger": str(ledger.path), "datasets": summaries}, as_json)
        return
    for name, summary in summaries.items():
        print(f"{name}: {describe_budget(summary)}")
        events = []
        for each in summary["budgets"]:
            limit = each["budget"] and "epsilon {epsilon:g}, delta {delta:g}".format(
                **each["budget"]
            )
            events.append((each["declared"], f"budget set to {limit or 'none: public data'}"))
        for each in summary["charges"]:
            cost = "not covered"
            if each["epsilon"] is not None:
                cost = f"{describe_epsilon(each['epsilon'])}, delta {each['delta']:g}"
            state = "" if each["finished"] else ", unfinished"
            events.append((each["created"], f"{each['experiment']}: {each['kind']}, {cost}{state}"))
        for when, what in sorted(events, key=lambda event: event[0]):
            print(f"  {when}  {what}")
    print(f"Ledger: {ledger.path}")
