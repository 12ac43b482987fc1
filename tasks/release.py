"""Put a model that passes its gates into release/."""

from contextlib import suppress

from dplib.release.folder import read_settings
from dplib.release.interface import interface_of
from dplib.stages.release import release
from dplib.workspace.paths import RELEASES, cache_path


def main(name: str) -> None:
    release(name)
    # torch is loaded by now. Without this, `report` would load it to register the model.
    with suppress(Exception):  # there may be no release, and `report` warns of any other fault
        interface_of(read_settings(RELEASES / name), cache_path())
