"""Checks of a model on made-up rows, which refuse it or choose its path."""
