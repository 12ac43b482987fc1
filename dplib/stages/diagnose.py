"""Summarise the gradients of a training. They are exact, and not for release."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from dplib.evaluation.adaptive_clipping import clipped_share, threshold_warnings
from dplib.evaluation.blocks import summarize_blocks
from dplib.evaluation.gradients import Columns, curves, summarize, survival
from dplib.files import read_json, write_json
from dplib.stages.trained import BLOCKS, HISTORY, THRESHOLD, read_run, repeat_folders
from dplib.stages.unreadable import why_held_back
from dplib.workspace.paths import out


def diagnose(name: str) -> None:
    """Write out/diagnose/NAME."""
    if why_held_back(name):
        for file in ("curves", "gradients", "tails", "thresholds", "blocks"):
            write_json(out("diagnose", name) / f"{file}.json", [])
        return
    run, repeats = read_run(name), [load_file(each / HISTORY) for each in repeat_folders(name)]
    pooled = {column: np.concatenate([each[column] for each in repeats]) for column in repeats[0]}
    by_step = pooled["step"].argsort(stable=True)
    history = {column: values[by_step] for column, values in pooled.items()}
    clip_norm = run["training"]["clip_norm"] if run["training"].get("keep_clipping") else None
    if run["mechanism"]:
        clip_norm = run["mechanism"]["clip_norm"] or math.inf  # if it varied
    # Zero-initialised gates hide the conditioning path at first, so the tails come from later.
    late = history["step"] >= run["training"]["steps"] // 2
    second_half = {column: values[late] for column, values in history.items()}
    folder = out("diagnose", name)
    write_json(folder / "curves.json", curves(history, clip_norm))
    write_json(folder / "gradients.json", summarize(second_half, clip_norm))
    write_json(folder / "tails.json", survival(second_half))
    write_json(folder / "thresholds.json", _thresholds(name, run, repeats))
    write_json(folder / "blocks.json", summarize_blocks(load_file(out("train", name) / BLOCKS)))


def _thresholds(
    name: str, run: dict[str, Any], histories: Sequence[Columns]
) -> list[dict[str, Any]]:
    """Each repeat's course, where the training was federated or its threshold was not given."""
    if not run["mechanism"] or (run["mechanism"]["clip_norm"] and not run.get("federated")):
        return []
    records = [read_json(folder / THRESHOLD) for folder in repeat_folders(name)]
    return [
        record
        | {"clipped_share": clipped_share(history, run["training"]["steps"])}
        | {"warnings": threshold_warnings(record)}
        for record, history in zip(records, histories, strict=True)
    ]
