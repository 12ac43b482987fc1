"""Data sets of readings over time."""
