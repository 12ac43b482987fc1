"""The one exception that dplib raises for a mistake that its user can mend."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad settings, data or model. The message names the cause and the remedy.

    It reaches logs and trackers, so it never quotes a record's values or a unit's id.
    """


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with one message and no traceback, where the fault is not in the code."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
