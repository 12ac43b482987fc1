"""The command that has a released language model write texts."""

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
    open_workload,
    parse_keys,
    read_texts,
    warn_of_cuts,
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

    from dplib.data.io.export import write_table
    from dplib.training.devices import resolve_device
    from dplib.workloads.common.text.tokens import inputs_of
    from dplib.workloads.generation.generator import encode_prompts

    check_output(release, file, output)
    workload = open_workload(release, "generation", "write text")
    records, own = read_texts(file, workload.data, parse_keys(keys), keep or [])
    inputs = inputs_of(records)
    generator = workload.from_release(release)
    generator.module.to(resolve_device("auto"))
    cut = encode_prompts(generator.tokenizer, inputs, workload.model).truncated
    warn_of_cuts(cut, len(inputs), workload.model.max_input_tokens)
    write_table(beside(pl.DataFrame({"text": generator.write(inputs, beams)}), own), output)
    print(f"Wrote {len(inputs):,} texts to {output}")
