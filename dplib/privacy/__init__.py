"""Sampling, clipping, noise and accounting. Of dplib it imports only `errors` and `files`."""
