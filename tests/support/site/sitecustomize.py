"""Every Python that the tests start runs this first, since its folder is in PYTHONPATH.

The tests start DVC and Prefect hundreds of times. A quarter of each start goes on searching the
imported modules for garbage, so they get the settings that `tune_process` gives dplib's commands.
"""

import atexit
import gc
import os

gc.set_threshold(50_000)
atexit.register(gc.freeze)

if days := os.environ.get("DPLIB_TEST_DAYS_LATER"):
    from datetime import timedelta

    from dplib import clock

    clock.now = lambda now=clock.now: now() + timedelta(days=int(days))
