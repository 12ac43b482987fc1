"""`python -m tasks STAGE [NAME]`. DVC stores this command, and trains again if it changes."""

import os
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("dplib") and find_spec("polars")):
        sys.exit(f"error: {sys.executable} has no dplib; activate the environment that has it")
    from dplib.errors import plain_errors
    from dplib.stages.trained import keeping_training
    from dplib.startup import tune_process
    from dplib.workspace.stamp import read_stamp
    from tasks.signals import passing_on_refusals, wait_if_elsewhere

    stage, *arguments = sys.argv[1:] or [""]
    if not (stage.isidentifier() and find_spec(f"tasks.{stage}")):
        sys.exit("usage: python -m tasks STAGE [NAME], with a stage of dvc.yaml")
    tune_process()
    # Under torchrun, the process that DVC started is the one that keeps the last model.
    keeps = stage == "train" and len(arguments) == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
    keeping = keeping_training(*arguments) if keeps else nullcontext()
    with plain_errors(), passing_on_refusals(), keeping:
        read_stamp()  # which refuses a workspace of another format
        if not wait_if_elsewhere():
            import_module(f"tasks.{stage}").main(*arguments)


main()
