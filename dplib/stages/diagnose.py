"""Summarise the gradients of a training. They are exact, and not for release."""

import math
from collections.abc import Sequence

import numpy as np
from safetensors.numpy import load_file

from dplib.evaluation.diagnostics import (
    Columns,
    clipped_share,
    curves,
    summarize,
    summarize_blocks,
    survival,
    threshold_warnings,
)
from dplib.files import read_json, write_json
from dplib.results.diagnostics import GRADIENT_METRICS, Diagnostics, ThresholdHistory, repeat_key
from dplib.results.run import RunRecord
from dplib.stages.trained import BLOCKS, HISTORY, THRESHOLD, read_run, repeat_folders
from dplib.stages.unreadable import why_held_back
from dplib.workspace.paths import out


def diagnose(name: str) -> None:
    """Write out/diagnose/NAME."""
    if why_held_back(name):
        for file in Diagnostics.model_fields:
            write_json(out("diagnose", name) / f"{file}.json", [])
        return
    run, repeats = read_run(name), [load_file(each / HISTORY) for each in repeat_folders(name)]
    pooled = {column: np.concatenate([each[column] for each in repeats]) for column in repeats[0]}
    by_step = pooled["step"].argsort(stable=True)
    history = {column: values[by_step] for column, values in pooled.items()}
    clip_norm = run.clip_norm or (math.inf if run.mechanism else None)  # infinite if it varied
    second_half = _second_half(history, run)
    gradients = summarize(second_half, clip_norm)
    for repeat, own in enumerate(repeats if len(repeats) > 1 else ()):
        figures = summarize(_second_half(own, run), clip_norm)
        gradients |= {repeat_key(k, repeat): v for k, v in figures.items() if k in GRADIENT_METRICS}
    found = Diagnostics(
        gradients=gradients,
        curves=curves(history, clip_norm),
        tails=survival(second_half),
        blocks=summarize_blocks(load_file(out("train", name) / BLOCKS)),
        thresholds=_thresholds(name, run, repeats),
    )
    for file, content in found.model_dump().items():
        write_json(out("diagnose", name) / f"{file}.json", content)


def _second_half(history: Columns, run: RunRecord) -> Columns:
    """Zero-initialised gates hide the conditioning path at first, so the tails come from later."""
    late = history["step"] >= run.training.steps // 2
    return {column: values[late] for column, values in history.items()}


def _thresholds(name: str, run: RunRecord, histories: Sequence[Columns]) -> list[ThresholdHistory]:
    """How each repeat's threshold moved, if the training was federated or was given none."""
    if not run.mechanism or (run.clip_norm and not run.federated):
        return []
    records = [read_json(folder / THRESHOLD) for folder in repeat_folders(name)]
    return [
        ThresholdHistory(
            **record,
            clipped_share=clipped_share(history, run.training.steps),
            warnings=threshold_warnings(record),
        )
        for record, history in zip(records, histories, strict=True)
    ]
