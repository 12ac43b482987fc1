"""Data sets of labelled images: read, check and alter them by the rules in docs/reference/image-data.md."""
