"""Write the sample data into data/. It never replaces a file."""

from dplib.data.simulated.samples import write_samples
from dplib.workspace.paths import DATA


def main() -> None:
    write_samples(DATA)
