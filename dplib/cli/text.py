"""Commands that apply a released language model to a file."""

import sys
from pathlib import Path
from typing import Annotated, Any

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
    from dplib.text.generation import GenerationWorkload
    from dplib.text.tokens import encode_prompts, inputs_of
    from dplib.training.loop import resolve_device

    check_output(release, file, output)
    settings = _settings_of(release, "generation", "write text")
    workload = parse(GenerationWorkload, settings, "config.json")
    inputs = inputs_of(read_inputs(file, workload.data))
    writer = workload.reopen(release)
    writer.module.to(resolve_device("auto"))
    cut = encode_prompts(writer.tokenizer, inputs, workload.model).truncated
    _warn_of_cuts(cut, len(inputs), workload.model.max_input_tokens)
    write_table(pl.DataFrame({"text": writer.write(inputs, beams)}), output)
    print(f"Wrote {len(inputs):,} texts to {output}")


def predict(release: ReleaseFolder, file: Records, output: Output) -> None:
    """Write a label for each record, in order, and the probability of each class."""
    import polars as pl
    import torch

    from dplib.data.export import write_table
    from dplib.data.text import read_inputs
    from dplib.params.loading import parse
    from dplib.text.classification import ClassificationWorkload
    from dplib.text.template import texts_of
    from dplib.training.loop import resolve_device

    check_output(release, file, output)
    settings = _settings_of(release, "classification", "predict labels")
    workload = parse(ClassificationWorkload, settings, "config.json")
    inputs = read_inputs(file, workload.data)
    classifier = workload.reopen(release).module.to(resolve_device("auto"))
    cut = classifier.template.count_cut(texts_of(inputs))
    _warn_of_cuts(cut, len(inputs), workload.model.max_input_tokens)
    with torch.no_grad():
        chances = classifier(*inputs.to_dict(as_series=False).values()).softmax(1).cpu().numpy()
    labels = pl.DataFrame({"label": classifier.classes})[chances.argmax(1)]
    # With a prefix, no class's name is taken for a formula, or clashes with `label`.
    names = [f"p_{name}" for name in classifier.classes]
    write_table(labels.hstack(pl.DataFrame(chances, names, orient="row")), output)
    print(f"Wrote {len(inputs):,} labels to {output}")


def _settings_of(release: Path, workload: str, purpose: str) -> dict[str, Any]:
    from dplib.release.loading import open_release

    _, settings = open_release(release)
    if settings.get("workload") != workload:
        raise InputError(f"{release} does not {purpose}; its README.md says how to use it")
    return settings


def _warn_of_cuts(cut: int, inputs: int, limit: int) -> None:
    if cut:
        print(
            f"warning: {cut:,} of {inputs:,} inputs are over {limit} tokens, and lose their end",
            file=sys.stderr,
        )
