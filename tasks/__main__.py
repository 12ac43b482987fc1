"""`python -m tasks STAGE [NAME]`. DVC stores this command, and trains again if it changes."""

import sys
from importlib import import_module
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("dplib") and find_spec("polars")):
        sys.exit(f"error: {sys.executable} has no dplib; activate the environment that has it")
    from dplib.errors import plain_errors
    from dplib.startup import tune_process
    from tasks.signals import passing_on_refusals, wait_if_elsewhere

    stage, *arguments = sys.argv[1:] or [""]
    if not (stage.isidentifier() and find_spec(f"tasks.{stage}")):
        sys.exit("usage: python -m tasks STAGE [NAME], with a stage of dvc.yaml")
    tune_process()
    with plain_errors(), passing_on_refusals():
        if not wait_if_elsewhere():
            import_module(f"tasks.{stage}").main(*arguments)


main()
