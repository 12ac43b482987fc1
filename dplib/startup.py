"""Process-wide settings for dplib's own commands and stages. The library never applies them."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dplib.imports import speed_up_imports

OLD_WORKSPACE = "this workspace was made by an earlier dplib; run `dplib upgrade` in it"

_PRIVATE = 0o077
_UMASK = "DPLIB_UMASK"  # the user's own, which processes that dplib starts could not see


def tune_process() -> None:
    """Call before torch is imported."""
    # Importing torch and Opacus makes a million lasting objects. Searching them for garbage, on
    # the way in and again at exit, takes a third of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    speed_up_imports()
    # pydantic would search every installed package for plugins, and show them what it validates.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Threads that spin while they wait make training three times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Nearly all that is written from here on is private data, or exact figures of it.
    os.environ.setdefault(_UMASK, f"{os.umask(_PRIVATE):03o}")


@contextmanager
def quick_exit() -> Iterator[None]:
    """If the block succeeds, end the process without freeing its modules one by one.

    Threads are still awaited, and exit handlers that were registered within the block still run.
    """
    atexit.register(_exit_now)
    try:
        yield
    except BaseException:
        cancel_quick_exit()
        raise


def cancel_quick_exit() -> None:
    """Call before running code that may leave a file open, for Python to close at the end."""
    atexit.unregister(_exit_now)


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


@contextmanager
def shareable_files() -> Iterator[None]:
    """Create files as the user's other programs would, for what is meant to be shared."""
    before = os.umask(_PRIVATE)
    os.umask(int(os.environ.get(_UMASK, f"{before:o}"), 8))
    try:
        yield
    finally:
        os.umask(before)


def refuse_windows() -> None:
    """Stop before the pipeline needs links, signals or file modes that Windows lacks."""
    if sys.platform == "win32":
        sys.exit("error: dplib's pipeline does not run on Windows itself; run it inside WSL")


def refuse_copied_code() -> None:
    """Stop the stages that a workspace of format 1 holds, which check no stamp themselves."""
    tasks = sys.modules.get("tasks")
    if (
        tasks
        and hasattr(tasks, "_TELEMETRY_OFF")
        and Path(tasks.__path__[0], "trained.py").exists()
    ):
        sys.exit(f"error: {OLD_WORKSPACE}")
