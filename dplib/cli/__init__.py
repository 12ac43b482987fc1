"""The `dplib` command. Each subcommand imports what it needs, so that `--help` is quick."""

from collections.abc import Callable

import typer

from dplib.cli import erase, evaluate, ledger, predict, privacy, workspace
from dplib.errors import plain_errors
from dplib.registry import all_workloads
from dplib.startup import tune_process

app = typer.Typer(
    help="Train models under differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so records
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    workspace.init,
    workspace.inspect,
    workspace.plan,
    workspace.retrain,
    erase.erase,
    workspace.upgrade,
    ledger.budget,
    ledger.raise_budget,
    ledger.convert_budget,
    ledger.relate_units,
    ledger.move_ledger,
    privacy.epsilon,
    privacy.verify,
    privacy.audit,
    *(command for spec in all_workloads() for command in spec.load_commands()),
    predict.predict,
    evaluate.evaluate,
]
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    """Run the command line."""
    tune_process()
    with plain_errors():
        app(prog_name="dplib")
