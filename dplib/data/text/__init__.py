"""Data sets of texts, each with a label to predict or a text to write."""
