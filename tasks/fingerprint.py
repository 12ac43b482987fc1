"""Give each experiment the digests of its data."""

from dplib.stages.fingerprint import fingerprint

main = fingerprint
