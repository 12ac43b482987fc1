"""Process-wide settings for dplib's own commands and stages. The library never applies them."""

import atexit
import gc
import os


def tune_process() -> None:
    """Call before torch is imported."""
    # Importing torch and Opacus makes a million lasting objects. Searching them for garbage, on
    # the way in and again at exit, takes a third of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Threads that spin while they wait make training three times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
