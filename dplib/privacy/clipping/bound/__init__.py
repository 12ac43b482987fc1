"""The bound on each unit, and the one-unit reference path. The guarantee rests on this folder."""
