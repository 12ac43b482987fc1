"""What all data sets of separate records share: names, splits, digests and identity."""
