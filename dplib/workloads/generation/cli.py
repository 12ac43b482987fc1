"""The command that has a released language model write texts."""

import sys
from typing import Annotated

import typer

from dplib.workloads.common.applying import (
    Kept,
    Keys,
    Output,
    Records,
    ReleaseFolder,
    beside,
    check_output,
    own_columns,
    parse_keys,
    settings_of,
    with_overrides,
)


def generate(
    release: ReleaseFolder,
    file: Records,
    output: Output,
    beams: Annotated[int, typer.Option(min=1, max=64, help="1 is greedy decoding.")] = 1,
    keep: Kept = None,
    keys: Keys = None,
) -> None:
    """Write a text for each record, in order."""
    import polars as pl

    from dplib.data.io.columns import Wanted
    from dplib.data.io.export import write_table
    from dplib.data.text.reader import read_inputs
    from dplib.params.loading import parse
    from dplib.training.devices import resolve_device
    from dplib.workloads.common.text.tokens import encode_prompts, inputs_of
    from dplib.workloads.generation.workload import GenerationWorkload

    check_output(release, file, output)
    settings = settings_of(release, "generation", "write text")
    workload = parse(GenerationWorkload, settings, "config.json")
    with with_overrides(workload.data, parse_keys(keys)) as format:
        inputs = inputs_of(read_inputs(file, format))
        own = own_columns(file, Wanted.of(format), format, keep or [])
    writer = workload.reopen(release)
    writer.module.to(resolve_device("auto"))
    cut = encode_prompts(writer.tokenizer, inputs, workload.model).truncated
    warn_of_cuts(cut, len(inputs), workload.model.max_input_tokens)
    write_table(beside(pl.DataFrame({"text": writer.write(inputs, beams)}), own), output)
    print(f"Wrote {len(inputs):,} texts to {output}")


def warn_of_cuts(cut: int, inputs: int, limit: int) -> None:
    """Say how many inputs are too long for the model, if any are."""
    if cut:
        print(
            f"warning: {cut:,} of {inputs:,} inputs are over {limit} tokens, and lose their end",
            file=sys.stderr,
        )
