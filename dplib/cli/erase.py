"""The command that removes units from a workspace."""

import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Annotated

import typer

from dplib.cli.ledger import Dataset, Yes
from dplib.errors import InputError


def erase(
    dataset: Dataset,
    unit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID",
            help="The unit's id; repeat it for several. `-` reads ids from standard input. "
            "Without it, the units that were erased before are removed from newer files.",
        ),
    ] = None,
    only: Annotated[
        bool, typer.Option("--only", help="Leave alone data sets with a budget of their own.")
    ] = False,
    outside: Annotated[
        bool, typer.Option("--outside", help="Also rewrite its files outside the workspace.")
    ] = False,
    waive: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Erase nothing, and stop applying the list for this earlier `unit`.",
        ),
    ] = None,
    yes: Yes = False,
) -> None:
    """Remove a unit from the workspace, and from later exports. Spend nothing."""
    from dplib.erasure import messages
    from dplib.erasure.request import Erasure, without_runs
    from dplib.params.loading import load_params
    from dplib.workspace.erasures import waive_column

    params = load_params()
    if waive is not None:
        if unit:
            raise InputError("give either --waive or --unit")
        waive_column(params, dataset, waive)
        print(
            f"dplib no longer leaves out of {dataset} the units that were erased by their ids in "
            f"{waive!r}. Keep them out of each export, or erase them by their present ids."
        )
        return
    ids = [id for given in unit or () for id in (_read_ids() if given == "-" else [given])]
    with without_runs():
        erasure = Erasure(params, dataset, [*dict.fromkeys(ids)], only, outside)
        _print(messages.intentions(erasure))
        if not yes:
            _print(messages.unreached_files(erasure))
            if not (sys.stdin.isatty() and typer.confirm("This cannot be undone. Go on?")):
                raise InputError("nothing was changed; to go on, add --yes")
        guarantees = [*messages.guarantees(erasure)]  # while the ingested data shows its account
        erasure.carry_out()
    stuck = sum(bool(change.obstacle) for change in erasure.changes)
    _print(["", "Done in part." if stuck else "Done.", *messages.unreached_files(erasure)])
    _print([*messages.remains(erasure), *guarantees])
    if stuck:
        raise InputError(f"the unit may still be in {stuck} of the data's files, named above")


def _read_ids() -> list[str]:
    """From a prompt or a pipe, which keeps them out of the shell's history."""
    if sys.stdin.isatty():
        return [typer.prompt("The unit's id", hide_input=True)]
    if not (ids := [line.strip("\ufeff\r\n") for line in sys.stdin if line.strip()]):
        raise InputError("standard input has no id; give one on each line")
    return ids


def _print(lines: Iterable[str]) -> None:
    """Wrapped for a terminal, and left whole for a log."""
    width = min(shutil.get_terminal_size().columns, 100)
    for line in lines:
        if sys.stdout.isatty():
            indent = "    " * line.startswith(" ")
            line = textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False)
        print(line, flush=True)
