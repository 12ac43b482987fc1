"""The `dplib` command. Each subcommand imports what it needs, so that `--help` is quick."""

import typer

from dplib.cli import ledger, plan, privacy, workspace
from dplib.errors import plain_errors
from dplib.startup import tune_process
from dplib.workloads.classification import cli as predict
from dplib.workloads.diffusion import cli as series
from dplib.workloads.generation import cli as text
from dplib.workloads.synthesis import cli as synthesize

app = typer.Typer(
    help="Train models under differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so records
    rich_markup_mode=None,
)
for command in (
    workspace.init,
    workspace.inspect,
    plan.plan,
    plan.retrain,
    workspace.upgrade,
    ledger.budget,
    ledger.raise_budget,
    ledger.convert_budget,
    ledger.relate_units,
    ledger.move_ledger,
    privacy.epsilon,
    privacy.verify,
    privacy.audit,
    series.forecast,
    series.impute,
    synthesize.synthesize,
    text.generate,
    predict.predict,
):
    app.command()(command)


def main() -> None:
    """Run the command line."""
    tune_process()
    with plain_errors():
        app(prog_name="dplib")
