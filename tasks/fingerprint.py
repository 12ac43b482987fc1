"""Give each experiment the digests of its data."""

from dplib.stages.plan import fingerprint

main = fingerprint
