"""Commands that apply a released language model to a file."""

import sys
from typing import Annotated

import typer

from dplib.cli.applying import Output, ReleaseFolder, check_output
from dplib.errors import InputError

Records = Annotated[str, typer.Argument(metavar="FILE", help="With the training data's inputs.")]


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
    from dplib.release.loading import open_release
    from dplib.text.generation import GenerationWorkload
    from dplib.text.tokens import encode_prompts, inputs_of
    from dplib.training.loop import resolve_device

    check_output(release, file, output)
    _, settings = open_release(release)
    if settings.get("workload") != "generation":
        raise InputError(f"{release} does not write text; its README.md says how to use it")
    workload = parse(GenerationWorkload, settings, "config.json")
    inputs = inputs_of(read_inputs(file, workload.data))
    writer = workload.reopen(release)
    writer.module.to(resolve_device("auto"))
    if cut := encode_prompts(writer.tokenizer, inputs, workload.model).truncated:
        print(
            f"warning: {cut:,} of {len(inputs):,} inputs are over "
            f"{workload.model.max_input_tokens} tokens, and lose their end",
            file=sys.stderr,
        )
    write_table(pl.DataFrame({"text": writer.write(inputs, beams)}), output)
    print(f"Wrote {len(inputs):,} texts to {output}")
