"""Make what the `plan` stage depends on."""

from dplib.stages.plan import setup

main = setup
