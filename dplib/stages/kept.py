"""DVC clears out/train/NAME before it trains. A training that is refused puts the last one back."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dplib.stages.unreadable import NOTE
from dplib.workspace.paths import out

KEPT = out(".kept")


def keep_training(name: str) -> None:
    """Give the files of an experiment's training second names, which DVC does not know of."""
    if (out("train", name) / "run.json").is_file():
        _mirror(out("train", name), KEPT / name)


def put_back(name: str) -> None:
    """Bring back the training that was kept last, if DVC has cleared it."""
    if (KEPT / name).is_dir() and not out("train", name).exists():
        _mirror(KEPT / name, out("train", name))


@contextmanager
def keeping_training(name: str) -> Iterator[None]:
    """Around the `train` stage."""
    try:
        yield
    except BaseException:
        put_back(name)
        raise
    keep_training(name)


def _mirror(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    skipped = shutil.ignore_patterns(NOTE)
    shutil.copytree(source, target, ignore=skipped, copy_function=_link)


def _link(source: str, target: str) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # a file system without hard links, or DVC's cache on another one
        shutil.copyfile(source, target)
