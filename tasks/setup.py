"""Make what the `plan` and `restore` stages depend on."""

from dplib.stages.setup import setup

main = setup
