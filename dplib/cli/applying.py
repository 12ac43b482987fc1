"""What the commands that apply a release to a file have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dplib.errors import InputError

ReleaseFolder = Annotated[Path, typer.Argument(metavar="RELEASE", help="A release's folder.")]
Records = Annotated[str, typer.Argument(metavar="FILE", help="With the training data's inputs.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="A .csv or .parquet file to write.")]


def check_output(release: Path, file: str | None, output: Path) -> None:
    """Refuse an output that would overwrite an input, or add a file to the release."""
    from dplib.data.files import find_files

    if file is not None and output.resolve() in [path.resolve() for path in find_files(file)]:
        raise InputError(f"{output} is an input, and would be overwritten; name another output")
    if output.is_dir() or release.resolve() in output.resolve().parents:
        raise InputError(f"{output} should be a file, outside the release")


def settings_of(release: Path, workload: str, purpose: str) -> dict[str, Any]:
    """The settings of a release, which is refused unless it is of that workload."""
    from dplib.release.loading import open_release

    _, settings = open_release(release)
    if settings.get("workload") != workload:
        raise InputError(f"{release} does not {purpose}; its README.md says how to use it")
    return settings
