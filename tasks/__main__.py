"""`python -m tasks STAGE [NAME]`. DVC stores this command, and trains again if it changes."""

import os
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("dplib") and find_spec("polars")):
        sys.exit(f"error: {sys.executable} has no dplib; activate the environment that has it")
    from dplib.startup import quick_exit, refuse_windows, tune_process
    from tasks.forkserver import fork_stage

    stage = sys.argv[1] if sys.argv[1:] else ""
    if not (stage.isidentifier() and find_spec(f"tasks.{stage}")):
        sys.exit("usage: python -m tasks STAGE [NAME], with a stage of dvc.yaml")
    refuse_windows()
    tune_process()
    with quick_exit():  # first, so that the exit handlers of what the server imports still run
        fork_stage()
        run_stage(*sys.argv[1:])  # in a child of the server, these are a later stage's


def run_stage(stage: str, *arguments: str) -> None:
    from dplib.errors import plain_errors
    from dplib.startup import cancel_quick_exit
    from dplib.workspace.format import check_format
    from tasks.signals import passing_on_refusals, wait_if_elsewhere

    with plain_errors(), passing_on_refusals(), ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            cancel_quick_exit()  # a process group has connections to close
        # Under torchrun, the process that DVC started is the one that keeps the last model.
        elif stage == "train" and len(arguments) == 1:
            from dplib.stages.trained import keeping_training

            stack.enter_context(keeping_training(*arguments))
        check_format()
        if not wait_if_elsewhere():
            import_module(f"tasks.{stage}").main(*arguments)


main()
