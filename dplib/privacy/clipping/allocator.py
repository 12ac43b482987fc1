"""The one process-wide setting that speeds up training on a CPU."""

import ctypes
import platform

_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> bool:
    """Have glibc reuse freed memory, and return whether it will.

    By default it hands large blocks back to the kernel, and every step pays page faults to get them
    again. The setting lasts for the life of the process. Other C libraries are left alone.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # The slivers left by aligning a tensor would sit in fast bins, and stop blocks from merging.
    mallopt(_M_MXFAST, 0)
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
