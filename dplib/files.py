"""What dplib asks of the operating system: writes that survive a crash, and reuse of memory."""

import ctypes
import glob
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE, on Linux
_SWAP = 2  # RENAME_SWAP, on macOS
_ABANDONED_AFTER = 3600  # seconds


def json_bytes(value: Any) -> bytes:
    """Strict JSON, the same bytes for the same value."""
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    """Write a JSON file whole."""
    write_file(path, json_bytes(value))


def write_file(path: Path, content: bytes) -> None:
    """Write a file whole, and make it last through a loss of power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _beside(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def replace_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly `files`, in one step."""
    partial = _beside(folder)
    try:
        for name, content in files.items():
            write_file(partial / name, content)
        if not folder.exists():
            partial.rename(folder)
        elif not _exchange(partial, folder):
            # Between these renames the old folder is whole, under a hidden name.
            old = folder.rename(_beside(folder))
            partial.rename(folder)
            partial = old
        _sync_folder(folder.parent)
        # What a killed process left here. A recent one may belong to a process that still writes.
        for stale in folder.parent.glob(f".{glob.escape(folder.name)}.{'?' * 8}.partial"):
            with suppress(FileNotFoundError):
                if time.time() - stale.stat().st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(stale, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths at once, where the system and the file system can."""
    if os.name != "posix":
        return False
    system, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(system.renamex_np(one, other, _SWAP) == 0)
    return hasattr(system, "renameat2") and (
        system.renameat2(_CURRENT_FOLDER, one, _CURRENT_FOLDER, other, _EXCHANGE) == 0
    )


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> bool:
    """Have glibc reuse freed memory, which speeds up training on a CPU. Returns whether it will.

    By default glibc hands large blocks back to the kernel, and every step pays page faults to get
    them again. The setting lasts for the life of the process. Other C libraries are left alone.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # The slivers left by aligning a tensor would sit in fast bins, and stop blocks from merging.
    mallopt(_M_MXFAST, 0)
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
