"""The command that has a released language model write texts."""

from typing import Annotated

import typer

from dplib.workloads.common.applying import (
    Kept,
    Keys,
    Output,
    Records,
    ReleaseFolder,
    open_for,
    parse_keys,
)

MOST_BEAMS = 64


def generate(
    release: ReleaseFolder,
    file: Records,
    output: Output,
    beams: Annotated[int, typer.Option(min=1, max=MOST_BEAMS, help="1 is greedy decoding.")] = 1,
    keep: Kept = None,
    keys: Keys = None,
) -> None:
    """Write a text for each record, in order."""
    predictor = open_for(release, "generate", "write text")
    table = predictor.write(file, output, parse_keys(keys), beams=beams, keep=keep)
    print(f"Wrote {len(table):,} texts to {output}")
