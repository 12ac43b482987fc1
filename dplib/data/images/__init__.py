"""Data sets of labelled images, read by the rules in docs/reference/image-data.md."""
