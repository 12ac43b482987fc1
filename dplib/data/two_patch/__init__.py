"""Simulated records of two patches."""
