"""The command that has a released language model write texts."""

import sys
from typing import Annotated

import typer

from dplib.cli.applying import Output, Records, ReleaseFolder, check_output, settings_of


def generate(
    release: ReleaseFolder,
    file: Records,
    output: Output,
    beams: Annotated[int, typer.Option(min=1, max=64, help="1 is greedy decoding.")] = 1,
) -> None:
    """Write a text for each record, in order."""
    import polars as pl

    from dplib.data.export import write_table
    from dplib.data.text import read_inputs
    from dplib.params.loading import parse
    from dplib.text.generation import GenerationWorkload
    from dplib.text.tokens import encode_prompts, inputs_of
    from dplib.training.loop import resolve_device

    check_output(release, file, output)
    settings = settings_of(release, "generation", "write text")
    workload = parse(GenerationWorkload, settings, "config.json")
    inputs = inputs_of(read_inputs(file, workload.data))
    writer = workload.reopen(release)
    writer.module.to(resolve_device("auto"))
    cut = encode_prompts(writer.tokenizer, inputs, workload.model).truncated
    warn_of_cuts(cut, len(inputs), workload.model.max_input_tokens)
    write_table(pl.DataFrame({"text": writer.write(inputs, beams)}), output)
    print(f"Wrote {len(inputs):,} texts to {output}")


def warn_of_cuts(cut: int, inputs: int, limit: int) -> None:
    """Say how many inputs are too long for the model, if any are."""
    if cut:
        print(
            f"warning: {cut:,} of {inputs:,} inputs are over {limit} tokens, and lose their end",
            file=sys.stderr,
        )
