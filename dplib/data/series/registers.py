"""What a cumulative register, such as a meter's dial, gained in each step."""

import numpy as np

_CONVINCING_RISES = 20


def seems_cumulative(readings: np.ndarray) -> bool:
    """Whether readings rise often and never fall, which amounts used do not."""
    earlier, later = readings[:-1], readings[1:]
    return not (later < earlier).any() and int((later > earlier).sum()) >= _CONVINCING_RISES


def gains(
    times: np.ndarray, readings: np.ndarray, step: int, interval: int | None, may_fall: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps that have a reading at both ends, the gain of each, and whether it can be trusted.

    Readings that are missing in between do not matter. A longer gap is never spread over steps.
    """
    steps, firsts = np.unique(times // step, return_index=True)
    start, end = firsts[:-1], firsts[1:]
    whole = (times[end] - times[start] == step) & (times[start] % step < (interval or 1))
    faults = np.zeros(len(readings), dtype=np.int64)  # before each reading
    if not may_fall:
        # A dial that drops to zero for a while leaps back; read backwards, so does a spike.
        faulty = _falls_and_leaps(readings) | _falls_and_leaps(-readings[::-1])[::-1]
        faults[1:] = np.cumsum(faulty)
    gain, is_sound = readings[end] - readings[start], faults[end] == faults[start]
    return steps[:-1][whole], gain[whole], is_sound[whole]


def _falls_and_leaps(readings: np.ndarray) -> np.ndarray:
    """Mark each change that is a fall, or that regains the level before the latest fall."""
    before, after = readings[:-1], readings[1:]
    falls = after < before
    latest = np.maximum.accumulate(np.where(falls, np.arange(len(falls)), -1))
    level = np.where(latest >= 0, before[latest], np.inf)
    return falls | ((before < level) & (after >= level))
