"""The ids of units, read in one way for every kind of data, so that one person is one unit."""
