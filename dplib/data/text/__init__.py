"""Data sets of texts: read, check and mark them."""
