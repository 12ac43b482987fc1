"""Look for an edit in one module of a model of the user's own."""

from dplib.stages.plan import watch_module

main = watch_module
