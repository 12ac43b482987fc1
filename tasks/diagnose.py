"""Summarise the per-unit gradient norms of a training. They are exact, and not for release."""

from safetensors.numpy import load_file

from dplib.evaluation.gradients import curves, summarize, survival
from dplib.files import write_json
from dplib.workspace.paths import out
from tasks.trained import HISTORY, read_run


def main(name: str) -> None:
    run, history = read_run(name), load_file(out("train", name) / HISTORY)
    clip_norm = run["mechanism"] and run["mechanism"]["clip_norm"]
    # Zero-initialised gates hide the conditioning path at first, so the tails come from later.
    late = history["step"] >= run["training"]["steps"] // 2
    second_half = {column: values[late] for column, values in history.items()}
    folder = out("diagnose", name)
    write_json(folder / "curves.json", curves(history, clip_norm))
    write_json(folder / "gradients.json", summarize(second_half, clip_norm))
    write_json(folder / "tails.json", survival(second_half))
