"""Look for changes in the files of a data set that DVC cannot watch."""

from dplib.stages.plan import watch

main = watch
