"""Summarise the gradients of a training."""

from dplib.stages.diagnose import diagnose

main = diagnose
