"""Make what the `plan` and `restore` stages depend on."""

from dplib.stages.plan import setup

main = setup
